"""Writes softmaxkit/__init__.pyi, which shows editors the keywords that the public functions get from the tables."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import softmaxkit

STUB = Path(__file__).parents[1] / "kernels/softmaxkit/__init__.pyi"
HEAD = """# tools/write_stub.py writes this file.

from typing import Any, Literal, Optional, Union

"""


def declaration(name, function):
    signature = re.sub(r"\b(?:typing|softmaxkit(?:\.\w+)*)\.", "", str(inspect.signature(function)))
    lines = inspect.getdoc(function).replace("\n", "\n    ")
    return f'def {name}{signature}:\n    """{lines}\n    """\n'


def stub():
    public = {name: getattr(softmaxkit, name) for name in sorted(softmaxkit.__all__)}
    functions = [declaration(name, value) for name, value in public.items() if inspect.isfunction(value)]
    classes = [f"from {value.__module__} import {name}" for name, value in public.items() if inspect.isclass(value)]
    text = "\n".join([HEAD, *classes, "", "__version__: str", f"__all__ = {list(public)}", "", *functions])
    for step in (["check", "--fix", "--exit-zero", "--silent"], ["format"]) * 2:
        words = [sys.executable, "-m", "ruff", *step, "--stdin-filename", STUB]
        text = subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout
    return text


if __name__ == "__main__":
    STUB.write_text(stub())
