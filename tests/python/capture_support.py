"""What the tests of the capture hook share. They run it as users do: as a command, around a program."""

import collections
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from safetensors import safe_open

ROOT = Path(__file__).resolve().parents[2]
HOOK = ROOT / "python/radiance_oracle/capture"
EXAMPLE = ROOT / "examples/server"
RADIANCE_DIFF = os.environ.get("RADIANCE_DIFF") or shutil.which("radiance-diff") or ROOT / "build/bin/radiance-diff"


def run(*words, **options):
    return subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=600, **options)


def radiance_diff(*arguments):
    return run(RADIANCE_DIFF, *arguments)


def capture_program(folder, source, *flags, hook=HOOK, **options):
    """Records `source` into folder/calls."""
    program = folder / "program.py"
    program.write_text(textwrap.dedent(source))
    return run(sys.executable, hook, "-o", folder / "calls", *flags, "--", sys.executable, program, **options)


def calls(folder):
    """The metadata of each capture, in order, with its path."""
    found = []
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            found.append(
                {key: text if key in ("op", "graph") else json.loads(text) for key, text in file.metadata().items()}
            )
        found[-1]["path"] = path
    return found


def not_seen(folder):
    counts = collections.Counter()
    for path in folder.glob("unseen-*.json"):
        counts.update(json.loads(path.read_text())["not_seen"])
    return counts
