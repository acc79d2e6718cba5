"""The CPU that code is generated for."""

import json
import os
import sys
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from softmaxkit import imports, system
from softmaxkit.errors import BackendError
from softmaxkit.jit import disk_cache

LINE_BYTES = 64  # of a cache line

# An instruction that shows each x86 feature in the assembly of `_PROBE`.
_SIGNS = {
    "avx": "%ymm",
    "avx2": "vpaddd\t%ymm",
    "fma": "vfmadd",
    "f16c": "vcvtph2ps",
    "avx512bw": "vpaddw\t%zmm",
}
_PROBE = """
define <8 x float> @fused(<8 x float> %a) { %r = call <8 x float> @llvm.fma(<8 x float> %a, <8 x float> %a,
  <8 x float> %a) ret <8 x float> %r }
define <8 x float> @widen(<8 x half> %a) { %r = fpext <8 x half> %a to <8 x float> ret <8 x float> %r }
define <8 x i32> @words(<8 x i32> %a) { %r = add <8 x i32> %a, %a ret <8 x i32> %r }
define <32 x i16> @halves(<32 x i16> %a) { %r = add <32 x i16> %a, %a ret <32 x i16> %r }
"""
_PROBE_PROGRAM = """
import sys, llvmlite.binding as llvm
llvm.initialize_native_target(); llvm.initialize_native_asmprinter()
machine = llvm.Target.from_default_triple().create_target_machine(cpu=sys.argv[1])
print(machine.emit_assembly(llvm.parse_assembly(sys.argv[2])))
"""


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # changes to the CPU's own, as LLVM spells them
    vector_bytes: int
    fma: bool
    converts_f16: bool
    smallest_masked: int  # bytes of the smallest element that one instruction loads under a lane mask
    converts_bf16: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def level(self) -> str:
        if not self.is_x86:
            return "NEON" if self.triple.startswith(("aarch64", "arm64")) else "generic vectors"
        return {64: "AVX-512", 32: "AVX2", 16: "SSE"}[self.vector_bytes]


def describe(triple: str, cpu: str, features: str, present: set[str]) -> Target:
    """The target for a CPU that has the x86 features in `present`."""
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, 16, True, True, 16)
    vector_bytes, smallest_masked = (64, 1) if "avx512bw" in present else (32, 4) if "avx2" in present else (16, 16)
    fma, f16, bf16 = (feature in present for feature in ("fma", "f16c", "avx512bf16"))
    return Target(triple, cpu, features, vector_bytes, fma, f16, smallest_masked, bf16 and vector_bytes == 64)


@cache
def current() -> Target:
    """The host, or the lower CPU that SOFTMAXKIT_CPU names."""
    with system.no_fork:
        triple, name, host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    cpu = os.environ.get("SOFTMAXKIT_CPU")
    if not cpu:
        return describe(triple, name, host.flatten(), {feature for feature in host if host[feature]})
    present = set(json.loads(disk_cache.fetch(disk_cache.key("features", triple, cpu), lambda: _probe(cpu))))
    if missing := sorted(name for name in present if not host.get(name)):
        raise BackendError(f"SOFTMAXKIT_CPU={cpu} needs {', '.join(missing)}, which this CPU lacks")
    return describe(triple, cpu, ",".join(f"-{name}" for name in sorted(host) if not host[name]), present)


def _probe(cpu: str) -> bytes:
    """LLVM doesn't list a CPU's features, and aborts on a name it doesn't know: compile in a child."""
    with imports.guarded():
        import subprocess

    child = subprocess.run([sys.executable, "-c", _PROBE_PROGRAM, cpu, _PROBE], capture_output=True, text=True)
    if child.returncode or "not a recognized processor" in child.stderr:
        raise BackendError(f"SOFTMAXKIT_CPU={cpu} is not a 64-bit CPU that LLVM knows: try haswell or x86-64")
    return json.dumps([name for name, sign in _SIGNS.items() if sign in child.stdout]).encode()
