"""`ebtf compare`: find the first op whose output differs between two recordings."""

import argparse
from pathlib import Path

from ebtf.cli import ExitCode, options, output
from ebtf.cli.tensorflow_loader import select_tensorflow
from ebtf.trace.report import create_comparison_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf compare` to `parser`."""
    parser.add_argument(
        "first_recording", type=Path, metavar="A", help="a directory written by `ebtf trace`, tfdbg or Tensor Tracer"
    )
    parser.add_argument("second_recording", type=Path, metavar="B", help="a second recording of the same model")
    options.add_tensorflow_arguments(parser, positional_prefix=False)
    parser.add_argument(
        "--tolerance",
        type=options.parse_positive_float,
        default=1e-4,
        metavar="X",
        help="the maximum accepted difference, relative to the largest element of the tensor (default: 1e-4)",
    )
    options.add_output_options(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Compare the two recordings in `args`, then save and print the results. Return FAILURE if they differ."""
    tensorflow = select_tensorflow(args.prefix, args.python)
    output.validate_report_paths(args)
    run = create_comparison_run(
        tensorflow.python, tensorflow.env, args.first_recording, args.second_recording, args.tolerance
    )
    # Created last, so that an invalid recording leaves no empty directory.
    run.output_directory = output.create_output_directory(args.output)
    return output.save_and_print_results(run, args)
