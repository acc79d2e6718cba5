"""The shift of a row's exponentials, guessed from the rows before it. A near guess changes no bit of the result."""

from softmaxkit.jit.builder import Type, Value, Variable, select
from softmaxkit.jit.elementary import LARGEST_DIRECT_PEAK
from softmaxkit.jit.reductions import Named
from softmaxkit.native import formulas, units
from softmaxkit.native.context import Context, Turn
from softmaxkit.native.patch import Patch

FIRST_GUESS = 8.0  # serves peaks from about -25 to 40
_TRUTH = Type("i1")


class Guess:
    """One thread's. A unit whose guess missed stays where it is, and does its first pass again."""

    def __init__(self, context: Context) -> None:
        self.context, code, self.active = context, context.code, context.variant.guesses
        self.repeating = Variable(code.value(0, _TRUTH))
        first = self._shift(code.value(FIRST_GUESS, Type(context.element, context.lanes))) if self.active else {}
        self.shift = {name: Variable(value) for name, value in first.items()}

    def start(self, turn: Turn) -> None:
        """Before the first pass."""
        if self.active:
            with self.context.code.when(~self.repeating.get()):
                units.for_rows(self.context, turn, lambda at: {name: one.get() for name, one in self.shift.items()})

    def finish(self, turn: Turn) -> None:
        """After the first pass, in place of `units.finish`. Sets `repeating`."""
        if not self.active:
            units.finish(self.context, turn)
            return
        code = self.context.code
        any_missed = Variable(code.value(0, _TRUTH))

        def judged(at: Patch) -> Named:
            values = self.context.passes[0].finish(at)
            any_missed.set(any_missed.get() | (values.pop(formulas.MISSED).differs(0.0) & at.extent.live_lanes()).any())
            return values

        units.for_rows(self.context, turn, judged)
        self.repeating.set(any_missed.get() & ~self.repeating.get())
        with code.when(self.repeating.get()):
            units.for_rows(self.context, turn, formulas.finish_peak)
            peak = self.context.field(turn.unit, "peak", 0).load(Type(self.context.element))
            usable = select(abs(peak) < LARGEST_DIRECT_PEAK, peak, FIRST_GUESS)
            for name, value in self._shift(usable.splat(self.context.lanes)).items():
                self.shift[name].set(value)

    def _shift(self, peak: Value) -> Named:
        return formulas.shift_for(self.context.math, peak)
