"""Independent answers from PyTorch autograd in float64, and the contract's measure of error."""

import math

import ml_dtypes
import numpy as np
import torch


def tensor(array):
    return torch.from_numpy(np.array(array, np.float64, order="C"))


def per_row(case, name):
    values, shape = np.asarray(case.keywords[name]), case.x.shape
    if name == "sinks" and values.shape == shape[1:2] and len(shape) == 4 and 1 not in case.axes:
        values = values.reshape(-1, 1, 1)
        return tensor(
            np.broadcast_to(values, [1 if axis in case.axes else size for axis, size in enumerate(shape)])
        ).flatten()
    return tensor(np.broadcast_to(values, [size for axis, size in enumerate(shape) if axis not in case.axes])).flatten()


def as_rows(case, values):
    """[rows, row length]"""
    last = tuple(range(-len(case.axes), 0))
    moved = values.expand(case.x.shape).movedim(case.axes, last)
    return moved.reshape(-1, math.prod(case.x.shape[axis] for axis in case.axes))


def from_rows(case, rows):
    last = tuple(range(-len(case.axes), 0))
    return np.moveaxis(rows.detach().numpy().reshape(np.moveaxis(case.x, case.axes, last).shape), last, case.axes)


def kept_entries(case):
    keywords, kept = case.keywords, torch.ones(case.x.shape, dtype=torch.bool)
    if keywords.get("causal"):
        queries, keys = case.x.shape[-2:]
        diagonal = keys - queries if keywords["causal"] == "bottom-right" else 0
        kept = kept.tril(diagonal).triu(diagonal - keywords.get("window", queries + keys) + 1)
    kept = as_rows(case, kept & (tensor(keywords.get("mask", True)) != 0))
    if "lengths" in keywords:
        kept = kept & (torch.arange(kept.shape[1]) < per_row(case, "lengths")[:, None])
    return kept


def forward(case, x, kept):
    """The result with zeros in empty rows, the probabilities, which rows are empty, and how large z's terms are."""
    keywords, bias = case.keywords, as_rows(case, tensor(case.keywords.get("bias", 0.0)))
    lowest = x.detach() == -math.inf
    scores = torch.where(lowest | ~kept, x.detach().nan_to_num(0, 0, 0), x) * keywords.get("scale", 1.0)
    if "softcap" in keywords:
        scores = torch.tanh(scores / keywords["softcap"]) * keywords["softcap"]
    z = (scores + bias) / keywords.get("temperature", 1.0)
    reach = ((scores.abs() + bias.abs()) / keywords.get("temperature", 1.0)).detach().amax(1, keepdim=True)
    # Adding -inf, where filling would stop the gradient of a kept entry.
    z = z + torch.where(lowest | ~kept, -math.inf, 0.0)
    sinks = per_row(case, "sinks") if "sinks" in keywords else torch.full((len(z),), -math.inf)
    z = torch.cat([z, sinks[:, None]], 1)
    empty = (z == -math.inf).all(1, keepdim=True)
    z = z.masked_fill(empty, 0.0)
    probabilities = z.softmax(1)[:, :-1].masked_fill(empty, 0.0)
    result = z.log_softmax(1)[:, :-1].masked_fill(empty, -math.inf) if case.op == "log-softmax" else probabilities
    if case.op == "logsumexp":
        result = z.logsumexp(1, keepdim=True)
    return result, probabilities.detach(), empty, reach


def expected(case):
    """The exact result, the size that its error is measured against, and the size of z's rounding error."""
    keywords, logarithm, kept = case.keywords, case.op == "log-softmax", kept_entries(case)
    x = as_rows(case, tensor(case.x)).clone().requires_grad_()
    if case.op == "logsumexp":
        return logsumexp(case, x, kept)
    if case.dy is None:
        result, _, empty, reach = forward(case, x, kept)
        fill = {"zero": 0.0, "nan": math.nan, "uniform": 1 / x.shape[1]}[keywords.get("empty_rows", "zero")]
        result = result.detach().masked_fill(empty, torch.tensor(fill, dtype=x.dtype).log() if logarithm else fill)
        size = result.abs()
        sensitivity = torch.ones_like(size) if logarithm else size
    else:
        result, size, reach = backward(case, x, as_rows(case, tensor(case.dy)).masked_fill(~kept, 0.0), kept)
        sensitivity = size
    rounds = {"scale", "bias", "temperature", "softcap", "sinks"} & keywords.keys()
    if "sinks" in keywords:
        reach = reach + per_row(case, "sinks").abs()[:, None].nan_to_num(0, 0, 0)
    return tuple(from_rows(case, part) for part in (result, size, sensitivity * reach * bool(rounds)))


