"""Text, JSON, PyTorch's files, raw dumps and quantised codes."""

import base64
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import softmaxkit as sk

X = np.round(np.random.default_rng(0).normal(0, 2, (3, 14)), 4).astype(np.float32)
X[1, 2] = -np.inf
Y = sk.softmax(X)


def rows(values=X, style="%.4f", between=" ", end="\n"):
    return end.join(between.join(style % value for value in row) for row in values) + end


def read(command, name):
    outcome = command("diff", name, "x.npy", "--rtol", "0", "--atol", "0")
    assert outcome.status == 0, outcome.out + outcome.err


HEADER = ",".join(f"c{column}" for column in range(14))
TEXTS = {
    "spaces": rows(),
    "commas, CRLF and a BOM": "\ufeff" + rows(between=", ", end="\r\n"),
    "tabs and blank lines": rows(between="\t", end="\t\n\n"),
    "a title and a header": f"Logits of layer 3...\n\n{HEADER}\n" + rows(between=","),
    "a spreadsheet's": rows(between=";").replace(".", ",").replace("-inf", "-INF") + ";;;\n",
    "quoted": rows(style='"%.4f"', between=","),
    "pandas": ","
    + ",".join(map(str, range(14)))
    + "\n"
    + "".join(f"{n},{line}\n" for n, line in enumerate(rows(between=",").split())),
    "savetxt": "# x\n" + rows(style="%.18e"),
    "one number on each line": rows(between="\n"),
    "print": str(X),
    "repr": repr(X),
    "a tensor": repr(torch.tensor(X, requires_grad=True)),
    "lists": json.dumps(X.astype(float).round(4).tolist(), indent=1),
    "a list on each line": "".join(f"[{line}]\n" for line in rows(between=",").split()),
    "C": "const float x[3][14] = {\n"
    + "".join(f"  {{{line}}},\n" for line in rows(style="%.4ff", between=",").replace("inff", "INFINITY").split())
    + "};\n",
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_as_people_save_it(command, kind):
    np.save("x.npy", X)
    Path("x.txt").write_text(TEXTS[kind], "utf-8", newline="")
    read(command, "x.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (str(np.zeros((100, 100))), "shortened"),
        ("1 2 3\n4 5\n", "row 2 has 2 numbers"),
        ("1.5 2\n4 five\n", "'five' in row 2"),
        ("1.5,x,2\n1,2,3\n", "no number"),
        ("#DIV/0!,1,2\n1,2,3\n", "no number"),
        ("about 1,2,3\n1,2,3\n", "no number"),
        ("[[null, 1], [2, 3]]", "'null' in row 1"),
        ("NA,NA\n1,2\n", "no number"),
        ("1,,3\n1,,3\n", "empty cell"),
        ("0,1,2\n0.5,1.5,2.5\n", "may be a header"),
        ("0,0125\n0,9875\n", "decimal commas"),
        ("[[1, 2], [3", "not closed"),
        ("[[1, 2], [3]]", "row 2 has 1"),
        ("[[[1], [2]], [[3]]]", "different lengths"),
        ("just words", "no line of numbers"),
        ("1 2".encode("utf-16").decode("latin-1"), "UTF-16"),
    ],
)
def test_text_that_is_ambiguous_or_broken_says_why(command, text, message):
    Path("x.csv").write_text(text, "latin-1")
    status, _, err = command("run", "x.csv")
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("style", "name"), [("%.4f", "4 decimals"), ("%g", "6 significant digits"), ("%.3e", "4 significant")]
)
def test_printed_digits_are_the_precision(command, style, name):
    x = np.random.default_rng(1).normal(0, 4, (2, 3, 14)).astype(np.float32)
    for file, values in (("x.txt", x), ("y.txt", sk.softmax(x)), ("warm.txt", sk.softmax(x, scale=0.95))):
        Path(file).write_text(rows(values.reshape(6, 14), style))
    np.save("x.npy", x)
    assert name in command("check", "x.npy", "y.txt").out
    assert [command(*words).status for words in (("check", "x.txt", "y.txt"), ("diff", "x.npy", "x.txt"))] == [0, 0]
    assert command("check", "x.txt", "warm.txt").status == 1
    assert command("check", "x.npy", "warm.txt", "--json").record["causes"][0]["id"] == "wrong-scale"


@pytest.mark.parametrize("op", ["softmax", "log-softmax"])
@pytest.mark.parametrize("style", ["%.4f", "%.5g"])
def test_a_backward_pass_allows_for_printed_inputs(command, op, style):
    x, dy = np.random.default_rng(3).normal(0, 2, (2, 50, 14)).astype(np.float32)
    y = getattr(sk, op.replace("-", "_"))(x)
    dx = getattr(sk, f"{op.replace('-', '_')}_backward")(y, dy)
    for name, values in {"y": y, "dy": dy, "dx": dx, "wrong": dx * np.float32(1.02)}.items():
        np.save(name, values)
        Path(f"{name}.txt").write_text(rows(values, style))
    dy.tofile("dy.bin")
    for saved, gradient in (("y.txt", "dy.bin@f32"), ("y.npy", "dy.txt")):
        statuses = [
            command("check", saved, name, "--grad", gradient, "--op", op).status for name in ("dx.npy", "wrong.npy")
        ]
        assert statuses == [0, 1]


def test_typed_logits_are_exact(command):
    Path("x.txt").write_text("1.5 2.0 3.0")
    np.save("y.npy", sk.softmax(np.array([1.51, 2, 3], np.float32)))
    assert command("check", "x.txt", "y.npy").status == 1


def test_json_objects_and_polygraphy(command):
    np.save("x.npy", X)
    array = {"array": base64.b64encode(Path("x.npy").read_bytes()).decode(), "polygraphy_class": "ndarray"}
    iteration = {"outputs": {"y": {"values": array, "polygraphy_class": "LazyArray"}}, "runtime": 0.1}
    files = {
        "a.json:run.x": {"run": {"x": X.astype(float).round(4).tolist(), "step": 3}},
        "b.json:y": {"lst": [["runner", [iteration]]], "polygraphy_class": "RunResults"},
        "c.json:second.1.y": {"lst": [["first", [iteration]], ["second", [iteration] * 2]]},
        "d.json:x": [{"x": array}],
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
