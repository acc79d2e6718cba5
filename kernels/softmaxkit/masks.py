"""Reading a mask in any of the forms that people store one."""

from typing import Literal

import numpy as np

from softmaxkit import dtypes, tiles
from softmaxkit.dtypes import BOOL, Array
from softmaxkit.errors import InputError
from softmaxkit.sources import InMemory, Mapped, Source

MaskKind = Literal["keep", "additive"]
HIGHEST_FILL = -1000.0  # an additive mask drops with this or less
_FILL = np.float32(HIGHEST_FILL)


def kind_of(source: Source, invert: bool = False) -> MaskKind:
    """The kind that the first non-zero value shows. Floats that are all zero pad nothing, inverted or not."""
    if source.dtype.kind != "i" and not dtypes.is_float(source.dtype):
        return "keep"
    for region in tiles.scan(source):
        values = source.read(region)
        nonzero = values != 0
        if nonzero.any():
            return "additive" if float(values.flat[nonzero.argmax()]) < 0 else "keep"
    return "additive" if dtypes.is_float(source.dtype) and not invert else "keep"


def as_keep(source: Source, kind: MaskKind, invert: bool = False, operand: str = "mask") -> Source:
    """The mask as booleans that are true where an entry is kept. Reading it refuses values of another kind."""
    if source.dtype.kind not in "biu" and not dtypes.is_float(source.dtype):
        raise InputError(f"a mask can't hold {dtypes.name_of(source.dtype)}", operand=operand)
    if source.dtype == BOOL and kind == "keep":
        return Mapped(source, BOOL, np.logical_not) if invert else source

    def convert(values: Array) -> Array:
        if (kept := _kept_if_of_kind(values, kind, invert)) is None:
            raise _not_a_mask(values[~np.logical_or(*_split(values, kind))][0], kind, operand)
        return kept

    return Mapped(source, BOOL, convert)


def kept_array(mask: Array) -> Array:
    """`as_keep` for an array. Each stored value is converted once, even if the caller has broadcast it already."""
    if 0 in mask.strides and mask.size:
        stored = mask[*(slice(None if stride else 1) for stride in mask.strides), ...]
        return np.broadcast_to(_converted(stored), mask.shape)
    return _converted(mask)


def _converted(mask: Array) -> Array:
    # Trying each kind is quicker than finding the first value that shows it, while the mask fits the cache.
    if mask.size <= tiles.CACHED_ENTRIES and dtypes.name_of(mask.dtype) in dtypes.BY_NAME:
        # The order reads a mask of all zeros as `kind_of` does.
        kinds: tuple[MaskKind, ...] = ("additive", "keep") if dtypes.is_float(mask.dtype) else ("keep", "additive")
        for kind in kinds:
            if (kept := _kept_if_of_kind(mask, kind, invert=False)) is not None:
                return kept
    stored = InMemory(mask)
    source, kept = as_keep(stored, kind_of(stored)), np.empty_like(mask, BOOL)
    for region in tiles.scan(stored):
        kept[region] = source.read(region)
    return kept


def _kept_if_of_kind(values: Array, kind: MaskKind, invert: bool) -> Array | None:
    zero, other = _split(values, kind)
    if np.count_nonzero(zero) + np.count_nonzero(other) != values.size:
        return None
    return np.asarray(zero if (kind == "additive") != invert else other)


def _split(values: Array, kind: MaskKind) -> tuple[Array, Array]:
    """Where the mask is zero, and where it has its kind's other value."""
    if not (values.itemsize == 2 and values.dtype.isnative and dtypes.is_float(values.dtype)):
        return values == 0, values == 1 if kind == "keep" else values <= _FILL
    # NumPy compares 16-bit floats one at a time, and their bits a vector at a time.
    bits = values.view(np.uint16)
    one, fill, lowest = np.array([1, HIGHEST_FILL, -np.inf], values.dtype).view(np.uint16)
    return (bits & 0x7FFF) == 0, bits == one if kind == "keep" else (bits >= fill) & (bits <= lowest)


def _not_a_mask(value: float, kind: MaskKind, operand: str) -> InputError:
    allowed = "0 and 1" if kind == "keep" else f"0 and values of {HIGHEST_FILL:g} and below"
    reason = f"the mask holds {float(value):g}, but one read as {kind} has only {allowed}"
    if operand != "mask":
        return InputError(reason, operand=operand)
    return InputError(
        f"{reason}. Save it as bool, unless its values are to be added as a bias", {"bias": ...}, operand="mask"
    )
