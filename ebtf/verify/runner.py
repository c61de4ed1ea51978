"""Run the checks in the tested Python, and restart it after a crash or a timeout so that only one check is lost."""

import contextlib
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ebtf.core.records import Status, TestResult
from ebtf.core.worker_process import WorkerProcess, describe_exit_code, start_worker
from ebtf.util.logs import redact_file
from ebtf.util.process import CommandTimeoutError
from ebtf.util.serialization import from_json_value
from ebtf.worker import protocol
from ebtf.worker.verify.events import END, EXIT_CHECK, IMPORT_CHECK, PLAN, START, get_log_filename

LABEL_PREFIX = "//verify/"
# Each crash costs another import of TensorFlow, and after this many failures the verdict is already clear.
MAX_CRASHES = 20
MAX_TIMEOUTS = 3
TRACEBACK_TIMEOUT = 0.5  # seconds for a hung worker to log its traceback after SIGTERM


@dataclass(kw_only=True)
class _WorkerReport:
    """What one worker process reported, and how it exited."""

    planned_checks: list[str] = field(default_factory=list)
    results: dict[str, TestResult] = field(default_factory=dict)
    last_check: str = IMPORT_CHECK  # the last check that started
    is_between_checks: bool = False  # the last event was the end of a check
    exit_code: int | None = None  # None after a timeout

    def add_event(self, event: dict[str, Any]) -> None:
        """Update the report with `event`, which ebtf/worker/verify/events.py describes."""
        self.is_between_checks = event["type"] == END
        if event["type"] == PLAN:
            self.planned_checks = event["names"]
        elif event["type"] == START:
            self.last_check = event["name"]
        elif event["type"] == END:
            fields = {**event["result"], "label": LABEL_PREFIX + event["name"]}
            self.results[event["name"]] = from_json_value(TestResult, fields)


def run_checks(
    python: str, env: Mapping[str, str], output_directory: Path, log_directory: Path, timeout: float
) -> list[TestResult]:
    """Run every check in `python` with `env`, and return a result for each.

    `timeout` is the limit for one check, in seconds. `log_directory` is relative to `output_directory`.
    """
    absolute_log_directory = (output_directory / log_directory).resolve()
    absolute_log_directory.mkdir(parents=True, exist_ok=True)
    for stale_log in absolute_log_directory.glob("*.log"):
        stale_log.unlink()
    results = _run_with_restarts(python, env, absolute_log_directory, timeout)
    return [
        attach_log(result, output_directory, log_directory / get_log_filename(name)) for name, result in results.items()
    ]


def _run_with_restarts(
    python: str, env: Mapping[str, str], log_directory: Path, timeout: float
) -> dict[str, TestResult]:
    """Start workers until every check has a result or too many have failed. Return the results by check name."""
    results: dict[str, TestResult] = {}
    planned_checks: list[str] = []
    crash_count = 0
    timeout_count = 0
    while crash_count < MAX_CRASHES and timeout_count < MAX_TIMEOUTS:
        report = _run_remaining_checks(python, env, log_directory, timeout, list(results))
        planned_checks = report.planned_checks or planned_checks
        results.update(report.results)

        name = report.last_check
        label = LABEL_PREFIX + name
        if name == EXIT_CHECK and report.exit_code == 0:
            results[name] = TestResult(label=label, status=Status.PASSED)
        elif report.exit_code is None:
            timeout_count += 1
            results[name] = TestResult(label=label, status=Status.TIMED_OUT, message=f"timed out after {timeout:g} s")
        elif report.exit_code != 0 or not report.is_between_checks:
            crash_count += 1
            message = describe_exit_code(report.exit_code)
            results[name] = TestResult(label=label, status=Status.FAILED, message=message, crashed=True)
        if name in (IMPORT_CHECK, EXIT_CHECK):
            break

    message = "not started, because too many earlier checks crashed or timed out"
    for name in planned_checks:
        results.setdefault(name, TestResult(label=LABEL_PREFIX + name, status=Status.NOT_RUN, message=message))
    return results


def _run_remaining_checks(
    python: str, env: Mapping[str, str], log_directory: Path, timeout: float, finished_checks: list[str]
) -> _WorkerReport:
    """Run the checks other than `finished_checks` in one worker process, and return its report."""
    report = _WorkerReport()
    import_log = log_directory / get_log_filename(IMPORT_CHECK)
    with contextlib.ExitStack() as stack:
        temporary_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="ebtf-verify-"))
        worker_env = {**env, "TMPDIR": temporary_directory}
        worker = stack.enter_context(start_worker(python, "verify.run_checks", env=worker_env, log_path=import_log))
        worker.send_request({"log_directory": log_directory, "finished_checks": finished_checks}, is_last=True)
        try:
            while message := worker.read_message(timeout):
                if message.kind == protocol.EVENT:
                    report.add_event(message.payload)
            report.exit_code = worker.process.returncode
        except CommandTimeoutError:
            _terminate_worker(worker)
    return report


def _terminate_worker(worker: WorkerProcess) -> None:
    """Send SIGTERM to `worker`, which makes it log the traceback of every thread."""
    worker.process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        worker.process.wait(TRACEBACK_TIMEOUT)


def attach_log(result: TestResult, output_directory: Path, log_path: Path) -> TestResult:
    """Redact the log at `log_path`, relative to `output_directory`, and return `result` with that path.

    An empty log is deleted instead.
    """
    absolute_path = output_directory / log_path
    if not absolute_path.exists() or absolute_path.stat().st_size == 0:
        absolute_path.unlink(missing_ok=True)
        return result
    redact_file(absolute_path)
    return replace(result, log_path=str(log_path))
