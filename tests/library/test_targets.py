"""One description serves every CPU: each pattern compiles for each, and needs nothing from outside."""

import io
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import softmaxkit as sk
from softmaxkit import calls
from softmaxkit.dtypes import BF16, F16, F32, F64
from softmaxkit.jit import compiler, copying, pool, target
from support.cases import Case, random_case
from support.schedules import SHAPES, tiny_thresholds

X86, AVX2 = "x86_64-unknown-linux-gnu", {"avx", "avx2", "fma", "f16c"}
TARGETS = {
    "NEON": target.describe("aarch64-unknown-linux-gnu", "generic", "", set()),
    "SSE": target.describe(X86, "x86-64", "", set()),
    "AVX2": target.describe(X86, "haswell", "", AVX2),
    "AVX-512": target.describe(X86, "skylake-avx512", "", AVX2 | {"avx512bw"}),
}


class Planned(Exception):
    pass


def kernel_for(case, cpu):
    """The generator and variant that a call would compile there."""

    def stop(*wanted):
        raise Planned(*wanted)

    with (
        mock.patch.object(target, "current", lambda: cpu),
        mock.patch.object(compiler, "load", stop),
        mock.patch.multiple(calls, _prepared={}, _shortcuts={}),
        pytest.raises(Planned) as planned,
    ):
        case.run(threads=3)
    return planned.value.args


@pytest.mark.parametrize("level", TARGETS)
def test_every_pattern_compiles_with_no_undefined_symbol(level):
    cpu, kernels = TARGETS[level], []
    for seed, (shape, axes) in enumerate(SHAPES.values()):
        with tiny_thresholds() if seed % 2 else nullcontext():
            kernels.append(kernel_for(random_case(seed, shape, axes, relay=False), cpu))
    kinds = {(variant.pattern, variant.interleaved > 1) for _, variant in kernels}
    assert len(kinds) == 4 and {variant.staged for _, variant in kernels} == {False, True}
    assert {"f16", "bf16", "f32", "f64"} <= {walker.dtype for _, variant in kernels for walker in variant.walkers}
    kernels += [
        (pool.generate_launch, None),
        (pool.generate_worker, None),
        (pool.generate_member, None),
        (copying.generate_transposer, (2, 16, 16)),
    ]
    for generate, settings in kernels:
        binary = ELFFile(io.BytesIO(compiler.compile_object(generate(settings, cpu), "kernel", cpu)))
        symbols = {symbol.name: symbol["st_shndx"] for symbol in binary.get_section_by_name(".symtab").iter_symbols()}
        assert binary.get_machine_arch() == ("AArch64" if level == "NEON" else "x64") and cpu.level == level
        assert [name for name, section in symbols.items() if name and section == "SHN_UNDEF"] == [], settings


def streaming_stores(assembly):
    """The bytes, offset and base registers of each streaming store, in the order in which they run."""
    for register, offset, base in re.findall(r"movnt\w+\s+%(\w)mm\d+, (-?\d*)(\(.*\))", assembly):
        yield {"x": 16, "y": 32, "z": 64}[register], int(offset or 0), base
    for register, base, offset in re.findall(r"stnp\s+(\w)\d+, \w+, \[(\w+)(?:, #(-?\d+))?\]", assembly):
        yield {"d": 16, "q": 32}[register], int(offset or 0), base


@pytest.mark.parametrize("level", TARGETS)
@pytest.mark.parametrize(("dtype", "backward"), [(F32, False), (F32, True), (F16, False), (BF16, True), (F64, False)])
def test_a_streaming_store_finishes_its_cache_line_before_another_is_begun(level, dtype, backward):
    x, cpu = np.zeros((2, 21, 16, 160), dtype), TARGETS[level]
    with tiny_thresholds():
        generate, variant = kernel_for(Case("softmax", x, x if backward else None, (1,), {}), cpu)
    module, machine = compiler.optimise(generate(variant, cpu), "kernel", cpu)
    stores = list(streaming_stores(machine.emit_assembly(module)))
    assert variant.pattern == "columns" and stores
    while stores:
        size, _, base = stores[0]
        line, stores = stores[: 64 // size], stores[64 // size :]
        first = min(offset for _, offset, _ in line)
        assert sorted(line) == [(size, first + offset, base) for offset in range(0, 64, size)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "status", "expected"), [("x86-64", 0, "SSE (x86-64)"), ("pentium9", 1, "not a 64-bit CPU that LLVM knows")]
)
def test_the_environment_lowers_the_target(cpu, status, expected):
    program = "from softmaxkit.backends import native; print(native.version())"
    child = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"SOFTMAXKIT_CPU": cpu}, capture_output=True
    )
    assert child.returncode == status and expected.encode() in (child.stderr if status else child.stdout)


@pytest.mark.parametrize("changed", ["dtypes.py", "native/formulas.py", "native/patterns/rows.py"])
def test_the_cache_key_follows_every_source_file(tmp_path, changed):
    copy = shutil.copytree(Path(sk.__file__).parent, tmp_path / "softmaxkit", ignore=lambda *_: ["__pycache__"])
    program = "from softmaxkit.jit import disk_cache; print(disk_cache.key())"

    def key():
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)

    before = key()
    assert key() == before
    (copy / changed).write_text((copy / changed).read_text() + "#")
    assert key() != before
