"""Create a command's output directory, save its results, and print them."""

import argparse
import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from ebtf import report
from ebtf.cli import ExitCode
from ebtf.cli.options import DEFAULT_OUTPUT_ROOT
from ebtf.core.errors import EbtfError
from ebtf.core.results import RunResults
from ebtf.core.verdict import are_inconclusive
from ebtf.report import console
from ebtf.report.json_report import create_json_overview, create_json_report
from ebtf.report.overview import Overview
from ebtf.util.files import write_atomically
from ebtf.util.names import iter_name_candidates
from ebtf.util.serialization import encode_json

REPORT_HEADER_BYTES = 200  # the HTML and JUnit reports both name "ebtf" within this many bytes


def prepare_output(args: argparse.Namespace) -> Path:
    """Validate --junit and --html in `args`, create the --output directory, and return its absolute path.

    Call this before any slow work, so that invalid options are rejected early.
    """
    validate_report_paths(args)
    return create_output_directory(args.output)


def create_output_directory(requested_directory: Path | None) -> Path:
    """Create `requested_directory` or, if None, a new directory in `DEFAULT_OUTPUT_ROOT`. Return its absolute path.

    Raise EbtfError if it cannot be created or is not empty.
    """
    directory = requested_directory or DEFAULT_OUTPUT_ROOT
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not requested_directory:
            return _create_timestamped_directory(directory).absolute()
    except OSError as error:
        raise EbtfError(
            f"Cannot create output directory {directory}: {error.strerror}. Pass another directory to --output."
        ) from None
    if any(directory.iterdir()):
        raise EbtfError(f"Output directory {directory} is not empty. Pass a new or empty directory to --output.")
    return directory.absolute()


def _create_timestamped_directory(parent: Path) -> Path:
    """Create a new directory in `parent` that is named after the current time, and return it."""
    names = iter_name_candidates(time.strftime("%Y%m%d-%H%M%S"))
    while True:
        directory = parent / next(names)
        with contextlib.suppress(FileExistsError):  # the tasks of a job array start in the same second
            directory.mkdir()
            return directory


def validate_report_paths(args: argparse.Namespace) -> None:
    """Raise EbtfError if `args.junit` or `args.html` is a directory or an unrelated file, or if the two are equal.

    Only an earlier report may be overwritten: in `--html a/results.json b`, the user forgot the file name.
    """
    if args.junit and args.junit == args.html:
        raise EbtfError(f"--junit and --html are both set to {args.html}. Pass a different file to each.")
    for option, path in {"--junit": args.junit, "--html": args.html}.items():
        if not path:
            continue
        if path.is_dir():
            raise EbtfError(f"{option} {path} is a directory. Pass the path of the file to write.")
        if path.is_file() and not _is_empty_or_report(path):
            raise EbtfError(f"{option} {path} exists and is not an ebtf report. Remove it, or pass another path.")


def _is_empty_or_report(path: Path) -> bool:
    """Return whether the file at `path` is empty, or is an HTML or JUnit report that ebtf wrote."""
    with path.open("rb") as stream:
        header = stream.read(REPORT_HEADER_BYTES)
    return not header or (header.startswith(b"<") and b'"ebtf"' in header)


def write_requested_reports(
    runs: Sequence[RunResults], args: argparse.Namespace, overview: Overview | None = None
) -> None:
    """Write the reports of `runs`, with `overview` if given, to `args.junit` and `args.html`, where those are set."""
    if args.junit:
        from ebtf.report import junit  # slow to import

        _write_report(args.junit, junit.render_document(runs))
    if args.html:
        from ebtf.report import html  # slow to import

        _write_report(args.html, html.render_page(runs, overview))


def _write_report(path: Path, text: str) -> None:
    """Write `text` to `path`, atomically if it is a regular file."""
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which must not be replaced
        path.write_text(text, encoding="utf-8")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def save_and_print_results(
    run: RunResults, args: argparse.Namespace, previous_run: RunResults | None = None
) -> ExitCode:
    """Save `run`, print it in the format that `args` selects, and return the exit code for its verdict.

    If `previous_run` is given, the changes since then are printed too.
    """
    try:
        report.save_reports(run)
        write_requested_reports([run], args)
    finally:  # print the verdict even if the disk is full
        if args.json:
            print(encode_json(create_json_report(run, previous_run)))
        else:
            print(console.format_run(run, previous_run))
    if not args.json:
        print(f"\nReport: {run.output_directory.absolute() / 'report.html'}")
    return get_exit_code([run])


def save_and_print_overview(overview: Overview, directory: Path, args: argparse.Namespace) -> ExitCode:
    """Write the reports of `overview` to `directory`, print it as `args` selects, and return its exit code."""
    try:
        report.save_combined_reports(overview, directory)
        write_requested_reports(overview.runs, args, overview)
    finally:  # print the verdict even if the disk is full
        print(encode_json(create_json_overview(overview)) if args.json else console.format_overview(overview))
    if not args.json:
        print(f"\nReport: {directory / 'report.html'}")
    return get_exit_code(overview.runs)


def get_exit_code(runs: Sequence[RunResults]) -> ExitCode:
    """Return the exit code for `runs`. A busy node is a fault of the call, and says nothing about the installation."""
    if are_inconclusive(run.verdict for run in runs):
        return ExitCode.USAGE_ERROR
    return ExitCode.SUCCESS if all(run.verdict.passed for run in runs) else ExitCode.FAILURE
