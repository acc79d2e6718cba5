"""The flags that `check`, `diff` and `run --check` share."""

import functools
from pathlib import Path
from typing import Annotated

from softmaxkit.verify.tolerance import Compute
from softmaxkit_cli.commands.flags import option
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names

verdict = functools.partial(option, panel="Verdict")

ComputeFlag = Annotated[
    Compute | None, verdict("--compute", "What the other side computes in. Default: f32, or f64 for f64 data.")
]
Rtol = Annotated[float | None, verdict("--rtol", "Replace the part of the bound that grows with the value.", "R")]
Atol = Annotated[float | None, verdict("--atol", "Replace the bound's absolute part.", "A")]
Rows = Annotated[str | None, verdict("--rows", "A mask of the rows to compare.", "TENSOR")]
Verbose = Annotated[bool, option("--verbose -v", "Also print the statistics, and what was compared.")]
SaveRepro = Annotated[
    str | None, option("--save-repro", "On failure, write a few failing rows and their command here.", "DIR")
]
Report = Annotated[
    str | None, option("--report", "Also write a page with heat maps and a plot of the errors.", "FILE.html")
]


def report_path(text: str | None, base: Path) -> Path | None:
    """The extension keeps a slip of the arguments from replacing a tensor file."""
    if text is not None and ("\0" in text or not text.lower().endswith((".html", ".htm"))):
        raise CommandError(f"--report takes a file that ends in .html, not {text!r}")
    return None if text is None else names.resolve(base, text)
