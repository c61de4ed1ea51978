"""Distribute a stored suite over the tasks of a Slurm job array, and merge their results."""

import heapq
import math
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.core.installation import Installation
from ebtf.core.records import TestResult
from ebtf.core.results import RunResults
from ebtf.exclusions.store import get_site_directories
from ebtf.report.progress import ProgressReporter
from ebtf.slurm.commands import escape_output_path, get_python_command
from ebtf.slurm.jobs import Job, JobArray
from ebtf.suite.model import Suite, TestTarget
from ebtf.suite.runner.journal import Journal, create_pending_result, open_journal
from ebtf.suite.runner.local import RunOptions, TestKey, list_selected_tests, run_tests_locally
from ebtf.suite.settings import ExecutionSettings
from ebtf.util import logs
from ebtf.util.serialization import decode_json, encode_json, json_keys, report_damaged_file

RESULT_FILE_TIMEOUT = 60.0  # seconds for a finished task's files to become visible through a network file system
MIN_POLL_INTERVAL = 0.5  # seconds
MAX_POLL_INTERVAL = 30.0
POLL_BACKOFF_FACTOR = 1.3
COMPLETION_MARKER = "task-has-results"  # the job script prints it last, if `ebtf test` has written results


@json_keys(settings="settings", skip_patterns="skips", test_costs="tests")
@dataclass(frozen=True)
class TaskSpec:
    """The input of one array task, stored as tasks/INDEX.json."""

    settings: ExecutionSettings
    skip_patterns: list[str]
    test_costs: list[tuple[str, str, float]]  # label, device, estimated seconds


@dataclass(frozen=True)
class _Task:
    """One task of the job array, and the paths of its files."""

    index: int
    tasks_directory: Path
    tests: dict[TestKey, TestTarget]

    @property
    def spec_path(self) -> Path:
        return self.tasks_directory / f"{self.index}.json"

    @property
    def log_path(self) -> Path:
        return self.tasks_directory / f"{self.index}.log"

    @property
    def output_directory(self) -> Path:
        return self.tasks_directory / str(self.index)

    def is_complete(self) -> bool:
        """Return whether the task's final results are visible. A preempted task has a report, but may run again."""
        return (self.output_directory / "report.html").exists() and self.has_completion_marker()

    def has_completion_marker(self) -> bool:
        """Return whether the task's log has COMPLETION_MARKER. Slurm or a site's epilog can append text to it."""
        return self.log_path.exists() and COMPLETION_MARKER.encode() in self.log_path.read_bytes().splitlines()


def partition_tests(durations: Mapping[TestKey, float], task_count: int) -> list[list[TestKey]]:
    """Split the tests in `durations` into at most `task_count` non-empty lists of similar total duration.

    Tests are assigned in order of decreasing duration, each to the list with the lowest total so far.
    """
    partitions: list[list[TestKey]] = [[] for _ in range(min(task_count, len(durations)))]
    load_heap = [(0.0, index) for index in range(len(partitions))]
    for key in sorted(durations, key=lambda key: (-durations[key], key)):
        load, index = load_heap[0]
        partitions[index].append(key)
        heapq.heapreplace(load_heap, (load + durations[key], index))
    return partitions


def run_suite_on_slurm(
    suite: Suite, installation: Installation, run: RunResults, options: RunOptions, job_array: JobArray
) -> None:
    """Run `suite` against `installation` in `job_array` with `options`. Add a result for each selected test to `run`.

    Tests that require the build tree run on this node. `run.output_directory` must be on a shared file system.
    """
    selected_tests = list_selected_tests(suite, options.selected_keys)
    tests = {(test.label, device): test for test, device in selected_tests}
    local_keys = {key for key, test in tests.items() if test.build_tree_reason}
    remote_tests = {key: test for key, test in tests.items() if key not in local_keys}
    with open_journal(run, selected_tests) as journal:
        run_tests_locally(suite, installation, run, replace(options, selected_keys=local_keys), journal)
        tasks_directory = run.output_directory.absolute() / "tasks"
        tasks = _create_tasks(remote_tests, job_array.task_count, suite.settings, options, tasks_directory)
        if tasks:
            job = _submit_job(installation, replace(job_array, task_count=len(tasks)), tasks_directory)
            _collect_job_results(job, tasks, run, options, journal)


def load_task_spec(spec_path: Path, suite: Suite) -> tuple[Suite, RunOptions]:
    """Read the TaskSpec at `spec_path`. Return `suite` with the settings in it, and the task's run options."""
    with report_damaged_file(spec_path, "the tests of a Slurm task"):
        task_spec = decode_json(TaskSpec, spec_path.read_bytes())
    durations = {(label, device): seconds for label, device, seconds in task_spec.test_costs}
    options = RunOptions(
        selected_keys=set(durations), skip_patterns=task_spec.skip_patterns, previous_durations=durations
    )
    return replace(suite, settings=task_spec.settings), options


