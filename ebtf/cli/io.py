"""`ebtf io`: check that Darshan records the I/O of a TensorFlow job, or analyse an existing Darshan log."""

import argparse
import os
from pathlib import Path

from ebtf.cli import ExitCode, options
from ebtf.cli.tensorflow_loader import select_tensorflow
from ebtf.core.errors import EbtfError
from ebtf.darshan.check import check_darshan, find_library
from ebtf.darshan.report import DarshanReport, create_check_report, create_log_report
from ebtf.util import logs
from ebtf.util.names import make_unique_name
from ebtf.util.serialization import encode_json

FORMAT_VERSION = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf io` to `parser`."""
    options.add_tensorflow_arguments(parser, positional_prefix=True)
    parser.add_argument(
        "--log",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE|DIR",
        help="analyse these Darshan logs, merged with the other logs of their job, instead of running a job",
    )
    parser.add_argument(
        "--library",
        type=Path,
        metavar="FILE",
        help="the path of libdarshan.so (default: search LD_PRELOAD, the loaded modules and LD_LIBRARY_PATH)",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="output path of the Darshan configuration file, which is written only if Darshan misses I/O with its "
        "current settings (default: ./darshan.conf, or ./darshan-N.conf if that exists)",
    )
    options.add_json_option(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Run the Darshan check or analyse `args.log`, and print the report. Return FAILURE if Darshan missed any I/O."""
    if args.log and (args.prefix or args.python or args.library or args.config):
        raise EbtfError("--log runs no job, so it cannot be combined with PREFIX, --python, --library or --config.")
    report = create_log_report(args.log, os.environ) if args.log else _run_check(args)
    if args.json:
        print(encode_json({"format": FORMAT_VERSION, "passed": report.passed, **report.json_fields}))
    else:
        print(logs.sanitize_text("\n".join(report.lines)))
    return ExitCode.SUCCESS if report.passed else ExitCode.FAILURE


def _run_check(args: argparse.Namespace) -> DarshanReport:
    """Run jobs under Darshan, without and with the TensorFlow that `args` selects, and return the report."""
    tensorflow = select_tensorflow(args.prefix, args.python)
    library = args.library or find_library(tensorflow.env)
    if not library.is_file():
        raise EbtfError(f"--library {library} is not a file. Pass the path of libdarshan.so.")
    if args.config and args.config.exists():
        raise EbtfError(f"--config {args.config} already exists. Pass the path of a new file.")
    config_path = args.config or _find_unused_config_path()
    result = check_darshan(tensorflow.get_build().python, tensorflow.env, library, config_path)
    return create_check_report(result, tensorflow.env)


def _find_unused_config_path() -> Path:
    """Return the first of darshan.conf, darshan-2.conf and so on that does not exist in the working directory."""
    stem = make_unique_name("darshan", lambda candidate: Path(f"{candidate}.conf").exists())
    return Path(f"{stem}.conf")
