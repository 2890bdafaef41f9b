"""Prints the table of docs/speed.md, or parts of it. That page has the method and what each part needs."""

import argparse
import importlib
from pathlib import Path

from table import HEADER

# Each is a module with a function rows(program, only).
PARTS = ("verdicts", "functions", "runs", "commands", "kernels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--only", metavar="GLOB", default="*", help="only the verdicts of such an op, or such a kernel")
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/bin/radiance-diff")
    arguments = parser.parse_args()
    print(HEADER)
    for part in arguments.parts:
        for row in importlib.import_module(part).rows(arguments.program.absolute(), arguments.only):
            print(row, flush=True)


if __name__ == "__main__":
    main()