def _create_tasks(
    tests: Mapping[TestKey, TestTarget],
    max_tasks: int,
    settings: ExecutionSettings,
    options: RunOptions,
    tasks_directory: Path,
) -> list[_Task]:
    """Partition `tests` into up to `max_tasks` tasks, and write the TaskSpec of each one to `tasks_directory`."""
    durations = {(label, device): options.estimate_duration(test, device) for (label, device), test in tests.items()}
    partitions = partition_tests(durations, max_tasks)
    if partitions:
        tasks_directory.mkdir(parents=True)
    tasks = []
    for index, keys in enumerate(partitions):
        task = _Task(index, tasks_directory, {key: tests[key] for key in keys})
        test_costs = [(*key, durations[key]) for key in keys]
        task_spec = TaskSpec(settings, list(options.skip_patterns), test_costs)
        task.spec_path.write_text(encode_json(task_spec))
        tasks.append(task)
    return tasks


def _submit_job(installation: Installation, job_array: JobArray, tasks_directory: Path) -> Job:
    """Submit `job_array`. Each task runs `ebtf test` on `installation`, with its TaskSpec in `tasks_directory`."""
    python_command = get_python_command(EBTF_EXCLUSIONS=":".join(map(str, get_site_directories())))
    test_command = shlex.join([*python_command, "-m", "ebtf", "test", f"--bazel={installation.bazel}"])
    script = f"""#!/bin/sh
task={shlex.quote(str(tasks_directory))}/$SLURM_ARRAY_TASK_ID
rm -rf "$task"  # it exists if the task was requeued
{test_command} --share="$task.json" --output="$task" {shlex.quote(str(installation.prefix))}
exit_code=$?
[ $exit_code -gt 1 ] || echo {COMPLETION_MARKER}
exit $exit_code
"""
    log_pattern = f"{escape_output_path(tasks_directory)}/%a.log"
    return job_array.submit(script, f"--output={log_pattern}", f"--chdir={tasks_directory}")


def _collect_job_results(job: Job, tasks: list[_Task], run: RunResults, options: RunOptions, journal: Journal) -> None:
    """Wait for `job`, and add a result for every test of its `tasks` to `journal`. Cancel `job` on any exit."""
    pending_tasks = list(tasks)
    test_count = sum(len(task.tests) for task in tasks)
    try:
        with ProgressReporter(test_count, f"Slurm job {job.job_id}", options.log_message) as progress:
            for _ in _poll_job(job, pending_tasks):
                for reason in job.pending_reasons:
                    progress.print_once(f"Slurm job {job.job_id} is pending: {reason}")
                for task in [task for task in pending_tasks if task.is_complete()]:
                    pending_tasks.remove(task)
                    for record in _read_task_results(task, job, run):
                        journal.add_result(record)
                        progress.add_result(record)
    finally:
        job.cancel()
        for task in pending_tasks:  # an interrupted task has its completed results in its own journal
            for record in _read_task_results(task, job, run):
                journal.add_result(record)
        for log_path in tasks[0].tasks_directory.glob("*.log"):
            logs.redact_file(log_path)
    if job.blocked_reason:
        run.notes.append(job.blocked_reason)


def _poll_job(job: Job, pending_tasks: list[_Task]) -> Iterator[None]:
    """Yield at increasing intervals, until the caller has emptied `pending_tasks` or `job` has ended.

    If a pending task of an ended job has completed, continue for RESULT_FILE_TIMEOUT.
    """
    interval = MIN_POLL_INTERVAL
    deadline = math.inf
    while pending_tasks and time.monotonic() < deadline:
        time.sleep(interval)
        interval = min(interval * POLL_BACKOFF_FACTOR, MAX_POLL_INTERVAL)
        if deadline == math.inf and not job.is_active():
            interval = MIN_POLL_INTERVAL
            deadline = time.monotonic()
            if any(task.has_completion_marker() for task in pending_tasks):
                deadline += RESULT_FILE_TIMEOUT
        yield


def _read_task_results(task: _Task, job: Job, run: RunResults) -> list[TestResult]:
    """Return a result of `run` for each test of `task` in `job`. A test that the task did not finish did not run."""
    records = {}
    if (task.output_directory / "results.json").exists():
        records = _merge_task_run(run, RunResults.load(task.output_directory))
    if task.log_path.exists():
        reason = logs.read_error_line(task.log_path)
        log_path = str(task.log_path.relative_to(run.output_directory.absolute()))
    else:
        reason = "The task never started."
        log_path = ""
    message = f"Slurm task {job.job_id}_{task.index} produced no result for this test. {reason}"
    for (label, device), test in task.tests.items():
        if (label, device) not in records:
            records[label, device] = replace(create_pending_result(test, device), message=message, log_path=log_path)
    return [records[key] for key in task.tests]


def _merge_task_run(run: RunResults, task_run: RunResults) -> dict[TestKey, TestResult]:
    """Add the node and the notes of `task_run` to `run`. Return its completed results, with log paths for `run`."""
    run.notes += [note for note in task_run.notes if note not in run.notes]
    run.nodes = run.nodes or [run.node]  # the first element is the submitting node
    if task_run.node not in run.nodes[1:]:
        run.nodes.append(task_run.node)
    run.node = task_run.node  # reports describe a node that ran tests
    records = {}
    for record in task_run.records:
        if record.is_pending:
            continue
        log_path = record.log_path
        if log_path:
            log_path = str((task_run.output_directory / log_path).relative_to(run.output_directory.absolute()))
        details = {**record.details, "node": task_run.node.name}
        records[record.key] = replace(record, log_path=log_path, details=details)
    return records
