"""`cases --backend`: a kernel on one conformance case, and the verdict on its result."""

from collections.abc import Callable

from softmaxkit import backends
from softmaxkit.backends import own
from softmaxkit.backends.protocol import Backend
from softmaxkit.binding import bind
from softmaxkit.children import ChildDiedError
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError
from softmaxkit.sources import InMemory, everything
from softmaxkit.streaming import Limits, Result
from softmaxkit.verify.check.checking import Check
from softmaxkit.verify.conformance.cases import Case
from softmaxkit.verify.tolerance import Tolerance
from softmaxkit_cli.jobs import verdicts
from softmaxkit_cli.records import Record, new_record

FIXES = {
    "crash": "Check the bounds of every loop and buffer, above all for a row's last partial vector and for long rows.",
    "hang": "Check that every loop ends, also on NaN and -inf; or raise --timeout.",
    "kernel-error": "Write every element of the result, nothing outside it, and nothing into the input.",
}


def loaded(name: str, seconds: float) -> Backend:
    backend = own.Own(name, seconds) if backends.is_own(name) else backends.load(name)
    backend.version()
    return backend


def suits_own_kernel(case: Case, backward: bool) -> bool:
    """Only what reaches the kernel as it is."""
    return not case.template.options and case.makers.keys() == ({"x", "dy"} if backward else {"x"})


def attempt(backend: Backend, case: Case, save: Callable[[Array], object]) -> Record | None:
    """A record like `check`'s; None if the backend doesn't do such work."""
    inputs = {name: InMemory(array) for name, array in case.inputs.items()}
    problem, sources = bind(case.options, inputs)
    try:
        observed = Result(problem, sources, backend, Limits(1 << 30, 1)).read(everything(problem.shape))
    except (ChildDiedError, own.KernelError) as error:
        kind = error.kind if isinstance(error, ChildDiedError) else "kernel-error"
        cause = {"id": kind, "summary": str(error), "fix": FIXES[kind]}
        tensor = {"status": "fail", "observed": case.name}
        return new_record("check", status="fail", summary=str(error), causes=[cause], tensors=[tensor])
    except BackendError:
        return None
    save(observed)
    verdict = Check(case.options, inputs, InMemory(observed), Tolerance()).verdict(Limits())
    tensor = {"observed": case.name} | verdicts.fields_of(verdict)
    return new_record("check", **verdicts.overall([tensor]), tensors=[tensor])
