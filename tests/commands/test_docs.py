"""The manual's `sh` and `python` blocks run. `bash` and `py` blocks need a download, a GPU or the reader's files."""

import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from softmaxkit.verify.diagnosis.causes import IDS
from softmaxkit_cli import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "120"}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def shell(script, **variables):
    environment = os.environ | ENVIRONMENT | variables
    return subprocess.run(["bash", "-ec", script], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if {"sh", "python"} & dict(blocks(page)).keys()], ids=lambda page: page.name
)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("samples").symlink_to(ROOT / "samples")
    for (language, text), (following, shown) in itertools.pairwise([*blocks(page), ("", "")]):
        if language == "python":
            exec(text, {})
        elif text.startswith("python3 -m venv") and "&& softmaxkit " in text:  # CI runs it whole, in a fresh clone.
            assert shell(text.rpartition("&&")[2]).returncode == 0
        elif language == "sh":
            done, shown = shell(text), shown * (following == "text")
            assert done.returncode == shown.startswith("FAIL"), text + done.stdout + done.stderr
            assert [part for part in re.split(r"\n|\.\.\.", shown) if part not in done.stdout] == []


@pytest.mark.parametrize("page", [page for page in PAGES if "bash" in dict(blocks(page))], ids=lambda page: page.name)
def test_examples_that_cannot_run_still_parse(page):
    scripts = [text.replace("\\\n", "") for language, text in blocks(page) if language == "bash"]
    for line in re.findall(r"\bsoftmaxkit ([^>\n]*)", "\n".join(scripts)):
        words = shlex.split(line, comments=True)
        assert commands.parse(words).command == words[0]


def test_the_reference_is_current():
    reference = runpy.run_path(ROOT / "tools/write_reference.py")
    assert reference["PAGE"].read_text() == reference["page"](), "run tools/write_reference.py"


def test_the_readme_counts_the_causes():
    assert f"the {len(IDS)} that it knows" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("typed", "offered"), [("di", "diff"), ("run --soft", "--softcap"), ("check --op log-", "log-softmax")]
)
def test_completion_in_bash(typed, offered):
    script = f"""
        source <(softmaxkit --show-completion; true)
        COMP_WORDS=(softmaxkit {typed}) COMP_CWORD={len(typed.split())}
        _softmaxkit_completion softmaxkit
        echo "${{COMPREPLY[@]}}"
    """
    assert shell(script).stdout.split() == [offered]
