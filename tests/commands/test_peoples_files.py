"""JSON, PyTorch's files, raw dumps and quantised codes."""

import base64
import io
import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import softmaxkit as sk

X = np.round(np.random.default_rng(0).normal(0, 2, (3, 14)), 4).astype(np.float32)
X[1, 2] = -np.inf
Y = sk.softmax(X)


def read(command, name):
    outcome = command("diff", name, "x.npy", "--rtol", "0", "--atol", "0")
    assert outcome.status == 0, outcome.out + outcome.err


def test_json_objects_and_polygraphy(command):
    np.save("x.npy", X)
    array = {"array": base64.b64encode(Path("x.npy").read_bytes()).decode(), "polygraphy_class": "ndarray"}
    torch.save(torch.tensor(X), saved := io.BytesIO())
    iteration = {"outputs": {"y": {"values": array, "polygraphy_class": "LazyArray"}}, "runtime": 0.1}
    files = {
        "a.json:run.x": {"run": {"x": X.tolist(), "step": 3}},
        "b.json:y": {"lst": [["runner", [iteration]]], "polygraphy_class": "RunResults"},
        "c.json:second.1.y": {"lst": [["first", [iteration]], ["second", [iteration] * 2]]},
        "d.json:x": [{"x": array, "weight_map": array}],
        "e.json:x": [{"x": {"tensor": base64.b64encode(saved.getvalue()).decode(), "polygraphy_class": "Tensor"}}],
    }
    for name, content in files.items():
        Path(name.partition(":")[0]).write_text(json.dumps(content))
        read(command, name)


def test_pytorchs_files_with_views_and_nested_names(command):
    np.save("x.npy", X)
    x, wide = torch.tensor(X), torch.tensor(np.tile(X, (2, 2)))
    views = [wide[3:, :14], x.T.contiguous().T, torch.cat([x * 0, x])[3:], torch.nn.Parameter(x)]
    torch.save({"step": 3, "empty": torch.zeros(0), "model": {"x": x, "half": x.bfloat16(), "views": views}}, "d.pt")
    torch.save(x, "one.pth")
    for name in ("one.pth", "d.pt:model.x", *(f"d.pt:model.views.{number}" for number in range(4))):
        read(command, name)
    assert command("diff", "x.npy", "d.pt:model.half").status == 0


def test_a_pt_file_that_an_archiver_has_compressed(command):
    np.save("x.npy", X)
    torch.save(torch.tensor(X), "plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile("small.pt", "w", zipfile.ZIP_DEFLATED) as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
    read(command, "small.pt")
    Path("cut.pt").write_bytes(Path("plain.pt").read_bytes()[:200])
    assert "cut.pt is truncated" in command("info", "cut.pt").err


@pytest.mark.parametrize("tensors", [1, 2])
@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_diff_compares_plain_numbers(command, suffix, tensors):
    loss = np.float32(np.log(2))
    for name, value in {"a": loss, "near": np.nextafter(loss, 1), "far": loss * 1.01}.items():
        content = {"loss": float(value), "step": 3} | {f"y{n}": torch.ones(3) for n in range(tensors)}
        torch.save(content, f"{name}.pt")
        Path(f"{name}.json").write_text(json.dumps(content, default=torch.Tensor.tolist))
    assert command("diff", f"a.{suffix}", f"near.{suffix}").status == 0
    assert command("diff", f"a.{suffix}", f"far.{suffix}", "--json").record["first_divergence"] == "loss"
    assert command("run", f"a.{suffix}").status == (0 if tensors == 1 else 2)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_is_run(command):
    torch.save({"x": torch.tensor(X), "trap": Trap()}, "trap.pt")
    assert "never loaded" in command("run", "trap.pt").err and not Path("ran").exists()


@pytest.mark.parametrize(
    ("saving", "reason"),
    [({"_use_new_zipfile_serialization": False}, "before 1.6"), ({"pickle_protocol": 4}, "pickle_protocol=4")],
)
def test_the_advice_works_for_files_that_the_safe_loader_refuses(command, saving, reason):
    np.save("x.npy", X)
    torch.save(torch.tensor(X), "old.pt", **saving)
    message = command("run", "old.pt").err
    assert reason in message and "only if you trust it" in message
    exec(re.search(r"torch.save.*", message)[0], {"torch": torch})
    read(command, "new.pt")


def test_a_raw_dump_takes_its_partners_shape(command):
    np.save("x.npy", X)
    X.tofile("x.bin")
    Y.tofile("y.bin")
    np.save("y.npy", Y)
    assert [command("check", *names).status for names in (("x.npy", "y.bin@f32"), ("x.bin@f32", "y.npy"))] == [0, 0]
    read(command, "x.bin@f32")
    assert command("check", "x.npy", "y.bin@f16").status == 2


def test_codes_and_the_advice_for_narrow_integers(command):
    np.save("x.npy", X)
    codes = np.clip(np.rint(Y * 256) - 128, -128, 127).astype(np.int8)
    np.save("q.npy", codes)
    np.save("wide.npy", codes.astype(np.int64))
    codes.tofile("q.bin")
    np.savetxt("q.txt", codes, "%d")
    for name in ("q.npy", "q.npy@i8", "q.bin@i8", "q.txt@i8", "wide.npy@i8,scale=1/256,zero=-128"):
        advice = command("check", "x.npy", name).err.split()[-1].replace("=S", "=1/256").replace("=Z", "=-128")
        assert (
            "f8" not in advice
            and "steps off" in (outcome := command("check", "x.npy", advice)).out
            and not outcome.status
        )
    np.save("bits.npy", torch.tensor(Y).bfloat16().view(torch.int16).numpy())
    advice = re.search(r"use (\S+) or", command("check", "x.npy", "bits.npy").err)[1]
    assert command("check", "x.npy", advice).status == 0
    assert "scale above 0" in command("run", "q.npy@i8,scale=0").err


def test_logits_report_their_mean_kl_and_plot_it(command):
    a = np.random.default_rng(2).normal(0, 3, (30, 200)).astype(np.float32)
    np.save("a.npy", a)
    np.save("b.npy", a + np.sin(a * 99) / 10)
    Path("next.txt").write_text("7 " * 30)
    words = ("diff", "a.npy", "b.npy", "--as", "logits", "--targets", "next.txt")
    out = command(*words, "--report", "r.html").out
    assert "perplexity" in out and "KL by position" in Path("r.html").read_text()
    assert command(*words, *re.search(r"--max-mean-kl \S+", out)[0].split()).status == 0
