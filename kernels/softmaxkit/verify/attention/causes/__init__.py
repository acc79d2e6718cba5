"""The causes of a wrong attention: those of its softmax that show through the values, and its own."""

from collections.abc import Callable

from softmaxkit.verify.attention.causes import blocks, indexing, padding
from softmaxkit.verify.attention.sample import AttentionSample
from softmaxkit.verify.diagnosis import causes
from softmaxkit.verify.diagnosis.causes import Known, Table, always
from softmaxkit.verify.diagnosis.causes.replay import Replays

# These need the probabilities themselves, or lay the scores out in memory.
UNSEEN = {"wrong-op", "swapped-arguments", "flattened-axes", "wrong-axis", "permuted-layout", "wrong-stride", "dropout"}
UNSEEN |= {
    "split-rows",
    "low-precision",
    "quantised",
    "inexact-exp",
    "rounded-normaliser",
    "wrong-zero-point",
    "wrong-output-scale",
}


def _own(name: str, replays: Callable[[AttentionSample], Replays], fix: str) -> Known:
    return Known(name, replays, always, fix)  # type: ignore[arg-type]


# fmt: off
OWN: Table = (
    _own("nan-in-padding", padding.nan_in_padding,
         "Load 0 for the values of dropped keys, and set their scores instead of adding to them: 0 times NaN is NaN."),
    _own("head-mapping", indexing.head_mapping,
         "Query head h reads key head h // (H / G): repeat each key head, as repeat_interleave does."),
    _own("axis-order", indexing.axis_order,
         "Transpose between [B,S,H,D] and [B,H,S,D], which a reshape doesn't do, or use each tensor's own strides."),
    _own("wrong-length", padding.wrong_length, "Keep the keys j < length: a length is a count, not the last index."),
    _own("padding-side", padding.padding_side,
         "Take the padding from the mask, or offset the keys by it: a length alone means padding on the right."),
    _own("stale-output", blocks.stale_output,
         "Multiply the running output by exp(old maximum - new maximum), like the running sum."),
    _own("split-merge", blocks.split_merge,
         "Weigh each split by exp(its lse - the whole lse), with both logarithms in the base of that exp."),
)
NARROW: Table = (
    _own("narrow-accumulator", blocks.narrow_output, "Keep the running output in f32, and round it once at the end."),
    _own("low-precision", blocks.narrow_inputs, "Multiply in f32, or accept the precision if it is intended."),
)
# fmt: on
KNOWN: Table = (*OWN[:4], *(known for known in causes.KNOWN if known.id not in UNSEEN), *OWN[4:], *NARROW)
FIXES = {known.id: known.fix for known in OWN}
