"""ONNX TensorProto files, as in a model zoo's test data. Protocol buffers can only be parsed whole."""

from contextlib import suppress
from pathlib import Path
from typing import IO

from softmaxkit import imports
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Member, file_size, read_bytes
from softmaxkit_cli.formats.workspace import Workspace

LARGEST_MESSAGE = 2 << 30  # the format's own limit
LARGEST_WITHOUT_DATA = 1 << 20


def read(files: Workspace, label: str, file: IO[bytes]) -> Catalogue:
    onnx = imports.load_extra("onnx", "onnx", f"reading {label}")
    if file_size(file) > LARGEST_MESSAGE:
        raise CommandError(f"{label} is larger than the 2 GiB that an ONNX tensor can be")
    try:
        tensor = onnx.load_tensor_from_string(read_bytes(file, 0, LARGEST_MESSAGE))
        array = onnx.numpy_helper.to_array(tensor, str(Path(file.name).parent))
    except Exception as error:  # protobuf and onnx share no error type
        raise CommandError(f"{label} is not an ONNX tensor, or is truncated: {error}") from error
    if array.dtype.hasobject:
        raise CommandError(f"{label} holds strings, not numbers")
    stored = files.store(label, array)
    return Catalogue("ONNX tensor", {tensor.name: Member.opened_by(lambda: stored)})


def external_data_of(path: Path) -> list[Path]:
    """The file that holds a tensor's values, if that is another one."""
    with suppress(Exception):  # reading the tensor will say what is wrong
        if path.stat().st_size <= LARGEST_WITHOUT_DATA and b"location" in (content := path.read_bytes()):
            import onnx

            entries = onnx.load_tensor_from_string(content).external_data
            return [path.parent / entry.value for entry in entries if entry.key == "location"]
    return []
