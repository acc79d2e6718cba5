"""The known causes of a wrong softmax. Where several fit equally, the earlier row of the table comes first."""

from collections.abc import Callable
from typing import NamedTuple

from softmaxkit.verify.diagnosis.causes import (
    accumulators,
    axes,
    codes,
    exponentials,
    extremes,
    gradients,
    logits,
    masking,
    order,
    precision,
    storage,
    strides,
    sums,
    tiling,
    totals,
)
from softmaxkit.verify.diagnosis.causes.replay import Suspect
from softmaxkit.verify.diagnosis.causes.sample import Sample


def always(sample: Sample) -> bool:
    return True


def forward(sample: Sample) -> bool:
    return not sample.backward


def backward(sample: Sample) -> bool:
    return sample.backward


def on_logits(sample: Sample) -> bool:
    """Forward, or a backward pass that repeats the forward one."""
    return sample.takes_logits


def per_row(sample: Sample) -> bool:
    return sample.problem.per_row


def subtracts_total(sample: Sample) -> bool:
    """A forward softmax or log-softmax, or the gradient of a logsumexp: all subtract the logsumexp from the logits."""
    return sample.backward == sample.options.operation.per_row


# Faults in the logits, or in which of them are kept.
AHEAD = {"empty-rows", "window-size", "causal-alignment", "mask-ignored", "mask-inverted", "mask-added"}
AHEAD |= {"mask-broadcast", "unstated-mask", "wrong-bias", "wrong-scale", "softcap"}
# Faults whose zeros or NaN are foretold by something else, and so count as evidence by themselves.
FORETOLD = {"empty-rows", "no-max-shift", "max-seeded-zero", "wrong-maximum", "masked-block", "narrow-accumulator"}
FORETOLD |= {"unwritten-rows", "tail-dropped", "nan-in-padding", "quantised"}


class Known(NamedTuple):
    id: str
    replays: Suspect
    applies: Callable[[Sample], bool]
    fix: str

    def serves(self, sample: Sample) -> bool:
        """With a result for each row, only faults that lie ahead of the operation can be replayed, and its own."""
        suits = not sample.options.operation.per_row or self.id in AHEAD or self.applies in (per_row, subtracts_total)
        return suits and self.applies(sample)


Table = tuple[Known, ...]

