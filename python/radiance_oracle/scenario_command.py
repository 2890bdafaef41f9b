"""python -m radiance_oracle scenario: the kernels of an adapter or of a user's module, over many serving steps."""

from __future__ import annotations

import argparse

from . import kernel_command
from .declare import Kernel, Narrowing
from .progress import Show
from .report import Report
from .serving import scenario

_OPTIONS = ("device", "cases", "steps", "seed", "case", "model", "tp", "accept", "shard", "workers", "timeout")


def _play(arguments: argparse.Namespace, kernels: list[Kernel], progress: Show) -> Report:
    settings: Narrowing = {}
    for name, _, value in (assignment.partition("=") for assignment in arguments.set):
        settings.setdefault(name, []).append(value)
    options = kernel_command.options(arguments, *_OPTIONS)
    options |= settings
    return scenario(
        *kernels,
        shrink=not arguments.no_shrink,
        progress=progress,
        rerun_command=kernel_command.rerun_command(arguments, settings),
        **options,
    )


def main(argv: list[str]) -> int:
    parser = kernel_command.parser("scenario", "Run stateful Python kernels through multi-step serving schedules.")
    kernel_command.add_case_options(parser)
    add = parser.add_argument
    add("--cases", type=int, metavar="N", help="schedules per line-up of kernels (default 20; 3 with --model)")
    add("--steps", type=int, metavar="N", help="the most steps in a schedule (default 24)")
    add("--case", metavar="TEXT", help="run this one schedule, with semicolons or line breaks between its lines")
    return kernel_command.main(kernel_command.parse(parser, argv), kernel_command.together(_play))
