"""Every form that a tensor file can take, and what is said of one that can't be read."""

import io
import json
import subprocess
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from numpy.lib import format as numpy_format
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file as save_torch

from support.tensors import assert_is_softmax, assert_refused, listing, logits, softmax, write_safetensors

X = logits(3, 5, 7)


def npy_version(version):
    def save(path):
        with Path(path).open("wb") as file:
            numpy_format.write_array(file, X, version)

    return save


def sharded(path):
    save_file({"x": X}, "shard-2.safetensors")
    Path(path).write_text(json.dumps({"weight_map": {"x": "shard-2.safetensors", "y": "missing.safetensors"}}))


FORMS = {
    "v2.npy": npy_version((2, 0)),
    "v3.npy": npy_version((3, 0)),
    "UPPER.NPY": npy_version((1, 0)),
    "no extension": npy_version((1, 0)),
    "é [1]:a@f16.npy": npy_version((1, 0)),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big.npy": lambda path: np.save(path, X.astype(">f4")),
    "bits.npy@f32": lambda path: np.save(path, X.view("u4")),
    "stored.npz:b": lambda path: np.savez(path, a=X[0], b=X),
    "one.npz": lambda path: np.savez_compressed(path, np.asfortranarray(X)),
    "raw.bin@f32,-1,5,7": X.tofile,
    "raw@float32,3,5,7": X.tofile,
    "input_0.pb": lambda path: onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), path),
    "d.SafeTensors:a b:[0].é": lambda path: save_file({"a b:[0].é": X, "other": X[0]}, path),
    "unaligned.safetensors": lambda path: write_safetensors(path, "F32", X, padding=1),
    "model.safetensors.index.json:x": sharded,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_result(command, name):
    FORMS[name](name if name.startswith("é") else name.replace("@", ":").partition(":")[0])
    assert command("run", name, "-o", "y.npy").status == 0
    assert_is_softmax("y.npy", X)
    assert np.load("y.npy").flags.c_contiguous and np.load("y.npy").dtype == "<f4"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2"])
def test_safetensors_types_as_pytorch_writes_and_reads_them(command, dtype):
    x = torch.tensor(X).to(getattr(torch, dtype))
    save_torch({"x": x}, "x.safetensors")
    assert command("run", "x.safetensors", "-o", "y.safetensors").status == 0
    y = load_torch("y.safetensors")["x"]
    assert y.dtype == (torch.float32 if "8_" in dtype else x.dtype)
    np.testing.assert_allclose(y.double(), x.double().softmax(-1), max(torch.finfo(y.dtype).eps, 1e-6), 6e-8)


def test_bf16_in_npy_and_integers(command):
    x = X.astype(ml_dtypes.bfloat16)
    np.save("x.npy", x)
    assert "read as bf16" in command("run", "x.npy", "--out-dtype", "f32", "-o", "y.npy").out
    assert_is_softmax("y.npy", x)
    np.save("i.npy", X.astype("i4"))
    assert "taken as f64" in command("run", "i.npy", "-o", "y.npy").out
    assert_is_softmax("y.npy", X.astype("i4"))


def test_stdin_to_stdout(spawn):
    np.save(stream := io.BytesIO(), X)
    out, err = spawn("run", "-", "-o", "-", "--json", stdin=subprocess.PIPE).communicate(stream.getvalue())
    assert_is_softmax(np.load(io.BytesIO(out)), X)
    assert json.loads(err)["status"] == "ok"


def cut(save, count):
    def write(path):
        save(path)
        Path(path).write_bytes(Path(path).read_bytes()[:-count])

    return write


def claiming(shape):
    def write(path):
        with Path(path).open("wb") as file:
            numpy_format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})

    return write


def inflating(declares_all):
    def write(path):
        np.save(member := io.BytesIO(), X)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", member.getvalue() + bytes(20 << 20))
            if not declares_all:
                archive.filelist[0].file_size = len(member.getvalue())

    return write


def text(content):
    return lambda path: Path(path).write_bytes(content)


