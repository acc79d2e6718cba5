"""Measures the diagnosis of attention on planted faults. From tests/:

python -m support.flash_survey DTYPE FIRST_SEED COUNT [TENSORS.safetensors]

The file holds a model's q, k and v for some layers, as NAME.q and so on. Half of the problems are then taken from it.
"""

import sys
from collections import Counter

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

import softmaxkit as sk
from support.cases import pick
from support.faults_kernel import NotApplicable
from support.flash import F32, FAULTS, Flash

DTYPES = {"f32": F32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def tensors(rng, wants, real):
    """`real` holds a model's q, k and v for each layer."""
    if real and "long" not in wants and rng.random() < 0.5:
        layer = pick(rng, sorted({name.rpartition(".")[0] for name in real if name.endswith(".q")}))
        keys = int(rng.integers(70, real[f"{layer}.k"].shape[2] + 1))
        q, k, v = (real[f"{layer}.{name}"][:, :, :keys].astype(F32) for name in "qkv")
    else:
        keys = int(rng.integers(1000, 3000) if "long" in wants else rng.integers(70, 400))
        batches, groups, depth = (
            pick(rng, [1, 2]),
            pick(rng, [2, 3] if "groups" in wants else [1, 2]),
            pick(rng, [32, 64, 80]),
        )
        q = rng.normal(0, pick(rng, [1, 2]), (batches, groups * pick(rng, [2, 3]), keys, depth))
        k, v = rng.normal(size=(2, batches, groups, keys, depth))
    queries = keys if "square" in wants else pick(rng, [1, 7, 40] if "long" in wants else [1, 7, 40, keys])
    return q[:, :, -queries:] * (60 if "high logits" in wants else 1), k, v.copy()


def problem(rng, dtype, wants=(), real=None):
    q, k, v = tensors(rng, wants, real)
    (batches, heads, queries, _), keys = q.shape, k.shape[2]
    choices = {
        "causal": lambda: {"causal": "bottom-right"},
        "lengths": lambda: {"lengths": rng.integers(keys // 3, keys - 1, (batches, 1, 1, 1))},
        "left padding": lambda: {"mask": np.arange(keys) >= rng.integers(keys // 4, keys * 2 // 3, (batches, 1, 1, 1))},
        "bias": lambda: {"bias": rng.normal(0, 1, (1, heads, queries, keys)).astype(dtype)},
        "softcap": lambda: {"softcap": float(pick(rng, [5, 10, 20]))},
        "sinks": lambda: {"sinks": rng.normal(4, 1, heads).astype(F32)},
    }
    keywords = {}
    for name, make in choices.items():
        keywords |= make() if name in wants or rng.random() < (0.5 if name == "causal" else 0.1) else {}
    if "window" in wants or ("causal" in keywords and rng.random() < 0.1):
        keywords["window"] = int(rng.integers(9, keys // 2))
    if "NaN" in wants:
        v[np.broadcast_to(np.arange(keys)[:, None] >= keywords["lengths"], v.shape)] = np.nan
    return (*(tensor.astype(dtype) for tensor in (q, k, v)), keywords)


def planted(fault, dtype, seed, real=None):
    """A problem whose output the fault changes, whether or not the check notices; that output; and the right one."""
    rng = np.random.default_rng([seed, *fault.__name__.encode()])
    for _ in range(20):
        *inputs, keywords = problem(rng, dtype, fault.wants, real)
        try:
            kernel = fault(*inputs, keywords, rng)
            observed, right = kernel.run(), Flash(*inputs, keywords, rng)
        except NotApplicable:
            continue
        right.block = kernel.block
        if not np.array_equal(observed, right := right.run()):
            return inputs, keywords, observed, right
    return None


def others_pass(inputs, keywords, observed):
    """vLLM's fixed tolerance, and FlashAttention's twice the largest error of eager attention in the same type."""
    with np.errstate(all="ignore"):
        kernel = Flash(*inputs, keywords, np.random.default_rng(0))
        z, v, dtype = kernel.masked(), kernel.values(), observed.dtype

        def eager(held):
            peak = kernel.shift(held(z).max(3, keepdims=True)).astype(float)
            terms = np.exp(held(z) - peak)
            return held(held(np.nan_to_num(terms / kernel.whole(terms.sum(3, keepdims=True), peak))) @ v)

        exact, rough = eager(lambda values: values), eager(lambda values: values.astype(dtype).astype(float))
        error = np.abs(observed.astype(float) - exact)
        rules = {
            "vLLM": (error <= 1.5e-2 + 1e-2 * np.abs(exact)).all(),
            "FlashAttention": error.max() <= 2 * np.abs(rough - exact).max(),
        }
    return [f"{name} passes" for name, passes in rules.items() if passes]


def survey(dtype, seeds, real=None, faults=FAULTS, report=lambda line: None):
    counts = Counter()
    for seed, fault in ((seed, fault) for seed in seeds for fault in faults):
        if example := planted(fault, dtype, seed, real):
            inputs, keywords, observed, right = example
            verdict = sk.check_attention(*inputs, observed, **keywords)
            found = [cause.id for cause in verdict.causes]
            outcome = "missed" if verdict else "none" if not found else "right" if found[0] == fault.id else "wrong"
            outcome = "listed" if outcome == "wrong" and fault.id in found else outcome
            alarm = ["false alarm"] * (not sk.check_attention(*inputs, right, **keywords))
            counts.update(["all", outcome, *alarm, *others_pass(inputs, keywords, observed)])
            if outcome != "right" or alarm:
                shapes = [list(tensor.shape) for tensor in inputs[:2]]
                told = [cause.summary for cause in verdict.causes]
                report(f"{outcome} {fault.__name__} {seed} {alarm} {shapes} {list(keywords)} {told}")
    return counts


if __name__ == "__main__":
    name, first, count, *path = sys.argv[1:]
    seeds = range(int(first), int(first) + int(count))
    print(dict(survey(DTYPES[name], seeds, load_file(path[0]) if path else None, report=print)))
