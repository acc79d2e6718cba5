"""Compiles the CUDA kernels for an H100, which needs no GPU, and reports what each one uses.

python tools/inspect_cuda.py [--json] [--assembly] [CASE ...]
"""

import argparse
import json
import os
import re
import subprocess
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import triton
from triton.backends.compiler import GPUTarget

from softmaxkit.binding import bind
from softmaxkit.cuda.launch import Launcher
from softmaxkit.cuda.plan import plan
from softmaxkit.dtypes import BY_NAME
from softmaxkit.options import Options
from softmaxkit.problem import Operand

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
    for walk, (shape, options) in WALKS.items():
        for name, formula in FORMULAS.items():
            yield f"{walk}/{name}", ("f32", shape, options | formula)
        for dtype in ("bf16", "f16", "f64"):
            yield f"{walk}/{dtype}", (dtype, shape, options)
    for dtype in ("f32", "bf16"):
        for length in (1000, 1024, 8192, 16384, 32768):
            yield f"length-{length}/{dtype}", (dtype, (4096, length), {})
        yield f"causal/{dtype}", (dtype, ATTENTION, {"causal": True, "scale": 0.125})
        yield f"padded/{dtype}", (dtype, ATTENTION, {"mask": ("bool", (8, 1, 1, -1)), "scale": 0.125})
        yield f"masked-32768/{dtype}", (dtype, (4096, 32768), {"mask": ("bool", (-1, -1))})
        yield f"log-32768/{dtype}", (dtype, (4096, 32768), FORMULAS["log"])
    yield "back-16384", ("f32", (4096, 16384), FORMULAS["back-logits"])
    yield "fused/forward", ("f16", (2, 3, 512, 1024), EVERYTHING)
    yield "fused/split", ("f32", (2, 3, 4, 1 << 17), EVERYTHING | FORMULAS["log"])
    yield "fused/backward", ("f64", (2, 3, 512, 1024), EVERYTHING | FORMULAS["back-logits"] | {"add_to": True})
    yield "wide/offsets", ("bf16", (64, 32, 2048, 2048), {"causal": True})
    yield "wide/indices", ("f32", (1, 1 << 32), {})
    yield "staged", ("f32", (4, 1 << 17), {"staged": True})
    yield "odd/rows", ("f32", (64, 12, 197, 197), {})
    yield "odd/short", ("f32", (1 << 20, 10), {})
    yield "odd/columns", ("f32", (64, 21, 197, 197), {"axis": 1})
    yield "odd/one-entry", ("f32", (1,), {})
    yield "odd/two-axes", ("f32", (16, 32, 24, 64), {"axis": (1, 3)})
    yield "odd/blocked", ("f32", (8, 3, 64, 64, 8), {"axis": 1, "layout": "nchw8c", "channels": 21})
    for dtype in ("f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz", "i32", "u64"):
        yield f"odd/{dtype}", (dtype, (4096, 512), {"out_dtype": "bf16"})


class Hopper:
    """Stands where Triton's driver would, and names the target."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def launcher_for(dtype, shape, options):
    options, inputs = dict(options), {}
    staged = options.pop("staged", False)
    for name in ("x", "dy", "add_to", "mask", "bias", "lengths", "sinks"):
        if given := options.pop(name, name == "x"):
            kind, own = (dtype, shape) if given is True else given
            own = tuple(shape[axis] if length < 0 else length for axis, length in enumerate(own))
            inputs[name] = Operand.compact(own, BY_NAME[kind], tuple(range(len(own))))
    problem, _ = bind(Options(**options), inputs)
    return Launcher(problem, plan(problem, staged)), ("merge",) * staged


def dump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def widths(ptx, direction):
    """The bits that each global load or store moves, without repeats."""
    found = re.findall(rf"\b{direction}\.global[.\w:]*?(?:\.v(\d))?\.b(\d+)\s", ptx)
    return sorted({int(count or 1) * int(bits) for count, bits in found})


def measure(launcher, job):
    compiled, variant = launcher.compile(job), launcher.plan.variant
    ptx, usage = compiled.asm["ptx"], dump(compiled.asm["cubin"], "--dump-resource-usage")
    return compiled, {
        "job": job,
        "patch": [variant.rows, variant.steps],
        "warps": launcher.plan.warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "loads": widths(ptx, "ld"),
        "stores": widths(ptx, "st"),
        "wide_divisions": len(re.findall(r"\b(?:div|rem)\.[su]64", ptx)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="the starts of their names (default: all)")
    parser.add_argument("--json", action="store_true", help="one object for each kernel")
    parser.add_argument("--assembly", choices=["ttgir", "ptx", "sass"], help="print this form of each kernel too")
    arguments = parser.parse_args()
    triton.runtime.driver.set_active(Hopper())
    for name, case in cases():
        if not name.startswith(tuple(arguments.cases or [""])):
            continue
        launcher, more_jobs = launcher_for(*case)
        for job in launcher.plan.jobs + more_jobs:
            compiled, facts = measure(launcher, job)
            facts = {"case": name, "pattern": launcher.plan.pattern} | facts
            line = f"{name:32}" + " ".join(f"{key}={value}" for key, value in list(facts.items())[2:])
            print(json.dumps(facts) if arguments.json else line, flush=True)
            if arguments.assembly:
                form = arguments.assembly
                print(dump(compiled.asm["cubin"], "-sass") if form == "sass" else compiled.asm[form])


if __name__ == "__main__":
    main()
