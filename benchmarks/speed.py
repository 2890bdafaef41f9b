"""Measures the tables of docs/speed.md, and writes them into it. That page has the method and what each part needs."""

import argparse
import importlib
import re
from pathlib import Path

import torch
from table import HEADER

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/speed.md"
# Each is a module with a function rows(program, only).
PARTS = ("verdicts", "functions", "runs", "commands", "kernels")


def write(part: str, lines: list[str]) -> None:
    """Some parts have one table for a GPU and one for the CPU."""
    name = f"{part} on a GPU" if part in ("verdicts", "runs", "commands") and torch.cuda.is_available() else part
    table = re.compile(rf"(?<=<!-- {name} -->\n)(\|.*\n)*")
    PAGE.write_text(table.sub(lambda _: "\n".join([HEADER, *lines, ""]), PAGE.read_text(), count=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all that this machine can run")
    parser.add_argument("--only", metavar="GLOB", default="*", help="only print the rows of such an op or kernel")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/radiance-diff")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    for part in arguments.parts or (PARTS if torch.cuda.is_available() else PARTS[:-1]):
        lines = []
        for row in importlib.import_module(part).rows(arguments.program.absolute(), arguments.only):
            lines.append(str(row))
            print(row, flush=True)
        if arguments.only == "*":
            write(part, lines)


if __name__ == "__main__":
    main()
