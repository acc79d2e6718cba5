"""The table of the tensors that a problem can have. docs/files.md says how one of lower rank is placed."""

from typing import Literal, NamedTuple


class Operand(NamedTuple):
    name: str
    # "x" and "result": the very shape of x, or of the forward result. "entry" and "row": broadcasts to one for each.
    extent: Literal["x", "result", "entry", "row"]
    holds: Literal["numbers", "mask", "counts"]
    keyword: str  # of `check`, and with dashes its flag
    meaning: str
    group: str = "Problem"  # of flags, in the help
    in_output: bool = False  # a saved output has it in it already, so only logits need it
    per_head: bool = False  # a 1-d one of length H lies on the heads of [B,H,Q,K]

    @property
    def broadcasts(self) -> bool:
        """Such operands are the keywords of the kernel functions."""
        return self.extent in ("entry", "row")


# fmt: off
OPERANDS: dict[str, Operand] = {row.name: row for row in (
    Operand("x", "x", "numbers", "x", "The logits or, in a backward pass, the saved output."),
    Operand("dy", "result", "numbers", "grad", "The gradient at the output. Selects the backward pass.",
            "Backward pass"),
    Operand("add_to", "x", "numbers", "add_to", "Add the result to this gradient, which is only read.",
            "Backward pass"),
    Operand("bias", "entry", "numbers", "bias", "Added after the scale and the cap. It broadcasts.", in_output=True),
    Operand("sinks", "row", "numbers", "sinks", "One extra logit in each row's sum, or each head's.",
            in_output=True, per_head=True),
    Operand("mask", "entry", "mask", "mask", "Bool, 0/1 or additive. True, 1 or an additive 0 keeps.", "Masking"),
    Operand("lengths", "row", "counts", "lengths", "How many entries each row keeps, from its start.", "Masking"),
)}
# fmt: on
BROADCASTING = tuple(name for name, operand in OPERANDS.items() if operand.broadcasts)
DROPPING = tuple(name for name, operand in OPERANDS.items() if operand.holds != "numbers")