# fmt: off
KNOWN: Table = (
    Known("empty-rows", masking.empty_rows, always,
          "Decide what a row with nothing kept gives, and write that apart: -inf gives NaN, and a fill gives noise."),
    Known("lse-base", totals.lse_base, per_row,
          "Multiply by ln(2) or ln(10): the result is a natural logarithm."),
    Known("shift-not-restored", totals.shift_not_restored, per_row,
          "Add each row's maximum back: max + log(sum(exp(x - max)))."),
    Known("wrong-zero-point", codes.wrong_zero_point, forward,
          "Use the same zero point and sign on both sides: an int8 softmax usually has -128, and a uint8 one 0."),
    Known("wrong-output-scale", codes.wrong_output_scale, forward,
          "Use the same output scale on both sides: usually 1/256 for 8 bits, and 1/32768 for int16."),
    Known("wrong-op", logits.wrong_op, forward,
          "Call the other operation, or check against the one that ran."),
    Known("swapped-arguments", logits.swapped_arguments, forward,
          "Give the logits first, and the result second."),
    Known("grad-passed-through", gradients.passed_through, backward,
          "dx = dy holds only where softmax is fused with cross-entropy; elsewhere apply the Jacobian."),
    Known("grad-diagonal-only", gradients.diagonal_only, backward,
          "Include the row's sum: y (dy - sum(y dy)), or dy - exp(y) sum(dy) for log-softmax."),
    Known("flattened-axes", axes.flattened_axes, always,
          "Export at opset 13 or later, or move the axis to the end before the softmax and back after it."),
    Known("wrong-axis", axes.wrong_axis, always,
          "Pass the axis explicitly, and map it whenever the layout or the rank changes."),
    Known("tail-dropped", sums.tail_dropped, always,
          "Handle the last partial vector in every loop: the maximum, the sum and the store."),
    Known("max-seeded-zero", extremes.max_seeded_zero, on_logits,
          "Start the maximum at -inf or at the row's first entry. FLT_MIN is a tiny positive number."),
    Known("no-max-shift", extremes.no_max_shift, on_logits,
          "Subtract each row's maximum before exp."),
    Known("wrong-maximum", extremes.wrong_maximum, on_logits,
          "Take each row's maximum over all of its kept entries, after the scale and the bias."),
    Known("masked-block", tiling.masked_block, on_logits,
          "While the running maximum is -inf, subtract 0 instead, or skip the block."),
    Known("nan-swallowed", extremes.nan_swallowed, forward,
          "Let NaN through the maximum, the clamp and exp: it is the only sign of an earlier fault."),
    Known("window-size", masking.window_size, always,
          "A window of W keeps W keys, the diagonal included: i - W < j <= i."),
    Known("causal-alignment", masking.causal_alignment, always,
          "Keep j <= i for top-left, and j <= i + K - Q for bottom-right, which decoding with a cache needs."),
    Known("mask-ignored", masking.mask_ignored, always,
          "Pass the mask on to the kernel, and set dropped logits to -inf before the maximum."),
    Known("mask-inverted", masking.mask_inverted, always,
          "Negate the mask: here true keeps, while masked_fill and key_padding_mask drop on true."),
    Known("mask-added", masking.mask_added, on_logits,
          "Turn the 0/1 mask into 0 and -inf before adding it."),
    Known("mask-broadcast", masking.mask_broadcast, always,
          "Give the mask the tensor's rank: a [B,K] padding mask becomes [B,1,1,K]."),
    Known("mask-after-softmax", masking.mask_after_softmax, forward,
          "Drop entries before the maximum and the sum, or divide by the new sum afterwards."),
    Known("weak-fill", masking.weak_fill, forward,
          "Fill with -inf, or leave dropped entries out of the maximum and the sum."),
    Known("grad-includes-dropped", gradients.includes_dropped, backward,
          "Set dy to 0 on dropped entries before the sum."),
    Known("grad-wrong-formula", gradients.wrong_formula, backward,
          "Use y (dy - sum(y dy)) for softmax, and dy - exp(y) sum(dy) for log-softmax."),
    Known("not-applied", logits.not_applied, forward,
          "Check that the softmax is in the graph, and that the tensor saved is its output."),
    Known("applied-twice", logits.applied_twice, forward,
          "Remove one softmax: the model probably ends in one already."),
    Known("padding-in-sum", sums.padding_in_sum, on_logits,
          "Load -inf into the lanes beyond the row's end, or mask them out of the sum."),
    Known("unstated-mask", masking.unstated_mask, forward,
          "Give the check the mask, lengths or causal option that the other side used, or remove it there."),
    Known("wrong-bias", logits.wrong_bias, on_logits,
          "Pass the bias on to the kernel, and add it after the scale and the cap."),
    Known("step-order", order.step_order, forward,
          "Keep the order: scale, cap, bias, temperature, mask, and then the softmax."),
    Known("rounded-normaliser", accumulators.rounded_normaliser, subtracts_total,
          "Subtract the maximum first and the logarithm second: (x - max) - log(sum)."),
    Known("stale-sum", tiling.stale_sum, forward,
          "Multiply the running sum by exp(old maximum - new maximum) before adding a block."),
    Known("epsilon-added", sums.epsilon_added, forward,
          "Remove it: once the maximum is subtracted the sum is at least 1, and log p is x - max - log(sum)."),
    Known("dropout", logits.dropout, forward,
          "Put the model in evaluation mode, or save the probabilities before the dropout."),
    Known("unwritten-rows", storage.unwritten_rows, always,
          "Round the count of tiles up, and use 64-bit offsets."),
    Known("permuted-layout", storage.permuted_layout, always,
          "Convert between the layouts, or honour the strides, on the way in and on the way out."),
    Known("wrong-stride", strides.wrong_stride, always,
          "Pass each tensor's own row stride, or make it contiguous first."),
    Known("split-rows", tiling.split_rows, forward,
          "Merge every block's maximum and sum before any block is divided."),
    Known("log-of-softmax", extremes.log_of_softmax, forward,
          "Compute x - max - log(sum), never the logarithm of a stored probability."),
    Known("clipped-logits", extremes.clipped_logits, forward,
          "Remove the clamp: exp of a very negative number is safely 0."),
    Known("low-precision", precision.low_precision, always,
          "Widen to f32 before scaling and subtracting the maximum, or accept the precision if it is intended."),
    Known("narrow-accumulator", accumulators.narrow_accumulator, forward,
          "Keep the sum in f32 or wider, and add long rows in blocks or pairs."),
    Known("quantised", precision.quantised, forward,
          "Saturate the winner instead of letting it wrap. To be judged in steps, give the codes with their scale."),
    Known("wrong-scale", logits.wrong_scale, always,
          "Multiply by the scale and divide by the temperature once, in both passes. Only exp2 needs log2(e)."),
    Known("softcap", logits.softcap, on_logits,
          "Use the same cap on both sides."),
    Known("inexact-exp", exponentials.inexact_exp, forward,
          "Use the library's exp or a longer polynomial, or allow for the error with rtol if it is intended."),
    Known("partial-sum", sums.partial_sum, always,
          "Start the sum at the first entry, and add up every lane and every block."),
    Known("scaled-result", sums.scaled_result, forward,
          "Divide by the sum once, and by nothing else; check the scale of a quantised output."),
    Known("sink", sums.sink, on_logits,
          "Give both sides the same sinks, or remove the extra term from the denominator."),
)
# fmt: on
FIXES = {known.id: known.fix for known in KNOWN}
IDS = tuple(known.id for known in KNOWN)
