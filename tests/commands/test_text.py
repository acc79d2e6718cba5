"""Tensors as text: each form is read rightly, or refused with its line and cause."""

import json
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import softmaxkit as sk
from softmaxkit.sources import everything
from softmaxkit_cli.formats import names
from softmaxkit_cli.formats.files import Files
from support.sampling import mostly_long, seeds

X = np.round(np.random.default_rng(0).normal(0, 2, (3, 14)), 4).astype(np.float32)
X[1, 2] = -np.inf
Y = sk.softmax(X)


def rows(values=X, style="%.4f", between=" ", end="\n"):
    return end.join(between.join(style % value for value in row) for row in values) + end


def read(command, name):
    outcome = command("diff", f"{name}@f32", "x.npy", "--rtol", "0", "--atol", "0")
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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "cp1252"])
def test_encodings(command, encoding):
    np.save("x.npy", X)
    Path("x.txt").write_text("Größe\r\n" + rows(end="\r\n"), encoding, newline="")
    read(command, "x.txt")


TABLE = [[0.25, 1.5], [2.5, -3.75]]


def values_of(name):
    with Files(reads_text_exactly=True) as files:
        stored = files.tensor(names.parse(name))
        return stored.read(everything(stored.shape))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('"0,25","1,5"\n"2,5","-3,75"\n', TABLE),
        ("0,25 1,5\n2,5 -3,75\n", TABLE),
        ("a\tb\n0,25\t1,5\n2,5\t-3,75\n", TABLE),
        ('"1,234.50",1.5\n"3,456.50",2\n', [[1234.5, 1.5], [3456.5, 2]]),
        ("0,0625\n0,9375\n", [0.0625, 0.9375]),
        ("      a     b\n0  0.25  1.50\n1  2.50 -3.75\n", TABLE),
        (",a,b\n0,0.25,1.5\n", TABLE[0]),
        ("My logits,\n,\na,b\n0.25,1.5\n2.5,-3.75\n", TABLE),
        (',a,b\nfirst,0.25,1.5\n"the, second",2.5,-3.75\n', TABLE),
        ("\t0\t1\n0\t0.25\t1.5\n1\t2.5\t-3.75\n", TABLE),
        (",a\n0,0.25\n1,1.5\n", TABLE[0]),
        ("0.25, 1.5, \n2.5, -3.75, \n", TABLE),
        ("[np.float32(0.25), np.float32(1.5)]", TABLE[0]),
        ("[tensor([0.25, 1.5]), tensor([2.5, -3.75])]", TABLE),
        ("array([0.1, 1.5], dtype=float16)", [np.float16(0.1), 1.5]),
        ("[ True False]", [1, 0]),
        ("9007199254740993 1", [9007199254740993, 1]),
        ("[[[1, 2]], [[3, 4]]]", [[[1, 2]], [[3, 4]]]),
    ],
)
def test_forms_with_one_meaning(command, text, values):
    Path("x.csv").write_text(text)
    assert values_of("x.csv").tolist() == values


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("0\n0.25\n1.5\n", [[0, 0.25, 1.5], [0.25, 1.5]]),
        ("0\t1\n0.25\t1.5\n2.5\t-3.75\n", [[[0, 1], *TABLE], TABLE]),
        ("0,25\n1,5\n-2,75\n", [[[0, 25], [1, 5], [-2, 75]], [0.25, 1.5, -2.75]]),
        ("0,0.25,1.5\n1,2.5,-3.75\n", [[[0, *TABLE[0]], [1, *TABLE[1]]], TABLE]),
        ("0.25,1.5\n,\n2.5,-3.75\n", [TABLE]),
        ("0.25\n\n1.5\n", [TABLE[0]]),
    ],
)
def test_a_shape_decides_between_two_readings(command, text, readings):
    Path("x.csv").write_text(text)
    status, _, message = command("run", "x.csv")
    assert status == 2 and [values_of(name).tolist() for name in re.findall(r"x.csv@\S+", message)] == readings
    for values in readings:
        np.save("other.npy", values)
        assert command("diff", "other.npy", "x.csv").status == command("diff", "x.csv", "other.npy").status == 0
    np.save("other.npy", np.zeros(17))
    assert command("diff", "other.npy", "x.csv").status == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (str(np.zeros((100, 100))), "shortened"),
        ("1 2 3\n4 5\n", "line 2 has 2 numbers"),
        ("# title\n\n1.5 2\n4 five\n", "'five' in line 4"),
        ("1.5,x,2\n1,2,3\n", "'x' in line 1"),
        ("#DIV/0!,1,2\n1,2,3\n", "no number"),
        ("about 1,2,3\n1,2,3\n", "may be a row"),
        ("logits: 1.5 2.5\n1 2 3 4 5 6\n", "may be a row"),
        ("O.25\n1.5\n", "'o.25' in line 1"),
        ("[[null, 1], [2, 3]]", "'null' in line 1"),
        ("NA,NA\n1,2\n", "write nan"),
        ("logit\nn/a\n1.5\n", "'n/a' in line 2"),
        ("1,,3\n1,,3\n", "line 1 has an empty cell"),
        (",1.5,3\n1,2,3\n", "line 1 has an empty cell"),
        (",a,b\n0,0.25,1.5\n1,,\n", "line 3 has an empty cell"),
        ("a,b,c\n0.25,1.5,\n2.5,-3.75,\n", "line 2 has an empty cell"),
        (",a\n0,0.25\n1,\n2,1.5\n", "line 3 has an empty cell"),
        ('a\n0.25\n""\n1.5\n', "line 3 has an empty cell"),
        ('"1,234","2,345"\n', "between thousands"),
        ("[0,25; 1,5]", "semicolons"),
        ("[0,25, 1,5]", "decimal commas"),
        ("[0,25 1,5]", "decimal commas"),
        ("x =\n\n   1.0e+02 *\n\n    0.0025    0.0150\n", "line 3 is MATLAB's common factor"),
        ("[[1, 2], [3", "cut off"),
        ("[[1, 2],\n [3]]", "line 2 has 1 number"),
        ("[[1, 2], 3, [4, 5]]", "outside"),
        ("[1, 2]\n3, 4", "outside"),
        ("[[[1], [2]], [[3]]]", "different lengths"),
        ("[1,,2]", "empty cell"),
        ("1-2 3", "'1-2' in line 1"),
        ("1e999 2", "too large"),
        ("just words", "no line that starts with a number"),
        ("1 2\0\0\1", "binary"),
        # What a data frame adds or drops is never taken silently.
        ('""\n0.5\n0.25\n', "line 1 has an empty cell"),
        ("a,b\n2,0.5,1.5\n5,1.25,0.75\n", "may be an index"),
        ("step,a,b\n0,0.5,1.5\n", "may be an index"),
        (",index,a,b\n0,7,0.5,1.5\n1,3,1.25,0.75\n", "may be an index"),
        ("1,2,3\n0.5,1.5,2.5\n", "may be a header"),
    ],
)
def test_text_that_is_broken_says_why(command, text, message):
    Path("x.csv").write_text(text)
    status, _, err = command("run", "x.csv")
    assert status == 2 and message in err, err


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB there")
@pytest.mark.parametrize(
    ("name", "before", "each", "after"),
    [
        ("x.txt", "", "1.5\n", ""),
        pytest.param("x.csv", "", "1.5,", "", marks=pytest.mark.long),
        pytest.param("x.json", '{"x": [', "1.5,", "1]}", marks=pytest.mark.long),
    ],
)
def test_20_megabytes_are_read_within_the_memory_budget(command, name, before, each, after):
    Path(name).write_text(before + each * 5_000_000 + after)
    program = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3);"
    program += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    words = [sys.executable, "-c", program, sys.executable, "-m", "softmaxkit_cli", "info", name]
    assert int(subprocess.check_output(words)) < 128 + 100


