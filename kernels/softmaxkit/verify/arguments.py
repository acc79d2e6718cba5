"""What the public functions of `verify` do alike with their arguments."""

from collections.abc import Mapping
from typing import Any

from softmaxkit import arrays, dtypes
from softmaxkit.arrays.memory import HOST
from softmaxkit.quantised import Decoded, Quantised
from softmaxkit.sources import InMemory, Source
from softmaxkit.streaming import Limits
from softmaxkit.values import require_count


def compute_name(compute: Any) -> Any:
    return compute if compute is None or isinstance(compute, str) else dtypes.name_of(dtypes.output_dtype(compute))


def source_of(name: str, value: Any) -> Source:
    if isinstance(value, Quantised):
        codes = arrays.to_numpy(name, value.codes)
        return Decoded(InMemory(codes), value.coding(codes.dtype))
    return InMemory(arrays.to_numpy(name, value))


def operands_of(given: Mapping[str, Any]) -> dict[str, Source]:
    """Return a problem's operands as sources, by their names in `OPERANDS`. Those that are None are left out."""
    return {name: InMemory(HOST.accept(name, one)) for name, one in given.items() if one is not None or name == "x"}


def limits_of(max_memory: int, threads: int | None) -> Limits:
    require_count("max_memory", max_memory)
    require_count("threads", threads)
    return Limits(int(max_memory), threads and int(threads))
