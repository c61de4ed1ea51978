"""`ebtf diagnose`: find the root-cause error in an EasyBuild or Bazel log."""

import argparse
import sys
from pathlib import Path

from ebtf.cli import ExitCode, options
from ebtf.core.errors import EbtfError
from ebtf.diagnose.context import DiagnosisContext
from ebtf.diagnose.diagnosis import diagnose_log
from ebtf.easybuild.driver import read_robot_path
from ebtf.util.serialization import encode_json

FORMAT_VERSION = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf diagnose` to `parser`."""
    parser.add_argument(
        "log", type=Path, metavar="LOG", help="an EasyBuild or Bazel log, optionally compressed with gzip, bzip2 or xz"
    )
    parser.add_argument(
        "--patches",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="search this directory for TensorFlow patches before EasyBuild's robot path (repeatable)",
    )
    options.add_json_option(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Print the first root-cause error in `args.log`. Return FAILURE if there is one."""
    if args.log.is_dir() or not args.log.exists():
        raise EbtfError(f"{args.log} is not a file. Pass a log file; `eb --last-log` prints the path of the latest.")
    for directory in args.patches:
        if not directory.is_dir():
            raise EbtfError(f"--patches: {directory} is not a directory.")
    diagnosis = diagnose_log(args.log, DiagnosisContext(robot_path=[*args.patches, *_read_robot_path()]))
    if args.json:
        print(encode_json({"format": FORMAT_VERSION, "diagnosis": diagnosis}))
    else:
        print(diagnosis or f"Found no error in {args.log}.")
    return ExitCode.FAILURE if diagnosis else ExitCode.SUCCESS


def _read_robot_path() -> list[Path]:
    """Return EasyBuild's robot path or, with a warning, an empty list: a log can be diagnosed without it."""
    try:
        return read_robot_path()
    except EbtfError as error:
        print(f"Warning: EasyBuild's robot path is not searched. {error}", file=sys.stderr)
        return []
