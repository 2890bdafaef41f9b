"""python -m radiance_oracle COMMAND"""

from __future__ import annotations

import argparse
import importlib
import sys

from ._native import InputError, NoDevice, printable, version

# Each command's module has a main(argv).
_COMMANDS = {
    "run": ("run_command", "test vllm, fla, torch or your own kernels"),
    "replay": ("replay_command", "run those kernels on recorded inputs"),
    "scenario": ("scenario_command", "run those kernels through serving schedules"),
    "capture": ("capture", "record the calls that a program makes"),
    "selftest": ("selftest.score", "score the verdicts that come from torch functions"),
    "convert": ("torch_files", "turn a torch file into one that radiance-diff reads"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m radiance_oracle", epilog="radiance-diff has the other commands.")
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = _COMMANDS[parser.parse_args(argv[:1]).command]
    try:
        return importlib.import_module(f".{module}", __package__).main(argv[1:]) or 0
    except (InputError, NoDevice) as error:
        print(f"radiance_oracle: {printable(str(error))}", file=sys.stderr)
        return 3 if isinstance(error, NoDevice) else 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
