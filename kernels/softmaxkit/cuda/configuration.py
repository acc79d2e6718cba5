"""What the host tells a kernel: a configuration, which is fixed when it is compiled, and the arguments."""

from typing import Any, Literal, NamedTuple

from softmaxkit.jit.formula import Formula

# resident: rows stay in registers from load to store. online: one program reads its rows twice.
# reduce, then apply: several programs share each row. merge: adds a tile's parts to its rows' totals.
Job = Literal["resident", "online", "reduce", "merge", "apply"]

RAMPS = ("lengths", "causal", "window", "padding")
# A whole number as (2 * quotient + 1, factor). The compiler knows the factor, and proves alignment from it.
# The quotient is disguised, or Triton would compile anew whenever it is 1 or a multiple of 16.
Count = tuple[Any, Any]


class Configuration(NamedTuple):
    """Kernels may read only the fields of this and its formula: Triton's copy of a named tuple has no properties."""

    formula: Formula
    rows: int  # in a patch, which is what a program loads at once
    steps: int  # along those rows
    row_vector: int  # neighbours in memory that one thread takes; one of the two is 1
    step_vector: int
    folds: int  # how often a patch's steps can be halved within each thread
    parts: int  # of a row, at most
    masked: bool
    ramps: tuple[bool, ...]  # which of RAMPS apply
    skips: bool  # vectors that the ramps drop whole are not loaded
    bytewise: tuple[str, ...]  # the fp8 format of each of `Operands`, or ""
    wide_indices: bool
    wide_offsets: bool


class Operands(NamedTuple):
    """One thing for each tensor that a kernel may walk: its pointer, or its strides."""

    x: Any = None
    dy: Any = None
    bias: Any = None
    sinks: Any = None
    add_to: Any = None
    mask: Any = None
    lengths: Any = None
    out: Any = None


class Walk(NamedTuple):
    """The axes that count rows, or those that count steps along a row, coalesced and fastest first.

    One index runs over them all. It takes the fastest as padded to whole vectors, so that none straddles two axes.
    """

    extents: tuple[Count, ...]
    padded: Count
    strides: Operands  # in elements, for each axis
    ramp_steps: tuple[tuple[Count, ...], ...]


class Totals(NamedTuple):
    """All that a stretch of a row contributes. Sums are in terms that depend on the peak."""

    peak: Any
    count: Any  # entries left out of `mass`: log-softmax's winners, or the live ones of a saved output
    mass: Any
    mass_carry: Any  # what rounding took from `mass`
    weighted: Any  # the backward pass's sum
    weighted_carry: Any
