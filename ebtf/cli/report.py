"""`ebtf report`: print stored results."""

import argparse
from pathlib import Path

from ebtf.cli import ExitCode, options, output
from ebtf.report import console, history
from ebtf.report.json_report import FORMAT_VERSION, create_json_overview, create_json_report
from ebtf.report.overview import create_overview
from ebtf.util.serialization import encode_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf report` to `parser`."""
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="an output directory, a results.json file, an installation directory, or a directory tree of runs; "
        "several runs are compared side by side",
    )
    parser.add_argument(
        "--today", action="store_true", help="apply the current exclusions instead of those stored with the results"
    )
    options.add_since_option(parser, "none")
    options.add_format_options(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Print the results in `args.runs`, side by side if there are several. Return FAILURE if any run failed."""
    output.validate_report_paths(args)
    runs = [run for path in args.runs for run in history.load_runs(path)]
    previous_runs = history.load_previous_runs(args.since, excluded_runs=runs) if args.since else []
    if args.today:
        from ebtf.exclusions import apply_current_exclusions  # slow to import

        runs = [apply_current_exclusions(run) for run in runs]
        previous_runs = [apply_current_exclusions(run) for run in previous_runs]
    has_overview = args.since or (len(runs) > 1 and any(run.build.module for run in runs))
    overview = create_overview(runs, previous_runs) if has_overview else None
    output.write_requested_reports(runs, args, overview)

    all_passed = all(run.verdict.passed for run in runs)
    first_run, *other_runs = runs
    if args.json and overview and args.since:
        print(encode_json(create_json_overview(overview)))
    elif args.json:
        reports = [create_json_report(first_run)]
        reports += [create_json_report(run, previous_run=first_run) for run in other_runs]
        print(encode_json({"format": FORMAT_VERSION, "passed": all_passed, "runs": reports}))
    else:
        print(console.format_comparison(runs) if other_runs else console.format_run(first_run))
        if overview:
            print(f"\n{console.format_overview(overview)}")
    return output.get_exit_code(runs)
