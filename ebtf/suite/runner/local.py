"""Run a suite on this node. Each selected test ends with exactly one result for each of its devices."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ebtf.bazel import client
from ebtf.core.installation import Installation
from ebtf.core.probe import probe_tensorflow
from ebtf.core.records import Status, TestResult
from ebtf.core.results import RunResults
from ebtf.exclusions import Policy
from ebtf.host import gpus, limits
from ebtf.report.progress import ProgressReporter
from ebtf.suite.discovery.packages import link_renamed_packages
from ebtf.suite.model import Suite, TestTarget
from ebtf.suite.runner.device import BuildTree, DeviceTestRunner
from ebtf.suite.runner.environment import (
    HOME_DIRECTORY,
    RENAMED_PACKAGES_DIRECTORY,
    SUPPLIED_PACKAGES_DIRECTORY,
    TEMPORARY_DIRECTORY,
)
from ebtf.suite.runner.journal import Journal, open_journal
from ebtf.util import redaction

type TestKey = tuple[str, str]  # label and device
DEFAULT_SHARD_SECONDS_BY_SIZE = {"small": 5.0, "medium": 60.0, "large": 300.0, "enormous": 900.0}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Options for one execution of a suite. Options that apply to every execution are in `Suite.settings`."""

    selected_keys: Collection[TestKey] | None = None  # None selects all tests
    skip_patterns: Sequence[str] = ()  # from the command line
    previous_durations: Mapping[TestKey, float] = field(default_factory=dict)  # in seconds
    max_parallel_tests: int = field(default_factory=limits.get_core_count)  # Suite.settings.job_count overrides it
    build_tree: BuildTree | None = None
    scratch_directory: Path | None = None  # the preferred parent of the temporary directory
    log_message: Callable[[str], None] | None = None  # receives the progress lines; None prints them to stderr

    def estimate_duration(self, test: TestTarget, device: str) -> float:
        """Return the previous duration of `test` on `device` in seconds, or an estimate from its size."""
        previous_duration = self.previous_durations.get((test.label, device))
        return previous_duration or DEFAULT_SHARD_SECONDS_BY_SIZE[test.size] * test.shard_count


def list_selected_tests(suite: Suite, selected_keys: Collection[TestKey] | None) -> list[tuple[TestTarget, str]]:
    """Return the (test, device) pairs of `suite` that are in `selected_keys`, or all of them if that is None."""
    pairs = [(test, device) for test in suite.tests for device in test.devices]
    if selected_keys is None:
        return pairs
    return [(test, device) for test, device in pairs if (test.label, device) in selected_keys]


def run_suite(suite: Suite, installation: Installation, run: RunResults, options: RunOptions) -> None:
    """Run `suite` against `installation` on this node with `options`, and add the results and notes to `run`.

    Even after an exception, every selected test has a result in `run`, and the completed results are on disk.
    """
    with open_journal(run, list_selected_tests(suite, options.selected_keys)) as journal:
        run_tests_locally(suite, installation, run, options, journal)


def run_tests_locally(
    suite: Suite, installation: Installation, run: RunResults, options: RunOptions, journal: Journal
) -> None:
    """Like `run_suite`, but add the results to the open `journal`. CPU tests and GPU tests run concurrently."""
    # Results must retain these paths and properties, even if a variable that is passed by name has one as its value.
    redaction.unregister_secrets(f"{run.output_directory.absolute()} {installation.prefix} {run.build} {run.node}")
    redaction.register_by_name_variables(suite.settings.options.values(), os.environ)
    policy = Policy.load(run.build, run.node, suite.skip_patterns, options.skip_patterns)
    tests_by_device = _schedule_tests(suite, installation, run, options, policy, journal)
    run.notes += suite.notes
    if stale_exclusions := policy.find_stale_exclusions(suite.discovered_labels, suite.search_patterns):
        entry_ids = ", ".join(dict.fromkeys(exclusion.id for _, exclusion in stale_exclusions))
        run.notes.append(f"Stale exclusions (harmless), which name tests that are not in this source: {entry_ids}.")
    if not any(tests_by_device.values()):
        return

    with client.create_scratch_directory(options.scratch_directory) as scratch_directory:
        _prepare_scratch_directory(scratch_directory, suite, installation)
        gpu_runner = DeviceTestRunner(
            device="gpu",
            job_count=suite.settings.job_count or options.max_parallel_tests,
            suite=suite,
            installation=installation,
            policy=policy,
            run=run,
            scratch_directory=scratch_directory,
            cancelled=threading.Event(),
            build_startup_options=options.build_tree.bazel.startup_options if options.build_tree else [],
        )
        runners = _create_runners(gpu_runner, tests_by_device)
        for runner in runners:
            tests = tests_by_device[runner.device]
            tests_by_device[runner.device] = _remove_tests_without_dependencies(runner, tests, options, journal)
        _run_concurrently(runners, tests_by_device, options, journal)