def logsumexp(case, x, kept):
    result, y, empty, reach = forward(case, x, kept)
    rounding = reach * bool({"scale", "bias", "temperature", "softcap", "sinks"} & case.keywords.keys())
    if "sinks" in case.keywords:
        rounding = rounding + per_row(case, "sinks").abs()[:, None]
    if case.dy is None:
        result = result.detach().masked_fill(empty, math.nan if case.keywords.get("empty_rows") == "nan" else -math.inf)
        shape = np.zeros(case.x.shape).sum(case.axes, keepdims=case.keywords.get("keepdims", False)).shape
        return tuple(part.numpy().reshape(shape) for part in (result, result.abs() + 1, rounding))
    dy = tensor(case.dy).reshape(-1, 1)
    (gradient,) = torch.autograd.grad(result, x, dy)
    size = y * dy.abs() * abs(case.keywords.get("scale", 1.0) / case.keywords.get("temperature", 1.0))
    return tuple(from_rows(case, part) for part in (gradient, size, size * rounding))


def backward(case, x, dy, kept):
    keywords, logarithm = case.keywords, case.op == "log-softmax"
    slope = keywords.get("scale", 1.0) / keywords.get("temperature", 1.0)
    if keywords.get("from_logits"):
        result, y, empty, reach = forward(case, x, kept)
        (gradient,) = torch.autograd.grad(result, x, dy)
        if logarithm and "softcap" not in keywords:  # x = -inf is a constant to autograd, as written above
            gradient = torch.where((x == -math.inf) & kept & ~empty, dy * slope, gradient)
    else:
        saved, reach = x.detach().masked_fill(~kept, -math.inf if logarithm else 0.0), 0.0
        y = saved.exp() if logarithm else saved
        formula = torch._log_softmax_backward_data if logarithm else torch._softmax_backward_data
        gradient = formula(dy, saved, 1, torch.float64) * slope
        gradient = gradient.masked_fill(~kept | (saved == (-math.inf if logarithm else 0)).all(1, keepdim=True), 0.0)
    if logarithm:
        return gradient, (dy.abs() + y * dy.abs().sum(1, keepdim=True)) * abs(slope), reach
    return gradient, y * (dy.abs() + (y * dy.abs()).sum(1, keepdim=True)) * abs(slope), reach


def error_in_eps(observed, exact, size, slack=0.0):
    """The worst error beyond the floor and `slack`, in units of eps * size. Non-finite values must match."""
    limits = ml_dtypes.finfo(observed.dtype.newbyteorder("="))
    floor = float(limits.smallest_subnormal) if limits.nmant == 10 else 2 * float(limits.tiny)
    with np.errstate(all="ignore"):
        rounded, wide = exact.astype(observed.dtype).astype(np.float64), observed.astype(exact.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(wide[~finite], rounded[~finite])
        excess = (np.abs(wide - exact) - floor - slack)[finite]
        assert not np.isnan(excess).any()
        return float(np.where(excess > 0, excess / (float(limits.eps) * size[finite]), 0.0).max(initial=0.0))


def assert_matches(case, observed):
    """Within the documented bounds of the oracle, beyond what rounding z in the compute type explains.

    The oracle itself errs by up to 250 eps of f64.
    """
    exact, size, rounding = expected(case)
    wide = case.x.dtype.itemsize == 8 or observed.dtype.itemsize == 8
    compute_eps = 2.0**-52 if wide else 2.0**-23
    winner = 4 * 2.0**-52 * (case.op == "log-softmax" and case.dy is None)  # PyTorch takes log(1 + rest)
    slack = compute_eps * (4 * rounding + (8 + 300 * wide) * size) + winner
    assert observed.shape == exact.shape
    bound = {2: 0.55, 4: 2 if wide else 0.55, 8: 0}[observed.dtype.itemsize]  # an f32 result takes f32's exp
    assert error_in_eps(observed, exact, size, np.nan_to_num(slack)) <= bound, case


def assert_close_for_a_peer(case, observed):
    """Other engines round x - max, and give a log-softmax's winner only an absolute accuracy."""
    exact, size, rounding = expected(case)
    size = size + (case.op == "log-softmax" and case.dy is None)
    wide = case.x.dtype.itemsize == 8 or observed.dtype.itemsize == 8
    slack = (2.0**-52 if wide else 2.0**-23) * (4 * rounding + 550 * size)
    assert observed.shape == exact.shape
    assert error_in_eps(observed, exact, size, np.nan_to_num(slack)) <= 16, case
