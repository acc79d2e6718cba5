"""Times each option through the Python API and the command line, on a small and a large tensor. Prints Markdown."""

import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import softmaxkit as sk
from softmaxkit.api import FUNCTIONS
from softmaxkit_cli.errors import flags_for

SHAPES = ((3, 4, 37, 37), (5, 12, 777, 777))
random = np.random.default_rng(7)


def features(shape):
    """For each feature, keywords for the API. `x` replaces the plain input."""
    batch, heads, _, keys = shape
    x, dy = (random.standard_normal(shape, np.float32) * 3 for _ in range(2))
    lengths = random.integers(keys // 2, keys, (batch, 1, 1))
    mask, y = np.arange(keys) < lengths[..., None], sk.softmax(x)

    def blocked(layout, *stored):
        return {"x": np.resize(x, stored), "axis": 1, "layout": layout, "channels": 29}

    spatial = x.size // 32
    return x, {
        "plain": {},
        "log-softmax": {"op": "log-softmax"},
        "axis 0": {"axis": 0},
        "axis 2": {"axis": 2},
        "axes 1,3": {"axis": (1, 3)},
        "flatten": {"axis": 1, "flatten": True},
        "scale, temperature": {"scale": 0.3, "temperature": 0.7},
        "softcap": {"softcap": 30.0},
        "bias": {"bias": dy[:1]},
        "sinks": {"sinks": np.ones(heads, np.float32)},
        "padding mask": {"mask": mask},
        "full mask": {"mask": dy > -3},
        "additive mask": {"mask": np.where(mask, 0, -1e9).astype(np.float32)},
        "full additive mask": {"mask": np.where(dy > -3, 0, -1e9).astype(np.float32)},
        "lengths": {"lengths": lengths},
        "causal": {"causal": True},
        "window": {"causal": True, "window": 20},
        "empty rows, uniform": {"mask": mask.swapaxes(2, 3), "empty_rows": "uniform"},
        "-1e9 fills": {"x": np.where(mask, x, np.float32(-1e9))},
        "f16": {"x": x.astype(np.float16)},
        "bf16": {"x": x.astype(ml_dtypes.bfloat16)},
        "f64": {"x": x.astype(np.float64)},
        "f32 to bf16": {"out_dtype": "bf16"},
        "int32": {"x": x.astype(np.int32)},
        "Fortran order": {"x": np.asfortranarray(x)},
        "big-endian": {"x": x.astype(">f4")},
        "nchw8c": blocked("nchw8c", 1, 4, spatial, 8),
        "nchw16c": blocked("nchw16c", 1, 2, spatial, 16),
        "nc4hw4": blocked("nc4hw4", 1, 8, spatial, 4),
        "c4nhw4": blocked("c4nhw4", 8, 1, spatial, 4),
        "backward": {"x": y, "dy": dy},
        "backward, masked": {"x": sk.softmax(x, mask=mask), "dy": dy, "mask": mask},
        "backward, log": {"x": sk.log_softmax(x), "dy": dy, "op": "log-softmax"},
        "backward from logits": {"dy": dy, "from_logits": True},
    }


def api_calls(x, keywords):
    """A call of the kernel, and a check of its result."""
    settings = dict(keywords)
    x, dy, op = settings.pop("x", x), settings.pop("dy", None), settings.pop("op", "softmax")
    run = partial(FUNCTIONS[op, dy is not None], x, *([] if dy is None else [dy]), **settings)
    out = run()
    return partial(run, out=out), lambda: sk.check(x, out, op=op, grad=dy, **settings).raise_if_failed()


def commands(x, keywords, folder):
    flags = {}
    for name, value in ({"x": x} | keywords).items():
        if isinstance(value, np.ndarray):
            np.save(folder / name, value)
            value = f"{name}.npy"
        flags["grad" if name == "dy" else name] = value
    del flags["x"]
    words = flags_for(flags)
    call = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    def run():
        (folder / "out.npy").unlink(missing_ok=True)
        call(["softmaxkit", "run", "x.npy", "-o", "out.npy", *words])

    return run, partial(call, ["softmaxkit", "check", "x.npy", "out.npy", *words])


def milliseconds(call):
    calls = max(1, int(0.02 / min(timeit.repeat(call, number=1, repeat=2))))
    return f"{min(timeit.repeat(call, number=calls, repeat=2)) / calls * 1e3:.3g}"


def main():
    cells = {}
    with tempfile.TemporaryDirectory() as folder:
        for shape in SHAPES:
            x, table = features(shape)
            for name, keywords in table.items():
                calls = (*api_calls(x, keywords), *commands(x, keywords, Path(folder)))
                cells.setdefault(name, []).append([milliseconds(call) for call in calls])
    print("| ms, small / large | `sk.softmax` | `sk.check` | `run` | `check` |\n|---|---|---|---|---|")
    for name, (small, large) in cells.items():
        print("|", " | ".join([name, *map(" / ".join, zip(small, large, strict=True))]), "|")


if __name__ == "__main__":
    main()