def _remove_tests_without_dependencies(
    runner: DeviceTestRunner, tests: Sequence[TestTarget], options: RunOptions, journal: Journal
) -> list[TestTarget]:
    """Return those of `tests` whose test-only imports `runner` can satisfy. Add results for the others to `journal`.

    Those results have the status `EMPTY`, as if the test had skipped its cases, so the verdict limits their fraction.
    """
    missing_modules = runner.resolve_dependencies(tests)
    for label, modules in missing_modules.items():
        message = f"The test imports {', '.join(modules)}, which is not installed."
        record = TestResult(label, Status.EMPTY, device=runner.device, message=message)
        journal.add_result(runner.policy.apply_exclusions(record))
    if missing_modules:
        import_counts = Counter(module for modules in missing_modules.values() for module in modules)
        summary = ", ".join(f"{module} ({count})" for module, count in sorted(import_counts.items()))
        note = f"{runner.device.upper()} tests that are untested, because a package that only tests need is missing: "
        runner.run.notes.append(f"{note}{summary}.")
        (options.log_message or partial(print, file=sys.stderr))(f"{note}{summary}.")
    return [test for test in tests if test.label not in missing_modules]


def _run_concurrently(
    runners: Sequence[DeviceTestRunner],
    tests_by_device: Mapping[str, list[TestTarget]],
    options: RunOptions,
    journal: Journal,
) -> None:
    """Run `tests_by_device` with `runners`, which share one scratch directory. Add the results to `journal`."""

    def run_device_tests(runner: DeviceTestRunner) -> None:
        records = _iter_device_results(runner, tests_by_device[runner.device], options.build_tree)
        for record in map(runner.policy.apply_exclusions, records):
            if runner.cancelled.is_set():
                break  # the remaining results only reflect that Bazel was stopped
            journal.add_result(record)
            progress.add_result(record)

    test_count = sum(map(len, tests_by_device.values()))
    with ProgressReporter(test_count, "Tests", options.log_message) as progress, ThreadPoolExecutor() as pool:
        try:
            list(pool.map(run_device_tests, runners))
        finally:
            runners[0].cancelled.set()
            client.stop_bazel(runners[0].scratch_directory / "bazel")
            if options.build_tree:
                client.stop_bazel(options.build_tree.bazel.output_user_root)


def _prepare_scratch_directory(scratch_directory: Path, suite: Suite, installation: Installation) -> None:
    """Create the subdirectories of `scratch_directory`, and link the renamed packages of `suite` to `installation`."""
    for name in (HOME_DIRECTORY, TEMPORARY_DIRECTORY, SUPPLIED_PACKAGES_DIRECTORY):
        (scratch_directory / name).mkdir()
    site_packages = Path(installation.build.location)
    link_renamed_packages(suite.renamed_packages, site_packages, scratch_directory / RENAMED_PACKAGES_DIRECTORY)


