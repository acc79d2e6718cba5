"""A model's inputs: the user's, or seeded ones with odd lengths and a padded row."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from softmaxkit import dtypes
from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.models.graph import Graph

BATCH, SEQUENCE, PAST = 2, 13, 7
# The first that a dimension's name holds gives its length.
USUAL = {"batch": BATCH, "past": PAST, "decode": 5, "channel": 3, "height": 224, "width": 224, "feature_size": 80}
MOST_ENTRIES = 1 << 28


def _declared(one: Any) -> tuple[dtypes.DType, list[int | str]]:
    if not one.type.HasField("tensor_type"):
        raise InputError(f"the model's input {one.name} is no tensor, which isn't supported")
    kind = one.type.tensor_type
    lengths = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in kind.shape.dim]
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)), lengths


def fitted(graph: Graph, given: Mapping[str, Array]) -> dict[str, Array]:
    """In the types that the model takes. A file's one unnamed tensor serves a model with one input."""
    if len(graph.inputs) == len(given) == 1:
        given = {graph.inputs[0].name: next(iter(given.values()))}
    if missing := [one.name for one in graph.inputs if one.name not in given]:
        held = ", ".join(name or "an unnamed tensor" for name in list(given)[:8]) or "nothing"
        raise InputError(f"the model needs the input {', '.join(missing[:8])}, but was given {held}", operand="inputs")
    feeds = {}
    for one in graph.inputs:
        (dtype, lengths), array = _declared(one), given[one.name]
        pairs = zip(lengths, array.shape, strict=False)
        if lengths and (len(lengths) != array.ndim or any(isinstance(own, int) and own != has for own, has in pairs)):
            raise InputError(
                f"{one.name} has shape {list(array.shape)}, but the model takes {lengths}", operand="inputs"
            )
        feeds[one.name] = np.array(array, dtype, order="C")
        if dtype.kind in "iub" and (feeds[one.name] != array).any():
            raise InputError(f"{one.name} holds values that are no {dtypes.name_of(dtype)}", operand="inputs")
    return feeds


def made(graph: Graph, dimensions: Mapping[str, int], seed: int, true_drops: bool) -> dict[str, Array]:
    """Masks are true where an entry is kept, unless `true_drops`."""
    declared, rng = {one.name: _declared(one) for one in graph.inputs}, np.random.default_rng(seed)
    names = {
        word for _, lengths in declared.values() for one in lengths if isinstance(one, str) for word in _terms(one)
    }
    if unknown := sorted(dimensions.keys() - names):
        listed = ", ".join(sorted(name for name in names if name and not name.isdigit())) or "none that can vary"
        raise InputError(f"the model has no dimension {unknown[0]}; it has {listed}")
    shapes = {name: _shape(name, lengths, dimensions) for name, (_, lengths) in declared.items()}
    past = next((shape[-2] for name, shape in shapes.items() if name.startswith("past") and len(shape) > 3), 0)
    if past and {"input_ids", "attention_mask"} <= shapes.keys():
        own = declared["attention_mask"][1][-1]
        if isinstance(own, str) and own not in dimensions and own != declared["input_ids"][1][-1]:
            shapes["attention_mask"] = (*shapes["attention_mask"][:-1], past + shapes["input_ids"][-1])
    if sum(np.prod(shape, dtype=float) for shape in shapes.values()) > MOST_ENTRIES:
        raise InputError(f"inputs of these lengths have more than {MOST_ENTRIES:,} entries")
    feeds = {name: _values(name.lower(), shapes[name], dtype, past, rng) for name, (dtype, _) in declared.items()}
    feeds |= {name: 1 - values for name, values in feeds.items() if true_drops and is_mask(name)}
    return {name: np.array(values, declared[name][0]) for name, values in feeds.items()}


def is_mask(name: str) -> bool:
    return "mask" in name.lower() or "pad" in name.lower()


def _terms(dimension: str) -> list[str]:
    """Exporters name a sum such as `past_sequence_length + 1`."""
    return re.split(r"\s*\+\s*", dimension)


def _shape(name: str, lengths: list[int | str], dimensions: Mapping[str, int]) -> tuple[int, ...]:
    def length(axis: int, term: str) -> int:
        if term in dimensions or term.isdigit():
            return dimensions[term] if term in dimensions else int(term)
        if name == "input_features" and axis == 2:
            return 3000  # Whisper takes no other
        usual = PAST if name.startswith("past") and axis == len(lengths) - 2 and "encoder" not in term else SEQUENCE
        return next((value for word, value in USUAL.items() if word in term.lower()), usual if axis else BATCH)

    return tuple(
        one if isinstance(one, int) else sum(length(axis, term) for term in _terms(one))
        for axis, one in enumerate(lengths)
    )


def _values(name: str, shape: tuple[int, ...], dtype: dtypes.DType, past: int, rng: np.random.Generator) -> Array:
    if dtype.kind in "OUS":
        raise InputError(f"the input {name} is text, which can't be made up")
    if is_mask(name) or dtype.kind == "b":
        values = np.ones(shape)
        if len(shape) > 1 and is_mask(name):
            values[-1, ..., shape[-1] - shape[-1] // 4 :] = 0
        return values
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) + past, shape)
    if dtype.kind in "iu":
        return np.zeros(shape) if "type" in name or "segment" in name else rng.integers(3, 100, shape)
    return rng.standard_normal(shape)
