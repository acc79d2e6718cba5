"""`diff` of two sets of tensors that are matched by name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from softmaxkit.errors import EmptyError, InputError
from softmaxkit.verify import wording
from softmaxkit.verify.records import Difference


def compare(a: Any, b: Any, compare_pair: Callable[[Any, Any], Difference]) -> Difference:
    """In a's order. The names of nested dicts, lists and tuples of tensors are joined with dots."""
    first, second, tensors = _by_name(a), _by_name(b), {}
    for name in (name for name in first if name in second):
        try:
            tensors[name] = compare_pair(first[name], second[name])
        except EmptyError:
            continue
        except InputError as error:
            raise InputError(f"{name}: {error.reason}", *error.fixes, operand=error.operand) from error
    return overall(
        tensors, [name for name in first if name not in second], [name for name in second if name not in first]
    )


def overall(tensors: dict[str, Difference], only_in_a: list[str], only_in_b: list[str]) -> Difference:
    alone, failing = len(only_in_a) + len(only_in_b), [name for name, one in tensors.items() if not one]
    if not tensors and not alone:
        raise EmptyError("neither side has any entries, so there is nothing to compare")
    summary = f"All {len(tensors):,} pairs of tensors match" if tensors else "No tensor has a partner"
    if precisions := sorted({one.precision for one in tensors.values() if one.precision}):
        summary += f", at the precision of {' and '.join(precisions)}"
    if failing:
        summary = f"{len(failing):,} of {len(tensors):,} pairs of tensors fail, first {failing[0]}"
    summary += f"; {alone:,} found on one side only" * bool(alone)
    summary += wording.not_compared_in(*(one.errors for one in tensors.values() if one.errors)) + "."
    return Difference(
        passed=not (failing or alone),
        summary=next(iter(tensors.values())).summary if len(tensors) == 1 and not alone else summary,
        pattern=tensors[failing[0]].pattern if failing else None,
        tensors=tensors,
        first_divergence=failing[0] if failing else None,
        only_in_a=tuple(only_in_a),
        only_in_b=tuple(only_in_b),
    )


def is_collection(value: Any) -> bool:
    """A list of NumPy arrays alone is one tensor, as NumPy has it."""
    return isinstance(value, Mapping) or (_is_listed(value) and not all(isinstance(one, np.ndarray) for one in value))


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(one, Mapping) or getattr(one, "shape", ()) or (isinstance(one, tuple) and _is_listed(one))
        for one in value
    )


def _by_name(collection: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, tensor in _flattened(collection):
        if name in tensors:
            raise InputError(f"two tensors are both named {name!r}, once nested names are joined with dots")
        tensors[name] = tensor
    return tensors


def _flattened(value: Any, name: str | None = None) -> Iterator[tuple[str, Any]]:
    if (listed := _is_listed(value)) or isinstance(value, Mapping):
        for key, inner in enumerate(value) if listed else value.items():
            yield from _flattened(inner, str(key) if name is None else f"{name}.{key}")
    elif value is not None:
        yield name or "", value
