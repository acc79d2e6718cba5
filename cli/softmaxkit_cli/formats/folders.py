"""The files in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path


def files_under(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """All that is no folder, in order, without hidden names. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    for path in sorted(folder.iterdir()) if real not in above else ():
        if not path.name.startswith("."):
            yield from files_under(path, (*above, real)) if os.path.isdir(path) else [path]  # noqa: PTH112 (never raises)
