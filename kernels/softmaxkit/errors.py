"""Errors whose message is meant for the user."""

from collections.abc import Mapping


class SoftmaxkitError(Exception):
    """The work could not be done, for a reason that the user can act on."""


class InputError(SoftmaxkitError, ValueError):
    """Tensors or options that don't describe a computation.

    `operand` names the tensor at fault and `fixes` holds alternative keyword arguments to try, so that
    the command line can name a file and spell flags where Python names an argument.
    """

    def __init__(self, reason: str, *fixes: Mapping[str, object], operand: str | None = None) -> None:
        spelt = [
            ", ".join(f"{name}={'...' if value is ... or value == 'N' else repr(value)}" for name, value in fix.items())
            for fix in fixes
        ]
        super().__init__(f"{reason}; pass {' or '.join(spelt)}" if fixes else reason)
        self.reason = reason
        self.fixes = fixes
        self.operand = operand


class EmptyError(InputError):
    """There are no entries to compare."""


class BackendError(SoftmaxkitError):
    """The chosen backend is missing, or can't do this work."""
