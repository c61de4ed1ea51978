"""The `ebtf` command line.

Each command is a module of this package with the functions `add_arguments(parser)` and `run_command(args)`. A command
parses its arguments, calls the package that does the work, and prints the result. It does not import another command,
and it does not decide the status of a test.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Collection
from enum import IntEnum
from io import TextIOWrapper
from types import ModuleType

from ebtf import __version__
from ebtf.core.errors import EbtfError
from ebtf.util import logs, redaction


class ExitCode(IntEnum):
    """The exit codes of `ebtf`. Those for signals follow the shell's convention, 128 plus the signal number."""

    SUCCESS = 0
    FAILURE = 1  # the command ran and found a problem, such as a failed test
    USAGE_ERROR = 2  # an argument or input file is invalid
    INTERRUPTED = 128 + signal.SIGINT
    BROKEN_PIPE = 128 + signal.SIGPIPE
    TERMINATED = 128 + signal.SIGTERM


COMMANDS = {
    "check": "check that an easyconfig can be built on this machine, without compiling",
    "fetch": "download Bazel's dependencies in advance, for an offline build",
    "upgrade": "compare an easyconfig with another TensorFlow release, and write a draft for it",
    "diagnose": "find the root-cause error in an EasyBuild or Bazel log",
    "test": "run TensorFlow's test suite against an installation",
    "triage": "rerun failed tests, group them by cause, and propose exclusions",
    "exclusions": "list, explain, lint and edit test exclusions",
    "report": "print stored results as text, JSON, JUnit XML or HTML",
    "verify": "check the numerical results of an installed TensorFlow",
    "speed": "benchmark an installed TensorFlow, and diagnose slowdowns",
    "trace": "record the intermediate tensors of a model",
    "compare": "find the first op whose output differs between two recordings",
    "io": "check that Darshan records the I/O of a TensorFlow job",
    "hooks": "print the path of the hooks file, for `eb --hooks`",
}


def create_parsers(
    loaded_commands: Collection[str] = COMMANDS,
) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser and `{command name: parser}`.

    Only the parsers of `loaded_commands` get their arguments, because importing every command slows down start-up.
    """
    parser = argparse.ArgumentParser(prog="ebtf", description="Check, test and verify TensorFlow installations.")
    parser.add_argument("--version", action="version", version=f"ebtf {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command, description in COMMANDS.items():
        command_parser = subparsers.add_parser(command, help=description, description=description)
        if command in loaded_commands:
            _import_command(command).add_arguments(command_parser)
    return parser, subparsers.choices


def _import_command(command: str) -> ModuleType:
    """Import and return the module that implements `command`."""
    return importlib.import_module(f"ebtf.cli.{command}")


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse `argv`. Exit with `ExitCode.USAGE_ERROR` if it is invalid."""
    parser, command_parsers = create_parsers(argv[:1])
    if argv and argv[0] in ("test", "verify", "speed"):
        # Only intermixed parsing allows options between the positional arguments.
        return command_parsers[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> ExitCode:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit code."""
    redaction.register_secrets(os.environ)
    argv = sys.argv[1:] if argv is None else argv
    command = argv[0] if argv else ""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often have an ASCII locale
    try:
        args = _parse_arguments(argv)
        return _import_command(command).run_command(args)
    except ModuleNotFoundError as error:
        print(
            f"ebtf {command}: {sys.executable} cannot import {error.name}. If EasyBuild is a module, run "
            "`module load EasyBuild` first; cron does not load it. Otherwise, install easybuild-tensorflow again.",
            file=sys.stderr,
        )
        return ExitCode.USAGE_ERROR
    except BrokenPipeError:
        sys.stderr.close()  # otherwise Python reports the error again when it flushes stdout at exit
        return ExitCode.BROKEN_PIPE
    except (EbtfError, OSError) as error:
        print(logs.sanitize_text(f"ebtf {command}: {error}"), file=sys.stderr)
        return ExitCode.USAGE_ERROR
    except KeyboardInterrupt:
        print(f"ebtf {command}: interrupted", file=sys.stderr)
        return ExitCode.INTERRUPTED


def exit_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, so that Bazel and Slurm jobs are cleaned up as they are after Ctrl-C."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitCode.TERMINATED))
