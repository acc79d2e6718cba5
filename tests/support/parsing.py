"""Drives the parsers. As a program it fuzzes them: python -m support.parsing CORPUS -max_total_time=60"""

import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["softmaxkit_cli"]) if __name__ == "__main__" else nullcontext():
    from softmaxkit import tiles
    from softmaxkit_cli.errors import CommandError
    from softmaxkit_cli.formats import (
        names,
        npz,  # noqa: F401 (instrumented)
        safetensors,  # noqa: F401 (instrumented)
    )
    from softmaxkit_cli.formats.files import Files


def read_all(path):
    """Reads every tensor in a file. Returns the message if it is refused."""
    try:
        with Files() as files:
            for entry in files.catalogue(path).entries.values():
                stored = entry.open()
                for region in tiles.scan(stored) if all(stored.shape) else ():
                    stored.read(region)
    except CommandError as error:
        return str(error)
    return None


def fuzz(content):
    with suppress(CommandError):
        names.matches(names.parse(content[:200].decode(errors="surrogateescape")).name or "*", ["a.b", "layer10"])
    for extension in (".npy", ".safetensors"):  # a .npz is known by its first bytes
        (path := Path(folder, f"x{extension}")).write_bytes(content)
        read_all(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, fuzz)
        atheris.Fuzz()
