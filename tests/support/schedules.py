"""Shapes that reach each memory pattern, and a way to give small ones the schedules of large ones."""

from contextlib import contextmanager
from unittest import mock

from softmaxkit import calls
from softmaxkit.native import kernels, plan

SHAPES = {
    "rows": ((3, 40, 333), (2,)),
    "square rows": ((2, 160, 160), (2,)),
    "long rows": ((2, 70_001), (1,)),
    "one row": ((1, 131_075), (1,)),
    "short rows": ((37, 150, 10), (2,)),
    "columns": ((2, 21, 16, 160), (1,)),
    "odd columns": ((3, 6, 2501), (1,)),
    "long columns": ((2503, 24), (0,)),
    "thin": ((40, 300, 3), (1,)),
    "thin and long": ((1, 40_003, 2), (1,)),
    "thin and short": ((3000, 5, 2), (1,)),
    "less thin": ((9, 603, 10), (1,)),
    "axes apart": ((30, 7, 300), (0, 2)),
    "short axes apart": ((12, 500, 8), (0, 2)),
    "flattened": ((2, 230, 190), (1, 2)),
}


@contextmanager
def tiny_thresholds():
    """Pipelines, prefetches, streams, splits and interrupts every call."""
    eager = {"prefetch_from": 0, "pipeline_from": 0, "stream_from": 0, "least_streamed": 0}
    table = {pattern: row._replace(unit_bytes=row.unit_bytes // 8, **eager) for pattern, row in plan.THRESHOLDS.items()}
    with (
        mock.patch.dict(plan.THRESHOLDS, table),
        mock.patch.object(plan, "ENTRIES_PER_THREAD", 100),
        mock.patch.object(kernels, "ENTRIES_PER_CALL", 20_000),
        mock.patch.multiple(calls, _prepared={}, _shortcuts={}),
    ):
        yield
