"""Run `ebtf verify`, `test` or `speed` on each target, and report on all of them.

With several targets, each has a subdirectory of the output directory, and an error in one is that target's failure.
"""

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ebtf import report
from ebtf.cli import ExitCode, output
from ebtf.cli.options import DEFAULT_OUTPUT_ROOT
from ebtf.cli.targets import Target
from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.modules import BrokenModuleError, LoadedModule
from ebtf.core.results import RunResults
from ebtf.exclusions import store
from ebtf.host.node import Node
from ebtf.report import console, history
from ebtf.report.overview import create_overview
from ebtf.util.names import make_unique_name
from ebtf.verify.module_checks import create_failed_run, create_pending_run


@dataclass(kw_only=True)
class Job:
    """The execution of a command on one target."""

    target: LoadedModule | Installation | None  # None if --python or PATH selects TensorFlow
    create_directory: Callable[[], Path]
    previous_run: RunResults | None  # from --since. A command may set a default.

    @cached_property
    def output_directory(self) -> Path:
        """The directory for results and logs. It is created on first use, so that a usage error leaves none."""
        return self.create_directory()


type JobFunction = Callable[[Job], RunResults]


def run_targets(command: str, targets: Sequence[Target], run_job: JobFunction, args: argparse.Namespace) -> ExitCode:
    """Call `run_job` of `command` for each of `targets`, or once if there is none. Save and print the results."""
    output.validate_report_paths(args)
    stored_runs = history.load_previous_runs(args.since) if args.since else []
    if len(targets) > 1 or args.all:
        return _run_batch(command, targets, run_job, stored_runs, args)

    job = Job(target=None, create_directory=lambda: output.prepare_output(args), previous_run=None)
    name = targets[0].name if targets else ""
    try:
        job.target = targets[0].load() if targets else None
        name = get_module_name(job.target) or name
        # A single run is compared whatever its module, such as the one that this module replaces.
        is_single_run = args.since and RunResults.find_file(args.since)
        job.previous_run = stored_runs[0] if is_single_run else _find_previous_run(stored_runs, name, command)
        run = run_job(job)
    except BrokenModuleError as error:
        run = create_failed_run(name, str(error), job.output_directory)
    run.command = command
    if run.build.module and not (job.previous_run or args.since or args.output):
        recent_runs = history.load_recent_runs(DEFAULT_OUTPUT_ROOT, [run], include_other_modules=False)
        job.previous_run = next(iter(recent_runs), None)
    return output.save_and_print_results(run, args, job.previous_run)


def get_module_name(target: LoadedModule | Installation | None) -> str:
    """Return the module name of `target`, or "" if it is unknown."""
    if isinstance(target, Installation):
        return target.build.module
    return target.name if target else ""


def _find_previous_run(stored_runs: Sequence[RunResults], module_name: str, command: str) -> RunResults | None:
    """Return the newest of `stored_runs` that ran `command` on `module_name` on a node like this one."""
    return history.index_newest_runs(stored_runs).get(history.create_key(module_name, command, Node.detect()))


def _run_batch(
    command: str,
    targets: Sequence[Target],
    run_job: JobFunction,
    stored_runs: list[RunResults],
    args: argparse.Namespace,
) -> ExitCode:
    """Run each of `targets` in a subdirectory of the output directory, then print the overview."""
    if command != "speed":
        store.load_entries()  # an invalid exclusion file is a usage error, not a failure of each module
    batch_directory = output.create_output_directory(args.output)
    runs = [_save_placeholder(command, target, batch_directory) for target in targets]
    for index, target in enumerate(targets):
        print(f"== [{index + 1}/{len(targets)}] {target.name}", file=sys.stderr, flush=True)
        runs[index] = run = _run_isolated(target, run_job, runs[index], stored_runs)
        report.save_reports(run)
        if not args.json:
            print(f"{console.format_run(run)}\n", flush=True)

    if not args.since and not args.output:
        stored_runs = history.load_recent_runs(DEFAULT_OUTPUT_ROOT, runs, include_other_modules=args.all)
    previous_runs = history.select_comparable_runs(stored_runs, runs, include_other_modules=args.all)
    return output.save_and_print_overview(create_overview(runs, previous_runs), batch_directory, args)


def _save_placeholder(command: str, target: Target, batch_directory: Path) -> RunResults:
    """Create the subdirectory of `target` with a failing result, so that a batch that is killed does not pass."""
    readable_name = re.sub(r"[^\w.+-]+", "-", target.name)[-200:].strip("-.")
    directory = batch_directory / make_unique_name(readable_name, lambda name: (batch_directory / name).exists())
    directory.mkdir()
    run = replace(create_pending_run(target.name, directory), command=command)
    run.save()
    return run


def _run_isolated(
    target: Target, run_job: JobFunction, placeholder: RunResults, stored_runs: list[RunResults]
) -> RunResults:
    """Return the results of `run_job` for `target` in the directory of `placeholder`, or a failure for any error."""
    directory, name = placeholder.output_directory, target.name
    try:
        loaded_target = target.load()
        name = get_module_name(loaded_target) or name
        previous_run = _find_previous_run(stored_runs, name, placeholder.command)
        run = run_job(Job(target=loaded_target, create_directory=lambda: directory, previous_run=previous_run))
    except ModuleNotFoundError:  # ebtf itself lacks a package, which is not the fault of `target`
        raise
    except (EbtfError, OSError) as error:
        run = create_failed_run(name, str(error), directory)
    except Exception as error:  # an easyconfig is Python code, so it can raise anything
        run = create_failed_run(name, f"{type(error).__name__}: {error}", directory, traceback.format_exc())
    return replace(run, build=replace(run.build, module=name), command=placeholder.command)