BAD = {
    "missing.npy": (lambda path: None, "No such file"),
    "folder.npy": (lambda path: Path(path).mkdir(), "Is a directory"),
    "empty.npy": (text(b""), "is empty"),
    "pointer.safetensors": (text(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    "cut.npy": (cut(lambda path: np.save(path, X), 100), "truncated: 100 bytes"),
    "cut.safetensors": (cut(lambda path: save_file({"x": X}, path), 9), "truncated: 9 bytes"),
    "cut.npz": (cut(lambda path: np.savez(path, X), 30), "truncated .npz"),
    "objects.npy": (lambda path: np.save(path, np.array([{}]), allow_pickle=True), "pickled Python objects"),
    "complex.npy": (lambda path: np.save(path, X.astype("c8")), "complex64"),
    "halves.npy": (lambda path: np.save(path, X.astype("i2")), "halves.npy@bf16"),
    "bytes.npy": (lambda path: np.save(path, X.astype("i1")), "quantised"),
    "model.pt": (lambda path: torch.save(torch.nn.Softmax(0), path), "state_dict"),
    "raw.bin": (X.tofile, "raw.bin@f32"),
    "raw.bin@f32,-1,8": (X.tofile, "420 bytes don't fit"),
    "raw.bin@f33": (X.tofile, "not a dtype"),
    "two.safetensors": (lambda path: save_file({"a": X, "b": X}, path), "2 tensors: a, b"),
    "two.safetensors:c": (lambda path: save_file({"a": X, "b": X}, path), "no tensor c; it holds a, b"),
    "terabytes.npy": (claiming((10**6, 10**6)), "4,000,000,000,000 bytes"),
    "absurd.npy": (claiming((2**62, 2**62)), "impossible shape"),
    "deep.npy": (claiming((1,) * 33), "limit of 32"),
    "terabytes.safetensors": (text((1 << 42).to_bytes(8, "little") + b"{}"), "not valid safetensors"),
    "bomb.npz": (inflating(True), "inflates to"),
    "hidden-bomb.npz": (inflating(False), "damaged"),
    "model.pb": (text(b"\xff\xff\xff"), "not an ONNX tensor"),
    "config.json": (text(b"{}"), "holds no tensors"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_for_what_it_is(command, name):
    make, message = BAD[name]
    make(path := name.replace("@", ":").partition(":")[0])
    Path("y.npy").write_text("old")
    before = listing()
    assert_refused(command("run", name, "-o", "y.npy"), path, message)
    assert Path("y.npy").read_text() == "old" and listing() == before


def test_several_tensors_paired_by_their_stars(command):
    masks = {f"l{layer}.mask": np.arange(7) < layer for layer in (2, 10)}
    save_file({"l2.scores": X, "l10.scores": X * 2, **masks}, "d.safetensors", {"note": "kept"})
    assert command("run", "d.safetensors:*.scores", "-o", "p.safetensors").status == 0
    assert load_file("p.safetensors").keys() == {"l2.scores", "l10.scores"}
    assert (
        command("run", "d.safetensors:*.scores", "--mask", "d.safetensors:*.mask", "-o", "d.safetensors:*.p").status
        == 0
    )
    with safe_open("d.safetensors", "numpy") as file:
        assert file.metadata() == {"note": "kept"} and len(file.keys()) == 6
        np.testing.assert_array_equal(file.get_tensor("l2.scores"), X)
        assert_is_softmax(file.get_tensor("l2.p")[..., :2], X[..., :2])
        assert_is_softmax(file.get_tensor("l10.p"), X * 2)
    assert_refused(command("run", "d.safetensors:*.scores", "-o", "p.npy"), "holds one tensor")
    assert_refused(command("run", "d.safetensors:l2.p", "-o", "d.safetensors"), "5 other tensors", "d.safetensors:NAME")


def test_info_reads_the_header_and_stats_says_what_each_looks_like(command):
    tensors = {
        "l10.logits": np.where(X > 7, np.float32("nan"), X),
        "l2.probs": softmax(X, 1).astype("f2"),
        "log": np.log(softmax(X)).astype("f4"),
        "mask": (X > 0).astype("i8"),
        "additive": np.where(X > 0, 0, -np.inf).astype("f4"),
    }
    save_file(tensors, "d.safetensors", {"[bold]key": "value"})
    assert "[bold]key: value" in command("info", "d.safetensors").out
    found = {
        one["name"]: one["stats"] for one in command("info", "d.safetensors", "--stats", "--json").record["tensors"]
    }
    assert [(name, stats["looks_like"], stats["axes"]) for name, stats in found.items()] == [
        ("additive", "additive mask", []),
        ("l2.probs", "probabilities", [1]),
        ("l10.logits", "logits", []),
        ("log", "log-probabilities", [2]),
        ("mask", "mask", []),
    ]
    assert found["additive"]["negative_inf"] == (X <= 0).sum() and found["l10.logits"]["nan"] == (X > 7).sum()
    assert found["l10.logits"]["min"] == X.min() and found["l10.logits"]["mean"] == pytest.approx(
        X[X <= 7].mean(), 1e-5
    )
