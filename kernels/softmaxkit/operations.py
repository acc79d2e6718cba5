"""The table of operations. Their mathematics is in `reference`, the `formulas`, the peers and the allowance."""

import math
from typing import Literal, NamedTuple

Op = Literal["softmax", "log-softmax", "logsumexp"]


class Operation(NamedTuple):
    name: Op
    meaning: str
    per_row: bool  # the result has one value for each row, not one for each entry; so has its gradient dy
    logarithmic: bool  # the result is on a logarithmic scale, where nothing is -inf
    from_output: bool  # the backward pass can start from the saved result, instead of the logits

    @property
    def function(self) -> str:
        """Its name in Python."""
        return self.name.replace("-", "_")

    @property
    def nothing(self) -> float:
        """The result where nothing is kept."""
        return -math.inf if self.logarithmic else 0.0


OPERATIONS: dict[str, Operation] = {
    row.name: row
    for row in (
        Operation("softmax", "exp(z) over its sum along `axis`", False, False, True),
        Operation("log-softmax", "The logarithm of softmax, never taken of a rounded value", False, True, True),
        Operation("logsumexp", "The logarithm of the sum of exp(z) along `axis`", True, True, False),
    )
}
