"""`ebtf test`: run an installation's stored test suite, or the Python tests of any installed TensorFlow."""

import argparse
import json
import os
import re
import shlex
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ebtf.cli import ExitCode, batch, exit_on_sigterm, options, output, suite_loader
from ebtf.cli.targets import select_targets
from ebtf.core import labels
from ebtf.core.errors import EbtfError, suggest_closest_match
from ebtf.core.installation import Installation
from ebtf.core.modules import LoadedModule
from ebtf.core.results import RunResults
from ebtf.exclusions import Policy
from ebtf.host.node import Node
from ebtf.slurm.jobs import JobArray
from ebtf.suite import rerun
from ebtf.suite.model import Suite
from ebtf.suite.runner import job_array
from ebtf.suite.runner.local import RunOptions, TestKey, list_selected_tests, run_suite
from ebtf.util.process import log_commands

LIST_FORMAT_VERSION = 1
PATTERN_SYNTAX = re.compile(r"(^|[\s'\"-])//|:|\.\.\.|\*")  # no module name contains any of these
FAILED_REQUIRES_SINCE = "--failed requires --since RUN. Alternatively, pass the output directory of that run as PREFIX."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf test` to `parser`."""
    usage_forms = ["MODULE|PREFIX...", "--all", "--easyconfig X.eb", "--source DIR --python PY"]
    parser.usage = "\n       ".join(f"%(prog)s {form} [PATTERN...] [options]" for form in usage_forms)
    _add_selection_arguments(parser)
    _add_execution_options(parser)
    _add_external_installation_options(parser)
    options.add_output_options(parser)


def _add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select tests to `parser`."""
    parser.add_argument(
        "positionals",
        nargs="*",
        metavar="MODULE|PREFIX, PATTERN",
        help="module names or installation directories, and the labels or target patterns to run (default: all tests)",
    )
    options.add_target_options(parser)
    parser.add_argument("--list", action="store_true", help="print the selected tests without running them")
    parser.add_argument(
        "--failed", action="store_true", help="run only the tests that failed or did not run in the previous run"
    )
    options.add_since_option(parser, "the installation's stored results; --failed selects from this run too")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="skip the tests that match PATTERN; can be repeated",
    )


def _add_execution_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that control how and where tests run to `parser`."""
    parser.add_argument(
        "--jobs",
        type=options.parse_positive_int,
        help="the number of tests to run in parallel (default: test_max_parallel, or the number of available cores)",
    )
    parser.add_argument(
        "--fork",
        action=argparse.BooleanOptionalAction,
        help="fork each test from a server that has already imported TensorFlow "
        "(default: enabled if a sample of tests gives the same results with and without it)",
    )
    options.add_bazel_option(parser)
    parser.add_argument(
        "--slurm",
        type=options.parse_positive_int,
        metavar="N",
        help="distribute the tests over a Slurm job array of N tasks",
    )
    parser.add_argument(
        "--sbatch",
        default="",
        metavar="OPTIONS",
        help="sbatch options for --slurm, such as --sbatch='-p gpu --gres=gpu:1'",
    )
    # Internal: the file that lists the tests of one task of the job array.
    parser.add_argument("--share", dest="task_spec_path", type=Path, help=argparse.SUPPRESS)


def _add_external_installation_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for a TensorFlow that has no stored test suite to `parser`."""
    group = parser.add_argument_group("options for a TensorFlow that was installed without this plugin")
    group.add_argument("--source", type=Path, metavar="DIR", help="the TensorFlow source tree that provides the tests")
    options.add_python_option(group)
    group.add_argument(
        "--sizes",
        help=f"the Bazel test sizes to run, such as small,medium (default: {suite_loader.DEFAULT_TEST_SIZES})",
    )
    group.add_argument("--tags", help="the Bazel tag filter for CPU tests, such as --tags=-gpu,-no_pip")
    group.add_argument(
        "--download",
        action="store_true",
        help="download Bazel's external repositories to discover the tests, instead of using stubs",
    )
    group.add_argument(
        "--query-option",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option for `bazel query`; implies --download; can be repeated",
    )


def run_command(args: argparse.Namespace) -> ExitCode:
    """Run or list the tests that `args` selects, for each of its installations."""
    exit_on_sigterm()
    names, pattern_arguments = _split_positionals(args)
    _validate_arguments(args, names)
    targets = select_targets(names, args)
    patterns = _extract_patterns(pattern_arguments)
    if args.list:
        _list_tests(args, patterns, targets[0].load() if targets else None)
        return ExitCode.SUCCESS
    return batch.run_targets("test", targets, partial(_test_target, args, patterns), args)


def _list_tests(args: argparse.Namespace, patterns: list[str], target: LoadedModule | Installation | None) -> None:
    """Print the tests of `target` that `args` and `patterns` select."""
    node = Node.detect()
    with TemporaryDirectory() as directory:
        previous_run = RunResults.load(args.since) if args.since else None
        job = batch.Job(target=target, create_directory=lambda: Path(directory), previous_run=previous_run)
        _, suite, run_options = _prepare_job(args, patterns, job, node)
    _print_selected_tests(suite, run_options, node, as_json=args.json)


def _prepare_job(
    args: argparse.Namespace, patterns: list[str], job: batch.Job, node: Node
) -> tuple[Installation, Suite, RunOptions]:
    """Return the installation, suite and run options for `job`. Its `previous_run` defaults to the stored results."""
    target = job.target
    if isinstance(target, Installation):
        installation, suite = suite_loader.load_stored_suite(target, args.bazel)
        job.previous_run = job.previous_run or _load_installation_results(installation.prefix, args)
    elif not target:
        installation, suite = suite_loader.create_suite_from_source(args, patterns, node, job.output_directory)
        patterns = []  # already applied when the suite was created
    elif prefix := suite_loader.find_stored_suite(target, args):
        installation, suite = suite_loader.link_stored_suite(target, prefix, args.bazel, job.output_directory)
        job.previous_run = job.previous_run or _load_installation_results(prefix, args)
    elif args.failed and not job.previous_run:
        raise EbtfError(f"Module {target.name} has no stored results. {FAILED_REQUIRES_SINCE}")
    else:
        installation, suite = suite_loader.create_suite_from_easyconfig(args, target, job.output_directory)
    return installation, *_configure_run(suite, patterns, job.previous_run, args)


def _test_target(args: argparse.Namespace, patterns: list[str], job: batch.Job) -> RunResults:
    """Run the tests of `job` that `args` and `patterns` select. An interrupted run is saved and printed."""
    start_time = time.monotonic()
    node = Node.detect()
    installation, suite, run_options = _prepare_job(args, patterns, job, node)
    previous_run = job.previous_run
    output_directory = job.output_directory
    run = RunResults(
        build=installation.build,
        node=node,
        prefix=str(installation.prefix),
        output_directory=output_directory,
        command="test",
    )
    failed_keys = (run_options.selected_keys or set()) if args.failed else set()
    if previous_run and args.failed:
        run.records += rerun.carry_over_results(previous_run, failed_keys, output_directory)
    try:
        _execute_suite(suite, installation, run, run_options, args)
    except KeyboardInterrupt, SystemExit:
        _save_interrupted_run(run, args)
        raise
    if previous_run:
        run.records = rerun.mark_lost_tests(run, previous_run, required_keys=failed_keys)
    run.duration_seconds = time.monotonic() - start_time
    return run


def _split_positionals(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Return the installations and the target patterns in `args.positionals`."""
    if args.source and args.python:
        return [], args.positionals
    names: list[str] = []
    patterns: list[str] = []
    for argument in args.positionals:
        is_pattern = PATTERN_SYNTAX.search(argument) and not os.path.isdir(argument)
        (patterns if is_pattern else names).append(argument)
    return names, patterns


def _validate_arguments(args: argparse.Namespace, names: list[str]) -> None:
    """Raise EbtfError if `args`, with the installations `names`, lacks an argument or combines incompatible ones."""
    has_targets = bool(names or args.easyconfig or args.all)
    if not has_targets and not args.source:
        raise EbtfError(
            "No TensorFlow is selected. Pass MODULE, PREFIX, --all, --easyconfig X.eb, or --source DIR --python PY."
        )
    if has_targets and (args.python or args.sizes or args.tags):
        raise EbtfError(
            "--python, --sizes and --tags require --source without a module or --easyconfig. "
            "A stored test suite or an easyconfig defines its own interpreter and test filters."
        )
    if (args.query_option or args.download or args.source) and any(Installation.exists_in(Path(n)) for n in names):
        raise EbtfError(
            "--source, --query-option and --download require a module name or --easyconfig in place of PREFIX. "
            "The tests of a stored test suite have already been discovered."
        )
    if args.sbatch and not args.slurm:
        raise EbtfError("--sbatch requires --slurm N.")
    if args.failed and not has_targets and not args.since:
        raise EbtfError(FAILED_REQUIRES_SINCE)
    if (args.list or args.failed) and (args.all or len({*names, *args.easyconfig}) > 1):
        raise EbtfError("--list and --failed take one module at a time. Pass a single MODULE or PREFIX.")


def _extract_patterns(arguments: list[str]) -> list[str]:
    """Return the labels and target patterns in `arguments`, which may be pasted from Bazel's output."""
    return [pattern for argument in arguments for pattern in labels.extract_labels(argument)]


def _load_installation_results(prefix: Path, args: argparse.Namespace) -> RunResults | None:
    """Return the results stored in `prefix`, or None if they are unreadable and `args.failed` is not set."""
    if args.task_spec_path:  # the submitting process does the comparison
        return None
    try:
        return RunResults.load(prefix)
    except EbtfError as error:
        if args.failed:
            raise
        print(f"There is no previous run to compare with. {error}", file=sys.stderr)
        return None


def _configure_run(
    suite: Suite, patterns: list[str], previous_run: RunResults | None, args: argparse.Namespace
) -> tuple[Suite, RunOptions]:
    """Return `suite` with the settings that `args` overrides, and the options for this run."""
    if args.task_spec_path:
        return job_array.load_task_spec(args.task_spec_path, suite)
    settings = suite.settings
    if args.jobs is not None:
        settings = replace(settings, job_count=args.jobs)
    if args.fork is not None:
        settings = replace(settings, use_fork_server=args.fork)

    skip_patterns = _extract_patterns(args.exclude)
    selected_keys = _match_patterns(suite, patterns)
    if previous_run and args.failed:
        selected_keys &= rerun.find_failed_tests(suite, previous_run)
        if not selected_keys:
            raise EbtfError(
                f"None of the selected tests failed in {previous_run.output_directory}, so --failed selects nothing."
            )
    previous_records = previous_run.records if previous_run else []
    run_options = RunOptions(
        selected_keys=selected_keys,
        skip_patterns=skip_patterns,
        previous_durations={record.key: record.duration_seconds for record in previous_records},
    )
    return replace(suite, settings=settings), run_options


def _match_patterns(suite: Suite, patterns: list[str]) -> set[TestKey]:
    """Return the keys of the tests of `suite` that match any of `patterns`, or all keys if `patterns` is empty.

    Raise EbtfError if a pattern matches no test.
    """
    keys = {(test.label, device) for test, device in list_selected_tests(suite, None)}
    if not patterns:
        return keys
    valid_patterns = {pattern for label, _ in keys for pattern in labels.iter_matching_patterns(label)}
    for pattern in patterns:
        if pattern not in valid_patterns:
            suggestion = suggest_closest_match(pattern, valid_patterns)
            raise EbtfError(f"No test of this suite matches {pattern}.{suggestion}")
    pattern_set = set(patterns)
    return {(label, device) for label, device in keys if pattern_set.intersection(labels.iter_matching_patterns(label))}


def _print_selected_tests(suite: Suite, run_options: RunOptions, node: Node, *, as_json: bool) -> None:
    """Print the tests of `suite` that `run_options` selects, each with what the exclusions for `node` expect."""
    policy = Policy.load(suite.build, node, suite.skip_patterns, run_options.skip_patterns)
    rows = []
    for test, device in list_selected_tests(suite, run_options.selected_keys):
        exclusion = policy.resolve_exclusion(test.label, device)
        row = {
            "label": test.label,
            "device": device,
            "size": test.size,
            "shards": test.shard_count,
            "tags": test.tags,
            "copy": test.tested_against,
            "expect": exclusion.expect if exclusion else "pass",
        }
        rows.append(row)
    if as_json:
        print(json.dumps({"format": LIST_FORMAT_VERSION, "tests": rows, "notes": suite.notes}))
        return
    lines = ["{label}\t{device}\t{size}\t{copy}\t{expect}".format_map(row) for row in rows]
    print("\n".join(lines))
    for note in suite.notes:
        print(f"Note: {note}", file=sys.stderr)


def _execute_suite(
    suite: Suite, installation: Installation, run: RunResults, run_options: RunOptions, args: argparse.Namespace
) -> None:
    """Run `suite` locally or, if `args.slurm` is set, as a job array. Add the results to `run`.

    Every external command is logged to commands.log in the output directory.
    """
    with (
        (run.output_directory / "commands.log").open("w", encoding="utf-8", buffering=1) as log_file,
        log_commands(lambda line: log_file.write(f"{line}\n")),
    ):
        if args.slurm:
            array = JobArray(args.slurm, shlex.split(args.sbatch))
            job_array.run_suite_on_slurm(suite, installation, run, run_options, array)
        else:
            run_suite(suite, installation, run, run_options)


def _save_interrupted_run(run: RunResults, args: argparse.Namespace) -> None:
    """Save and print the partial results in `run`, with the command that runs the remaining tests."""
    resume_command = shlex.join(["ebtf", "test", run.prefix, "--failed", "--since", str(run.output_directory)])
    run.notes.append(f"The run was interrupted. To finish it: {resume_command}")
    output.save_and_print_results(run, args)
