"""`diff` on files, patterns and folders."""

import base64
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

A = np.random.default_rng(0).standard_normal((6, 10), np.float32)


def test_files_are_matched_by_name_in_natural_order(command):
    save_file({"l1": A, "l2": A, "l10": A, "turned": A, "[b]old": A, "none": A[:0]}, "a.safetensors")
    np.savez("b.npz", l1=A, l2=A * 1.01, l10=-A, turned=A.T, new=A, none=A[:0])
    record = command("diff", "a.safetensors", "b.npz", "--json").record
    found = [(tensor["name"], tensor["status"]) for tensor in record["tensors"]]
    assert found == [("l1", "pass"), ("l2", "fail"), ("l10", "fail"), ("turned", "fail")]
    assert (record["first_divergence"], record["only_in_a"], record["only_in_b"]) == ("l2", ["[b]old"], ["new"])
    status, out, _ = command("diff", "a.safetensors", "b.npz", "--report", "r.html")
    assert status == 1 and "first l2" in out and "[b]old" in out and "transposed" in out
    assert Path("r.html").read_text().count("<img") == 6
    assert command("diff", "a.safetensors:l1", "b.npz").status == 0


def test_a_tensor_on_one_side_only_fails(command):
    save_file({"p.1": A, "q.1": A, "p.2": A, "q.2": A, "q.3": A}, "d.safetensors")
    outcome = command("diff", "d.safetensors:p.*", "d.safetensors:q.*", "--json")
    assert outcome.status == 1 and outcome.record["only_in_b"] == ["q.3"]
    assert [tensor["status"] for tensor in outcome.record["tensors"]] == ["pass", "pass"]


def test_folders_match_across_formats(command):
    for folder in ("a/deep", "b/deep", "raw/deep"):
        Path(folder).mkdir(parents=True)
    np.save("a/deep/x.npy", A.ravel())
    save_file({"any": A.ravel()}, "b/deep/x.safetensors")
    A.tofile("raw/deep/x.bin")
    assert command("diff", "a", "raw@f32").status == 0
    np.savez("a/many.npz", u=A, v=A)
    save_file({"u": A, "v": A + 1}, "b/many.safetensors")
    Path("a/notes.txt").write_text("not a tensor")
    record = command("diff", "a", "b", "--json").record
    assert [tensor["name"] for tensor in record["tensors"]] == ["deep/x", "many:u", "many:v"]
    assert record["first_divergence"] == "many:v" and "notes.txt" in record["notes"][0]


def test_distributions(command):
    np.save("a.npy", A)
    np.save("b.npy", A * 1.01 + 7)
    assert command("diff", "a.npy", "b.npy", "--as", "logits").status == 1
    status, out, _ = command("diff", "a.npy", "b.npy", "--as", "logits", "--max-kl", "0.001", "--top-k", "3", "-v")
    assert status == 0 and "KL <= 0.001" in out and "top-3 100.00%" in out


def test_a_lone_error_shows_in_its_place_on_the_heat_map(command):
    a = np.ones((384, 960), np.float32)
    np.save("a.npy", a)
    a[101, 702] = 2
    np.save("b.npy", np.asfortranarray(a))
    assert command("diff", "a.npy", "b.npy", "--report", "r.html", "--max-memory", "1M").status == 1
    image = base64.b64decode(re.findall(r'base64,([^"]+)', Path("r.html").read_text())[2])
    lines = np.frombuffer(zlib.decompressobj().decompress(image[image.index(b"IDAT") + 4 :]), np.uint8)
    red, _, blue = np.moveaxis(lines.reshape(192, -1)[:, 1:].reshape(192, 192, 3), -1, 0)
    assert np.argwhere(red > blue).tolist() == [[101 // 2, 702 // 5]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("empty empty", "holds no tensors"),
        ("none.npy none.npy", "nothing to compare"),
        ("a.npy two.npz", "no named tensors"),
        ("a.npy a.npy --max-kl 1", "--as logits"),
        ("a.npy a.npy --as probabilities", "compare them as logits"),
        ("a.npy a.npy --axis 2", "a.npy: axis 2"),
        ("a.npy bits.npy", "bits.npy@bf16"),
    ],
)
def test_bad_input(command, words, message):
    Path("empty").mkdir()
    for name, array in {"a": A, "none": A[:0], "bits": A.astype(np.uint16)}.items():
        np.save(name, array)
    np.savez("two.npz", u=A, v=A)
    status, _, err = command("diff", *words.split())
    assert status == 2 and message in err and err.count("\n") == 1
