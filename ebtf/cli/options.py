"""Argument types and options that several commands share."""

import argparse
import math
from pathlib import Path

DEFAULT_OUTPUT_ROOT = Path("ebtf-results")


def parse_non_negative_int(text: str) -> int:
    """Return `text` as an integer. Raise ArgumentTypeError unless it consists of decimal digits."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def parse_positive_int(text: str) -> int:
    """Return `text` as an integer. Raise ArgumentTypeError unless it is greater than zero."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer above zero")
    return int(text)


def parse_positive_float(text: str) -> float:
    """Return `text` as a float. Raise ArgumentTypeError unless it is finite and greater than zero."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above zero")
    return value


def add_json_option(parser: argparse.ArgumentParser) -> None:
    """Add --json to `parser`."""
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_format_options(parser: argparse.ArgumentParser) -> None:
    """Add --json, --junit and --html to `parser`."""
    add_json_option(parser)
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report to FILE")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained HTML report to FILE")


def add_output_options(parser: argparse.ArgumentParser) -> None:
    """Add --json, --junit, --html and --output to `parser`."""
    add_format_options(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help=f"a new or empty directory for results and logs (default: a new subdirectory of ./{DEFAULT_OUTPUT_ROOT})",
    )


def add_bazel_option(parser: argparse.ArgumentParser) -> None:
    """Add --bazel to `parser`."""
    parser.add_argument(
        "--bazel",
        help="the Bazel executable (default: the one that built the installation if it exists, else bazel on PATH)",
    )


def add_tensorflow_arguments(parser: argparse.ArgumentParser, *, positional_prefix: bool) -> None:
    """Add the mutually exclusive arguments that select a TensorFlow to `parser`: a prefix, and --python.

    The prefix is a positional argument if `positional_prefix` is set, and the option --prefix otherwise.
    """
    group = parser.add_mutually_exclusive_group()
    prefix_help = "an installation directory; it is used as if its module were loaded"
    if positional_prefix:
        group.add_argument("prefix", type=Path, nargs="?", metavar="PREFIX", help=prefix_help)
    else:
        group.add_argument("--prefix", type=Path, metavar="PREFIX", help=prefix_help)
    add_python_option(group)


def add_python_option(parser: argparse._ActionsContainer) -> None:
    """Add --python to `parser`, which may be an argument group."""
    parser.add_argument(
        "--python", metavar="PY", help="a Python interpreter that can import TensorFlow (default: python on PATH)"
    )


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select any number of installations to `parser`, with --python and --since."""
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="MODULE|PREFIX",
        help="a module name, such as TensorFlow/2.15.1-foss-2023a, or an installation directory",
    )
    add_target_options(parser)
    add_python_option(parser)
    add_since_option(parser, f"the previous run of each module in ./{DEFAULT_OUTPUT_ROOT}, unless --output is set")


def add_since_option(parser: argparse.ArgumentParser, default_text: str) -> None:
    """Add --since to `parser`. `default_text` describes its default."""
    parser.add_argument(
        "--since",
        type=Path,
        metavar="RUN",
        help=f"report the changes since this run, or since the runs below this directory (default: {default_text})",
    )


def add_target_options(parser: argparse.ArgumentParser) -> None:
    """Add --all, --easyconfig and --eb-option to `parser`."""
    parser.add_argument("--all", action="store_true", help="use every TensorFlow module on MODULEPATH")
    parser.add_argument(
        "--easyconfig",
        action="append",
        default=[],
        metavar="X.eb",
        help="use the module that was installed from this easyconfig, by any easyblock; can be repeated",
    )
    parser.add_argument(
        "--eb-option",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option for EasyBuild, such as --eb-option=--prefix=DIR; can be repeated",
    )
