"""Runs the Python examples of the documentation. Those of one page share a namespace."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/functions.md"])
def test_the_examples_run(page):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert snippets
    namespace = {}
    for snippet in snippets:
        source = snippet if torch.cuda.is_available() else snippet.replace('"cuda"', '"cpu"')
        exec(compile(source, page, "exec"), namespace)
    for name, value in namespace.items():
        if name.startswith("test_"):
            value()
