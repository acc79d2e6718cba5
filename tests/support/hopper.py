"""A program that takes kernels down the GPU's launch path, compiled for an H100, with no GPU.

It prints one JSON object for each launch. Run it without TRITON_INTERPRET, with the starts of case names to
choose some: python -P tests/support/hopper.py rows/ causal
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from softmaxkit.arrays.pytorch import TORCH_DTYPES
from softmaxkit.binding import bind
from softmaxkit.cuda.launch import Launcher
from softmaxkit.cuda.plan import plan
from softmaxkit.dtypes import BY_NAME
from softmaxkit.options import Options
from softmaxkit.problem import Strided

STREAM = 77
ATTENTION = (8, 32, 1024, 1024)
EVERYTHING = {
    "mask": ("bool", (2, 1, 1, -1)),
    "bias": ("f32", (1, 3, -1, -1)),
    "lengths": ("i64", (2, 1, 1)),
    "sinks": ("f32", (3,)),
    "causal": "bottom-right",
    "window": 5,
    "scale": 0.3,
    "softcap": 30.0,
    "temperature": 0.7,
    "empty_rows": "uniform",
}
FORMULAS = {
    "softmax": {},
    "log": {"op": "log-softmax"},
    "back": {"dy": True},
    "back-log": {"op": "log-softmax", "dy": True},
    "back-logits": {"dy": True, "from_logits": True},
    "logsumexp": {"op": "logsumexp"},
    "back-log-logits": {"op": "log-softmax", "dy": True, "from_logits": True},
}
# Each memory pattern with each of its jobs.
WALKS = {
    "short": ((1 << 20, 8), {}),
    "rows": ((4096, 4096), {}),
    "online": ((512, 131072), {}),
    "split": ((2, 1 << 22), {}),
    "columns": ((16, 21, 256, 256), {"axis": 1}),
    "online-columns": ((64, 4096, 1024), {"axis": 1}),
    "split-columns": ((65536, 256), {"axis": 0}),
}


def cases():
    """(dtype, shape, options) by name. A tensor among the options is its dtype and shape, where -1 is x's length."""
    kinds = [(name, "f32", formula) for name, formula in FORMULAS.items()]
    kinds += [("bf16", "bf16", {}), ("f16", "f16", FORMULAS["back-log"]), ("f64", "f64", FORMULAS["log"])]
    for number, (walk, (shape, options)) in enumerate(WALKS.items()):
        # A pattern changes only the addresses, and "online" only joins the jobs of "split": a third will do.
        for name, dtype, formula in kinds if walk in ("rows", "split") else kinds[number % 3 :: 3]:
            yield f"{walk}/{name}", (dtype, shape, options | formula)
    for dtype in ("f32", "bf16"):
        for length in (1000, 32768):
            yield f"length-{length}/{dtype}", (dtype, (4096, length), {})
        yield f"causal/{dtype}", (dtype, ATTENTION, {"causal": True, "scale": 0.125})
        yield f"padded/{dtype}", (dtype, ATTENTION, {"mask": ("bool", (8, 1, 1, -1)), "scale": 0.125})
    for rows, length in ((300, 40_000), (100, 70_000), (20, 1 << 18), (5, 1 << 19)):
        yield f"few-parts/{rows}", ("f32", (rows, length), FORMULAS["back-logits"] if rows == 100 else {})
        yield f"few-parts/columns-{rows}", ("f32", (length // 16, rows * 32), {"axis": 0})
    yield "log-32768", ("f32", (4096, 32768), FORMULAS["log"])
    yield "back-16384", ("f32", (4096, 16384), FORMULAS["back-logits"])
    yield "fused/forward", ("f16", (2, 3, 512, 1024), EVERYTHING)
    yield "fused/split", ("f32", (2, 3, 4, 1 << 17), EVERYTHING | FORMULAS["log"])
    yield "fused/backward", ("f64", (2, 3, 512, 1024), EVERYTHING | FORMULAS["back-logits"] | {"add_to": True})
    yield "wide/offsets", ("bf16", (64, 32, 2048, 2048), {"causal": True})
    yield "wide/indices", ("f32", (1, 1 << 32), {})
    yield "staged", ("f32", (4, 1 << 17), {"staged": True})
    yield "realigned", ("f32", (4096, 1024), {})
    yield "odd/rows", ("f32", (64, 12, 197, 197), {})
    yield "odd/short", ("f32", (1 << 20, 10), {})
    yield "odd/columns", ("f32", (64, 21, 197, 197), {"axis": 1})
    yield "odd/one-entry", ("f32", (1,), {})
    yield "odd/two-axes", ("f32", (16, 32, 24, 64), {"axis": (1, 3)})
    yield "odd/blocked", ("f32", (8, 3, 64, 64, 8), {"axis": 1, "layout": "nchw8c", "channels": 21})
    for dtype in ("f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz", "i32", "u64"):
        yield f"odd/{dtype}", (dtype, (4096, 512), {"out_dtype": "bf16"})


def flattened(kinds, values):
    """The (type, value) of each parameter, as Triton's launcher extracts them."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from flattened(kind, value)
        elif kind != "constexpr":
            yield kind, value


class Hopper:
    """Stands where Triton's driver would: names the target, and records launches in place of running them."""

    def __init__(self):
        self.utils, self.launches = self, []

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 << 10}

    def load_binary(self, name, cubin, shared, device):
        return None, None, 0, 0, 1024  # the last is the most threads in a program

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
            passed = list(flattened(source.signature.values(), arguments))
            facts = {"job": arguments[-2], "grid": [x, y, z], "warps": metadata.num_warps, "stream": stream}
            self.launches.append(facts | measure(metadata) | {"passed": [size_of(*one) for one in passed]})

        return launch


def size_of(kind, value):
    """In bytes, of a parameter whose value must suit its type."""
    if kind.startswith("*"):
        assert isinstance(value, torch.Tensor), (kind, value)
        return 8
    bits = int(kind[-2:])
    assert isinstance(value, float) if kind == "fp64" else type(value) is int and abs(value) < 1 << (bits - 1)
    return bits // 8


def launcher_for(dtype, shape, options):
    options, inputs = dict(options), {}
    staged = options.pop("staged", False)
    for name in ("x", "dy", "add_to", "mask", "bias", "lengths", "sinks"):
        if given := options.pop(name, name == "x"):
            kind, own = (dtype, shape) if given is True else given
            own = tuple(shape[axis] if length < 0 else length for axis, length in enumerate(own))
            inputs[name] = Strided.compact(own, BY_NAME[kind], tuple(range(len(own))))
    problem, _ = bind(Options(**options), inputs)
    return Launcher(problem, plan(problem, staged)), staged


def widths(ptx, direction):
    """The bits that each global load or store moves, without repeats."""
    found = re.findall(rf"\b{direction}\.global[.\w:]*?(?:\.v(\d))?\.b(\d+)\s", ptx)
    return sorted({int(count or 1) * int(bits) for count, bits in found})


def longest_sum(ptx):
    """The most additions in a row that each take the result of the one before."""
    depths = {}
    for result, *addends in re.findall(r"\badd(?:\.rn)?\.f(?:32|64)\s+(\S+), (\S+), (\S+);", ptx):
        depths[result] = 1 + max(depths.get(addend, 0) for addend in addends)
    return max(depths.values(), default=0)


def measure(metadata):
    cache = get_cache_manager(metadata.hash)
    ptx, cubin = (cache.get_file(f"{metadata.name}.{form}") for form in ("ptx", "cubin"))
    assembly = Path(ptx).read_text()
    facts = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-elf", cubin], text=True)
    parameters = re.findall(r"Ordinal : (\w+)\s+Offset  : \w+\s+Size    : (\w+)", facts)
    return {
        "registers": int(re.search(r"REG:(\d+)", facts)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", facts)[1]),
        "longest_sum": longest_sum(assembly),
        "loads": widths(assembly, "ld"),
        "stores": widths(assembly, "st"),
        "parameters": [size for _, size in sorted((int(place, 16), int(size, 16)) for place, size in parameters)],
    }


def tensors_for(problem, offset):
    """Only their types and addresses count."""
    kinds = {name: TORCH_DTYPES[operand.dtype] for name, operand in problem.operands.items()}
    return {name: torch.empty(2, dtype=kind)[offset:] for name, kind in kinds.items()}


def launch(name, launcher, staged):
    for job in launcher.plan.jobs:
        launcher.compile(job)
    for offset in (0, 1, 0) if name == "realigned" else (0,):
        launcher(tensors_for(launcher.problem, offset))
    if staged:
        records = (launcher.records(launcher.plan.parts, "cpu"), launcher.records(1, "cpu"))
        launcher.start("merge", tensors_for(launcher.problem, 0), records, (0, 1 << 17))


def count_kernels():
    """Those that decoding needs, and the compilations when four threads ask for one kernel."""
    compiled = []
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda key, **_: compiled.append(key) or True):
        for keys in range(1, 2049):
            launcher_for("f32", (1, 32, 1, keys), {"scale": 0.125})[0].compile("resident")
    decoding, compiled = len(set(compiled)), []
    launcher = launcher_for("f16", (70, 70), {})[0]
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda key, **_: compiled.append(key)):
        list(ThreadPoolExecutor(4).map(launcher.compile, ["resident"] * 4))
    return {"decoding": decoding, "threads": len(compiled)}


def main():
    driver = Hopper()
    triton.runtime.driver.set_active(driver)
    for name, case in cases():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            launcher, staged = launcher_for(*case)
            launch(name, launcher, staged)
            for facts in driver.launches:
                print(json.dumps({"case": name, "pattern": launcher.plan.pattern} | facts), flush=True)
            driver.launches.clear()
    if sys.argv[1:] == ["count"]:
        print(json.dumps(count_kernels()))


if __name__ == "__main__":
    main()
