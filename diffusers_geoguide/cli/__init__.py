"""The `geoguide` command: from arguments to calls. PyTorch is imported only once the arguments are sound."""

import argparse
import sys
from collections.abc import Sequence

from ..text import printable
from . import calibrate, edit, evaluate, fit, generate, push, sample, train


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="geoguide", description="Class control for unconditional diffusion models.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in sample, edit, generate, fit, train, calibrate, evaluate, push:
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = vars(parser.parse_args(argv))
    try:
        arguments.pop("run")(**arguments)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"geoguide: error: {printable(str(error))}")