def _create_runners(
    gpu_runner: DeviceTestRunner, tests_by_device: Mapping[str, list[TestTarget]]
) -> list[DeviceTestRunner]:
    """Return a runner for each device that has tests in `tests_by_device`. The CPU runner derives from `gpu_runner`."""
    # The runners work concurrently, and each GPU test also occupies a core. CPU tests retain at least half of the jobs.
    total_job_count = gpu_runner.job_count
    gpu_job_count = len(gpu_runner.allocate_gpu_slots()) if tests_by_device["gpu"] else 0
    cpu_job_count = total_job_count - min(gpu_job_count, total_job_count // 2)
    cpu_runner = replace(gpu_runner, device="cpu", job_count=cpu_job_count)
    return [runner for runner in (cpu_runner, gpu_runner) if tests_by_device[runner.device]]


def _iter_device_results(
    runner: DeviceTestRunner, tests: Sequence[TestTarget], build_tree: BuildTree | None
) -> Iterator[TestResult]:
    """Run `tests` with `runner`, first against the installation and then in `build_tree`, and yield their results."""
    if installation_tests := [test for test in tests if not test.build_tree_reason]:
        yield from runner.run_on_installation(installation_tests)
    if build_tree:
        build_tree_tests = [test for test in tests if test.build_tree_reason]
        yield from runner.run_in_build_tree(build_tree_tests, build_tree)


def _schedule_tests(
    suite: Suite, installation: Installation, run: RunResults, options: RunOptions, policy: Policy, journal: Journal
) -> dict[str, list[TestTarget]]:
    """Return the selected tests of `suite` that are to run, by device, in order of decreasing estimated duration.

    A test that `policy` skips, or that cannot run on this node, gets its result in `journal` instead.
    """
    pairs = list_selected_tests(suite, options.selected_keys)
    pairs.sort(key=lambda pair: -options.estimate_duration(*pair))
    has_gpu_tests = any(device == "gpu" for _, device in pairs)
    gpu_problem = _detect_gpu_problem(installation, run) if has_gpu_tests else None

    tests_by_device: dict[str, list[TestTarget]] = {"cpu": [], "gpu": []}
    build_tree_skip_count = 0
    for test, device in pairs:
        exclusion = policy.resolve_exclusion(test.label, device)
        if exclusion and exclusion.expect == "skip":
            status = Status.SKIPPED
            message = "Excluded."
        elif device == "gpu" and gpu_problem:
            status, message = gpu_problem
        elif test.build_tree_reason and not options.build_tree:
            status = Status.SKIPPED
            message = f"The test requires the build tree, because {test.build_tree_reason}."
            build_tree_skip_count += 1
        else:
            tests_by_device[device].append(test)
            continue
        record = TestResult(
            test.label, status, device=device, tested_against=test.tested_against, message=message, exclusion=exclusion
        )
        journal.add_result(record)

    if gpu_problem:
        _, reason = gpu_problem
        run.notes.append(f"GPU tests did not run. {reason}")
    if build_tree_skip_count:
        run.notes.append(
            f"Untested because they require the build tree, which exists only during `eb`: {build_tree_skip_count}."
        )
    return tests_by_device


def _detect_gpu_problem(installation: Installation, run: RunResults) -> tuple[Status, str] | None:
    """Return the status and message for GPU tests if they cannot run on the node of `run`, or None if they can.

    A GPU test also passes without a GPU. Its result is therefore valid only if `installation` detects every GPU that
    the test could be assigned.
    """
    if not run.node.gpus:
        if reason := gpus.get_missing_gpu_reason():
            return Status.NOT_RUN, reason
        return Status.SKIPPED, "This job has no GPU."

    def count_detected_gpus(gpu: gpus.Gpu) -> int:
        env = {**installation.get_environment(), "CUDA_VISIBLE_DEVICES": gpu.id}
        return probe_tensorflow(installation.build.python, env).gpu_count

    with ThreadPoolExecutor(limits.get_core_count()) as pool:
        gpu_counts = list(pool.map(count_detected_gpus, run.node.gpus))
    for gpu, gpu_count in zip(run.node.gpus, gpu_counts, strict=True):
        if not gpu_count:
            message = f"The job has GPU {gpu.id} ({gpu.name}), but the installed TensorFlow does not detect it."
            return Status.NOT_RUN, message
    return None
