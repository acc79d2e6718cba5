"""What a format's reader may use of its job: notes to the user, temporary files, and the other files' catalogues."""

import io
import os
import shutil
import tempfile
from abc import abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from softmaxkit import system
from softmaxkit.dtypes import Array
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Stored


class Workspace(ExitStack):
    """`reads_text_exactly` is for verdicts: a number that may have been typed stays f64, and isn't taken for f32."""

    def __init__(self, reads_text_exactly: bool = False) -> None:
        super().__init__()
        self.reads_text_exactly = reads_text_exactly
        self.notes: list[str] = []
        self._unpacked: IO[bytes] | None = None

    @abstractmethod
    def catalogue(self, path: Path | None, raw: bool = False) -> Catalogue: ...

    def note(self, text: str) -> None:
        """Tell the user, once, how something was read."""
        if text not in self.notes:
            self.notes.append(text)

    def temporary(self, label: str, size: int = 0) -> IO[bytes]:
        """A file that no one else sees, and that even a kill leaves nothing of."""
        try:
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            if size > shutil.disk_usage(tempfile.gettempdir()).free:
                raise OSError(0, f"{size:,} bytes don't fit")
            system.reserve(file.fileno(), size)
        except OSError as error:
            raise _no_room(label, error) from error
        return file

    def spool(self, label: str, stream: IO[bytes]) -> IO[bytes]:
        """A stream as a file, since tiles are read in any order and more than once."""
        file = self.temporary(label)
        _append(label, stream, file)
        return file

    def unpack(self, label: str, stream: IO[bytes], size: int) -> tuple[IO[bytes], int]:
        """A file that holds the stream's `size` bytes, and where. It is shared: an archive may hold thousands."""
        if size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise _no_room(label, OSError(0, f"{size:,} bytes don't fit"))
        self._unpacked = file = self._unpacked or self.temporary(label)
        offset = file.seek(0, os.SEEK_END)
        _append(label, stream, file)
        return file, offset

    def store(self, label: str, array: Array) -> Stored:
        """An array that a reader had to parse whole."""
        file, offset = self.unpack(label, io.BytesIO(array.tobytes()), array.nbytes)
        return Stored(label, file, offset, array.dtype, array.shape).checked()


def _append(label: str, stream: IO[bytes], file: IO[bytes]) -> None:
    while chunk := stream.read(1 << 20):
        try:
            file.write(chunk)
            file.flush()
        except OSError as error:
            raise _no_room(label, error) from error


def _no_room(label: str, error: OSError) -> CommandError:
    return CommandError(f"{label} needs a temporary file ({error.strerror}); set TMPDIR to a folder with room")
