"""`ebtf speed`: benchmark an installed TensorFlow."""

import argparse
import os
import shutil
from functools import partial
from pathlib import Path

from ebtf.cli import ExitCode, batch, exit_on_sigterm, options
from ebtf.cli.targets import create_target, select_targets
from ebtf.cli.tensorflow_loader import select_target_tensorflow
from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.modules import EASYBUILD_DIRECTORY, BrokenModuleError
from ebtf.core.results import METADATA_DIRECTORY, RunResults
from ebtf.host.node import Node
from ebtf.report import history
from ebtf.report.speed import get_timed_records
from ebtf.speed.measure import FULL_PROFILE, RESULTS_SUBDIRECTORY, SHORT_PROFILE, Baseline, run_benchmark
from ebtf.speed.timing import BenchmarkVariant

type BaselineByModule = dict[str, RunResults]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf speed` to `parser`."""
    options.add_target_arguments(parser)
    parser.add_argument(
        "--against",
        metavar="MODULE|PY|PREFIX|RUN",
        help="the baseline: a module, a Python interpreter or an installation directory, measured in interleaved "
        "runs, or the output directory of an earlier `ebtf speed`",
    )
    parser.add_argument("--short", action="store_true", help="run the short benchmark that `eb` runs when installing")
    options.add_output_options(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Benchmark each TensorFlow that `args` selects, optionally against a baseline, then save and print the results."""
    exit_on_sigterm()
    targets = select_targets(args.targets, args)
    baseline = _load_baseline(args.against, args.eb_option) if args.against else None
    return batch.run_targets("speed", targets, partial(_benchmark_target, args, baseline), args)


def _benchmark_target(args: argparse.Namespace, baseline: Baseline | BaselineByModule, job: batch.Job) -> RunResults:
    """Benchmark the TensorFlow of `job` against `baseline`, or against its own module's entry in `baseline`."""
    tensorflow = select_target_tensorflow(job.target, args.python)
    build = tensorflow.get_build()
    profile = SHORT_PROFILE if args.short else FULL_PROFILE
    own_baseline = baseline.get(build.module) if isinstance(baseline, dict) else baseline
    run = run_benchmark(build, tensorflow.env, job.output_directory, profile, own_baseline)
    if baseline and not own_baseline:
        run.notes.append(f"--against {args.against} has no times for this module, so it was not used.")
    return run


def _load_baseline(name: str, eb_options: list[str]) -> Baseline | BaselineByModule:
    """Return the baseline for `--against name`: an interpreter, module or installation to measure, or results."""
    if executable := shutil.which(name):
        return BenchmarkVariant(name=name, python=os.path.abspath(executable), env=dict(os.environ))
    path = Path(name)
    if path.exists() and not Installation.exists_in(path) and not (path / EASYBUILD_DIRECTORY).is_dir():
        return _load_stored_baseline(path)
    try:
        tensorflow = select_target_tensorflow(create_target(name, eb_options).load(), None)
    except BrokenModuleError as error:
        raise EbtfError(f"--against {name}: {error}") from None
    except EbtfError:
        if path.exists():
            raise
        raise EbtfError(
            f"--against {name}: no such executable, file or directory, and no such module. Pass a module, "
            "a Python interpreter, an installation directory or the output directory of `ebtf speed`."
        ) from None
    return BenchmarkVariant(name=name, python=tensorflow.python, env=tensorflow.env)


def _load_stored_baseline(path: Path) -> RunResults | BaselineByModule:
    """Return the run at `path` or, if `path` contains the runs of several modules, those that have times."""
    runs = history.load_runs(path)
    timed_runs = list(filter(get_timed_records, runs))
    for run in timed_runs or runs:
        _validate_stored_baseline(run, str(path))
    if RunResults.find_file(path):
        return runs[0]
    return {run.build.module: run for run in history.index_newest_runs(timed_runs).values()}


def _validate_stored_baseline(baseline_run: RunResults, name: str) -> None:
    """Raise EbtfError if `baseline_run`, loaded from `name`, has no times or was measured on a different CPU."""
    if not get_timed_records(baseline_run):
        raise EbtfError(
            f"--against {name}: these results contain no benchmark times. "
            f"Pass the output directory of `ebtf speed`, or PREFIX/{METADATA_DIRECTORY}/{RESULTS_SUBDIRECTORY}."
        )
    baseline_cpu = _describe_cpu(baseline_run.node)
    current_cpu = _describe_cpu(Node.detect())
    if baseline_cpu != current_cpu:
        raise EbtfError(
            f"--against {name}: the baseline was measured on {baseline_cpu}, but this job has {current_cpu}. "
            "CPU type and core count must match."
        )


def _describe_cpu(node: Node) -> str:
    """Return the core count and microarchitecture of `node` as text."""
    return f"{node.core_count} cores of {node.microarchitecture}"
