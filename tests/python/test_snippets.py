"""Follows the manual as a reader would, and checks that it shows what really happens.

- A `python` block runs in the page's namespace. If a `text` block follows, that is the AssertionError that it raises.
- A `python` block that starts with `# NAME.py` is appended to that file instead, and a `diff` block edits that file.
- A `console` block is one command and its output.

In output, `...` at the end of a line stands for whatever is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def assert_shows(shown, output):
    pattern = ".*".join(map(re.escape, re.split(r"(?:^| )\.\.\.$\n?", shown.strip(), flags=re.MULTILINE)))
    assert re.fullmatch(pattern, output.strip(), re.DOTALL), f"the page shows\n{shown}\nbut the output is\n{output}"


def side_of(diff, sign):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in (sign, " "))


@pytest.mark.parametrize(
    "page", ["README.md", "docs/getting-started.md", "docs/primer.md", "docs/torch-kernels.md", "docs/functions.md"]
)
def test_the_examples_run_as_written(page, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    blocks = BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))
    assert "python" in dict(blocks)
    namespace = {}
    for (kind, text), (next_kind, next_text) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if kind == "python" and (named := re.match(r"# (\w+\.py)\n", text)):
            file = Path(named[1])
            with file.open("a") as source:
                source.write(text)
        elif kind == "python" and next_kind == "text":
            with pytest.raises(AssertionError) as failure:
                exec(compile(text, page, "exec"), namespace)
            assert_shows(next_text, f"AssertionError: {failure.value}")
        elif kind == "python":
            exec(compile(text, page, "exec"), namespace)
        elif kind == "diff":
            assert side_of(text, "-") in file.read_text()
            file.write_text(file.read_text().replace(side_of(text, "-"), side_of(text, "+")))
        elif kind == "console":
            command, shown = text.removeprefix("$ ").split("\n", 1)
            done = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
            assert_shows(shown, done.stdout or done.stderr)


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_resolves_and_every_page_is_in_the_readme():
    broken, listed = [], set()
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
            if page.name == "README.md":
                listed.add(target)
    assert not broken, "\n".join(broken)
    assert set(ROOT.glob("docs/*.md")) <= listed
