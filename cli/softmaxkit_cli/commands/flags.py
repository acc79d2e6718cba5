"""The flags that several commands share, each declared once."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from softmaxkit import backends
from softmaxkit.streaming import DEFAULT_BUDGET, Limits
from softmaxkit_cli.errors import CommandError

FloatName = Literal["f16", "bf16", "f32", "f64"]
LEAST_BUDGET = 1 << 20
MOST_THREADS = 256


def option(flag: str, help: str, metavar: str | None = None, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*flag.split(), help=help, metavar=metavar, rich_help_panel=panel, **more)


AsJson = Annotated[bool, option("--json", "Print one JSON object instead of a report.")]
Threads = Annotated[
    int | None,
    option("--threads", "Threads to use. Default: one per core, up to OMP_NUM_THREADS.", "N", min=1, max=MOST_THREADS),
]
MaxMemory = Annotated[str, option("--max-memory", "Most tensor data to hold at once, such as 64M or 2G.", "SIZE")]
DEFAULT_MEMORY = f"{DEFAULT_BUDGET >> 20}M"


def integers(flag: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.strip("[]() ").removesuffix(",").split(","))
    except ValueError:
        raise CommandError(f"{flag} takes whole numbers with commas between them, not {text!r}") from None


def backend(name: str, base: Path) -> str:
    """The file of the user's own kernel is found from `base`."""
    backends.require_known(name)
    return str(base / name) if backends.is_own(name) and base != Path() else name


def limits(max_memory: str, threads: int | None) -> Limits:
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", max_memory.strip(), re.IGNORECASE | re.ASCII)
    budget = int(float(size[1]) * 1024 ** " KMGT".index((size[2] or " ").upper())) if size else 0
    if budget < LEAST_BUDGET:
        raise CommandError(f"--max-memory takes a size of at least 1M, such as 64M or 2G, not {max_memory!r}")
    return Limits(budget, threads)
