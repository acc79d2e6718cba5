"""Render, compile and load: from a generated function to an address that can be called."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from softmaxkit import system
from softmaxkit.jit import disk_cache
from softmaxkit.jit.builder import Function
from softmaxkit.jit.target import Target, current

Generator = Callable[[Any, Target], Function]

_addresses: dict[Hashable, int] = {}


def load(generate: Generator, settings: Hashable) -> int:
    """The address of `generate(settings, target)`, compiled at most once for each machine."""
    with system.no_fork:
        target = current()
        identity = (generate.__module__, generate.__qualname__, settings, target)
        if identity not in _addresses:
            name = "softmaxkit_" + disk_cache.key(identity)
            binary = disk_cache.fetch(name, lambda: compile_object(generate(settings, target), name, target))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(binary))
            _engine().finalize_object()
            _addresses[identity] = _engine().get_function_address(name)
        return _addresses[identity]


def render(function: Function, name: str, target: Target) -> str:
    function.name = name
    width = 8 * target.vector_bytes
    attributes = f'nounwind "no-builtins" "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
    parts = [f'target triple = "{target.triple}"', *sorted(function.declarations), str(function)]
    return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}", "!0 = !{i32 1}"])


def optimise(function: Function, name: str, target: Target) -> tuple[Any, Any]:
    """The module after the few passes that pay for their time, and the machine to emit it with."""
    machine = _machine(target)
    module = llvm.parse_assembly(render(function, name, target))
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


def compile_object(function: Function, name: str, target: Target) -> bytes:
    module, machine = optimise(function, name, target)
    return bytes(machine.emit_object(module))


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, jit=True)


@cache
def _engine() -> Any:
    return immortal(llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(current())))


def immortal(owner: Any) -> Any:
    """Keep `owner` through interpreter shutdown, when a worker may still be using its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner
