"""The tensors that a job had to leave out. They don't stop the others, but the job can't pass without them."""

from collections.abc import Iterator
from contextlib import contextmanager

from softmaxkit.errors import SoftmaxkitError
from softmaxkit_cli.errors import CommandError, describe
from softmaxkit_cli.records import Record


class Gaps:
    """Of `count` tensors. When the last one fails too, the first error ends the job."""

    def __init__(self, count: int, *kinds: type[Exception]) -> None:
        self.count, self.kinds = count, kinds or (SoftmaxkitError, OSError)
        self.left_out: list[Record] = []

    @contextmanager
    def sparing(self, name: str | None) -> Iterator[None]:
        try:
            yield
        except self.kinds as error:
            self.left_out.append({"name": name, "error": describe(error)})
            if len(self.left_out) == self.count:
                raise CommandError(self.left_out[0]["error"]) from error

    def noted_in(self, record: Record) -> Record:
        """A mismatch among the others is still a mismatch."""
        record = record | {"left_out": self.left_out}
        if not self.left_out:
            return record
        count = f"{len(self.left_out):,} of {self.count:,} tensors could not be done"
        if "summary" in record:
            record["summary"] = f"{count}. Of the others: {record['summary']}"
        failed = record.get("status") == "fail"
        return record if failed else record | {"status": "error", "error": f"{count}: {self.left_out[0]['error']}"}
