"""python -m radiance_oracle replay: the kernels of an adapter or of a user's module, on recorded inputs."""

from __future__ import annotations

import argparse

from . import kernel_command
from .declare import Kernel
from .progress import Show
from .recorded import replay_kernels
from .report import Report


def _replay(arguments: argparse.Namespace, kernels: list[Kernel], progress: Show) -> Report:
    options = kernel_command.options(arguments, "every_file", "device", "accept", "workers", "timeout")
    return replay_kernels(kernels, arguments.paths, progress=progress, **options)


def main(argv: list[str]) -> int:
    parser = kernel_command.parser("replay", "Run Python kernels on recorded inputs, with the recorded strides.")
    parser.add_argument("paths", nargs="+", help="captures, or folders of them")
    parser.add_argument("--every-file", action="store_true", help="exit with 3 unless some kernel takes each file")
    return kernel_command.main(kernel_command.parse(parser, argv), kernel_command.together(_replay))
