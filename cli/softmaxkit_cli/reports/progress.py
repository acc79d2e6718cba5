"""A progress bar on stderr, for jobs that last long enough to need one."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from softmaxkit.streaming import Progress

PATIENCE_SECONDS = 0.25


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return
    shows_from = time.monotonic() + PATIENCE_SECONDS
    with ExitStack() as stack:

        @cache
        def bar() -> Progress:
            import rich.progress

            from softmaxkit_cli.reports.terminal import console_for

            live = rich.progress.Progress(console=console_for(sys.stderr), transient=True, redirect_stdout=False)
            task = stack.enter_context(live).add_task(title, total=1.0)
            return lambda fraction: live.update(task, completed=fraction)

        yield lambda fraction: bar()(fraction) if time.monotonic() > shows_from else None
