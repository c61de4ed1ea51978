"""`ebtf hooks`: print the path of the hooks file, for `eb --hooks`."""

import argparse
from pathlib import Path

from ebtf.cli import ExitCode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a usage example to `parser`. The command takes no arguments."""
    parser.epilog = 'Example: eb --hooks "$(ebtf hooks)" TensorFlow-2.15.1-foss-2023a.eb'


def run_command(args: argparse.Namespace) -> ExitCode:
    """Print the path of ebtf/hooks.py. `args` is unused."""
    print(Path(__file__).parents[1] / "hooks.py")  # importing that module would import EasyBuild
    return ExitCode.SUCCESS
