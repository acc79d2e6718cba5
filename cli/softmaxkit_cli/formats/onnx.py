"""ONNX TensorProto files, as in a model zoo's test data. Protocol buffers can only be parsed whole."""

import io
from pathlib import Path
from typing import IO, TYPE_CHECKING

from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats.stored import Catalogue, Entry, Stored, file_size

if TYPE_CHECKING:
    from softmaxkit_cli.formats.files import Files

LARGEST_MESSAGE = 2 << 30  # the format's own limit


def read(files: "Files", label: str, file: IO[bytes]) -> Catalogue:
    try:
        import onnx
    except ImportError as error:
        raise CommandError(f"{label}: reading ONNX tensors needs the onnx extra: pip install onnx") from error
    if file_size(file) > LARGEST_MESSAGE:
        raise CommandError(f"{label} is larger than the 2 GiB that an ONNX tensor can be")
    try:
        tensor = onnx.load_tensor(file, format="protobuf")
        array = onnx.numpy_helper.to_array(tensor, str(Path(file.name).parent))
    except Exception as error:  # protobuf and onnx share no error type
        raise CommandError(f"{label} is not an ONNX tensor, or is truncated: {error}") from error
    if array.dtype.hasobject:
        raise CommandError(f"{label} holds strings, not numbers")
    stored = Stored(label, files.spool(label, io.BytesIO(array.tobytes())), 0, array.dtype, array.shape).checked()
    return Catalogue("ONNX tensor", {tensor.name: Entry.opened_by(lambda: stored)})