def shortest(values, between):
    return "".join(between.join(map(repr, row)) + "\n" for row in values.tolist())


WRITERS = {
    "a.json": lambda values: json.dumps(values.tolist()),
    "b.json": lambda values: json.dumps({"values": values.tolist()}, indent=1),
    "c.csv": lambda values: shortest(values, ","),
    "d.csv": lambda values: shortest(values, ";").replace(".", ","),
    "e.txt": lambda values: rows(values, "%.18e"),
    "f.txt": lambda values: repr(values.tolist()),
}


@seeds(4)
@mostly_long("dtype", [np.float32, np.float64, ml_dtypes.bfloat16], quick=1)
def test_every_format_that_holds_the_values_exactly_gives_the_same_verdict(command, dtype, seed):
    rng = np.random.default_rng(seed)
    x = np.round(rng.normal(0, rng.choice([0.02, 0.25, 3]), (3, rng.choice([4, 10]))), rng.choice([1, 20])).astype(
        dtype
    )
    right = sk.softmax(x).astype(float)
    results = [right, right * 1.03, np.full(x.shape, 1 / x.shape[1]), np.round(right, 2), np.round(right)]
    np.save("x.npy", x.astype(np.promote_types(dtype, np.float32)))
    np.save("right.npy", right)
    statuses = []
    for y in results:
        np.save("y.npy", y)
        torch.save(torch.tensor(y), "y.pt")
        for name, write in WRITERS.items():
            Path(name).write_text(write(y))
        for words in (("check", "x.npy"), ("diff", "right.npy")):
            found = {name: command(*words, name).status for name in ("y.npy", "y.pt", *WRITERS)}
            assert len(set(found.values())) == 1, (words, y, found)
            statuses.append(found["y.npy"])
    assert set(statuses) == {0, 1}


def test_a_result_printed_as_zeros_compares_nothing(command):
    np.save("x.npy", np.zeros((2, 1000), np.float32))
    Path("y.txt").write_text(rows(np.full((2, 1000), 0.001), "%.2f"))
    status, out, _ = command("check", "x.npy", "y.txt")
    assert status == 1 and "Nothing was compared" in out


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


def test_the_sign_for_infinity(command):
    np.save("x.npy", np.float32([-np.inf, 0.5, 0.25]))
    Path("x.csv").write_text("-\u221e\n0.5\n0.25\n", "utf-8")
    read(command, "x.csv")
