"""What a person reads after a failure."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import softmaxkit as sk
from softmaxkit_cli import commands

X = np.random.default_rng(0).normal(0, 2, (2, 3, 9, 25)).astype(np.float32)


@pytest.fixture(autouse=True)
def tensors(command):
    np.save("x.npy", X)
    np.save("scaled.npy", sk.softmax(X, scale=0.125))
    np.save("bent.npy", sk.softmax(X + 0.1 * np.sin(X / 2) * (np.arange(3) == 1)[:, None, None].astype(np.float32)))


def labels(report):
    return re.findall(r"^(\w+(?: \w+)?)  ", report, re.MULTILINE)


def test_a_failure_is_short_and_statistics_are_on_request(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    known, unknown = (command("check", "x.npy", name).out for name in ("scaled.npy", "bent.npy"))
    assert labels(known) == ["FAIL", "cause", "fix", "accept with", "where", "worst"]
    assert labels(unknown) == ["FAIL", "pattern", "look at", "where", "worst"] and "heads 1 (of 3)" in unknown
    assert max(known.count("\n"), unknown.count("\n")) <= 12
    assert "error in ULPs" in command("check", "x.npy", "bent.npy", "--verbose").out


@pytest.mark.parametrize("words", [("check", "x.npy", "scaled.npy", "-v"), *((name, "-h") for name in commands.NAMES)])
def test_no_word_is_split_on_a_narrow_terminal(command, monkeypatch, words):
    status, wide, _ = command(*words)
    assert status == ("-h" not in words) and max(map(len, wide.splitlines())) > 60
    monkeypatch.setenv("COLUMNS", "60")
    narrow = command(*words).out
    assert re.findall(r"\w+", narrow) == re.findall(r"\w+", wide) and "<bool>" not in wide


def test_the_pattern_is_in_the_json(command):
    record = command("check", "x.npy", "bent.npy", "--json").record
    assert record["pattern"] == record["tensors"][0]["pattern"]
    assert record["pattern"]["kind"] == "by-logit"
    assert [one["ranges"] for one in record["pattern"]["where"] if one["name"] == "heads"] == [[[1, 1]]]


def test_a_batch_names_the_case_and_carries_the_fix(command):
    Path("jobs.txt").write_text("check x.npy scaled.npy\ncheck x.npy bent.npy\n")
    summary = command("batch", "jobs.txt", "-o", "results.jsonl", "--junit", "results.xml").err
    messages = [failure.get("message") for failure in ElementTree.parse("results.xml").iter("failure")]
    fix = json.loads(Path("results.jsonl").read_text().splitlines()[0])["causes"][0]["fix"]
    for text in (summary, "\n".join(messages)):
        assert "scaled.npy: " in text and fix in text and "bent.npy: by-logit" in text and "Look at exp" in text


def test_the_page_has_a_title_axes_heads_a_threshold_and_a_plot(command):
    command("check", "x.npy", "bent.npy", "--report", "page.html")
    page = Path("page.html").read_text()
    assert "<h1>softmaxkit check: bent.npy</h1>" in page and "entries of a row" in page and "| 1 |" in page
    assert re.findall(r"<figcaption>(head[^<]*)", page) == ["head 0", "head 1 fails", "head 2"]
    plot = ElementTree.fromstring(re.search("<svg.*</svg>", page)[0])
    assert plot.get("aria-label").endswith("against logit")
    assert plot.find("path[@class='fails']").get("d").count("M") > 100
