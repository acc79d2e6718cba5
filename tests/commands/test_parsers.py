"""Seeded properties of the tensor-name and header parsers."""

import fnmatch
import io
import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save

from softmaxkit import dtypes
from softmaxkit.sources import everything
from softmaxkit_cli.errors import CommandError
from softmaxkit_cli.formats import names
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.names import TensorName
from support.parsing import read_all

WORDS = st.text("ab1 é.[]:#\\-", min_size=1, max_size=8)
ARRAYS = arrays.arrays(st.sampled_from(["<f2", "<f4", "<f8", "<i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0))


def as_npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def as_npz(array):
    np.savez_compressed(stream := io.BytesIO(), x=array)
    return stream.getvalue()


WRITERS = {".npy": as_npy, ".npz": as_npz, ".safetensors": lambda array: save({"x": array})}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@given(WORDS, st.none() | WORDS, st.none() | st.sampled_from(list(dtypes.BY_NAME)), st.lists(st.integers(-1, 99)))
def test_a_name_reads_back_as_it_is_printed(stem, name, dtype, shape):
    tensor = TensorName(Path(f"_{stem}.safetensors"), name, dtype, tuple(shape) if dtype and shape else None)
    assert names.parse(str(tensor)) == tensor


@given(st.text() | st.text("a:@*,-1f32./~"))
def test_any_text_is_a_name_or_gets_a_message(text):
    try:
        assert names.parse(text).path or text.startswith("-")
    except CommandError as error:
        assert str(error)


@settings(max_examples=300)
@given(*[st.text("ab*", min_size=1, max_size=3)] * 2)
def test_patterns_coincide_exactly_when_some_name_fits_both(first, second):
    every = ("".join(letters) for length in range(7) for letters in itertools.product("ab", repeat=length))
    common = any(fnmatch.fnmatchcase(name, first) and fnmatch.fnmatchcase(name, second) for name in every)
    assert names.may_coincide(first, second) == common


@given(st.sampled_from(list(WRITERS)), ARRAYS)
def test_what_the_libraries_write_reads_back(folder, extension, array):
    (path := folder / f"x{extension}").write_bytes(WRITERS[extension](array))
    with Files() as files:
        stored = files.tensor(TensorName(path))
        assert (stored.dtype, stored.shape) == (array.dtype, array.shape)
        assert stored.read(everything(stored.shape)).tobytes() == array.tobytes()


@settings(max_examples=400)
@given(
    st.sampled_from(list(WRITERS)), st.lists(st.tuples(st.integers(0, 220), st.integers(0, 2), st.binary(max_size=3)))
)
def test_a_damaged_header_is_read_or_gets_a_message(folder, extension, edits):
    content = bytearray(WRITERS[extension](np.ones((3, 4), "f4")))
    for start, length, replacement in edits[:3]:
        content[start : start + length] = replacement
    (path := folder / f"x{extension}").write_bytes(content)
    message = read_all(path)
    assert message is None or path.name in message
