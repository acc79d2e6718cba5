"""Tells the files that a command wrote into a folder from the user's own, or edited ones."""

import hashlib
import os
from pathlib import Path

from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import writing


class Ledger:
    """A hidden file in the folder, with a line for every content that `command` has given each name."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self.command, self.path = folder, command, folder / f".softmaxkit-{command}"
        self.title = f"# The SHA-256 of each file that softmaxkit {command} wrote. It replaces no other.\n"
        text = self.path.read_text("utf-8", "replace") if self.path.is_file() else ""
        if os.path.lexists(self.path) and not text.startswith(self.title):
            raise self._in_the_way(self.path)
        self.entries = set(text.splitlines(keepends=True))

    def may_write(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or self._present(name) in self.entries

    def require_own(self, names: list[str]) -> None:
        for path in dict.fromkeys((self.folder / name).parent for name in names):
            if os.path.lexists(path) and not path.is_dir():
                raise CommandError(f"{path} is not a folder; move it, or choose another folder")
        for name in names:
            if not self.may_write(name):
                raise self._in_the_way(self.folder / name)

    def write(self, name: str, content: bytes) -> int:
        """Returns the size. Its entry goes in first, so that an interrupted run can be repeated."""
        path, entry = self.folder / name, _entry(name, hashlib.sha256(content).hexdigest())
        if entry != self._present(name):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._add(entry)
            with writing.replacing(path) as file:
                file.write(content)
        return len(content)

    def adopt(self, name: str) -> None:
        """A file that the command has just written by other means."""
        self._add(self._present(name) or "")

    def _add(self, entry: str) -> None:
        if lines := [line for line in (self.title, entry) if line not in self.entries]:
            writing.unshare(self.path)
            with self.path.open("a", encoding="utf-8") as ledger:
                ledger.writelines(lines)
            self.entries.update(lines)

    def _present(self, name: str) -> str | None:
        if not (self.folder / name).is_file():
            return None
        with (self.folder / name).open("rb") as file:
            return _entry(name, hashlib.file_digest(file, "sha256").hexdigest())

    def _in_the_way(self, path: Path) -> CommandError:
        reason = f"{path} was not written by softmaxkit {self.command}, or was edited"
        return CommandError(f"{reason}; move it, or choose another folder")


def _entry(name: str, digest: str) -> str:
    return f"{digest}  {name}\n"


def numbered(name: str, number: int) -> str:
    """repro.sh, then repro.1.sh, and so on."""
    return name.replace(".", f".{number}.", 1) if number else name
