"""Converting the Build Event Protocol output of `bazel test` to one result for each requested test."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.bazel import evidence
from ebtf.bazel.attempts import Attempt
from ebtf.bazel.build_errors import BuildErrors, get_event_label
from ebtf.core import labels
from ebtf.core.records import INSTALLED, CaseResult, Status, TestResult
from ebtf.util import logs, redaction

MAX_LOGGED_ATTEMPTS = 4
STATUS_BY_BAZEL_STATUS = {
    "PASSED": Status.PASSED,
    "FLAKY": Status.FLAKY,
    "FAILED": Status.FAILED,
    "TIMEOUT": Status.TIMED_OUT,
}


@dataclass(kw_only=True)
class BuildEventParser:
    """Parses the events of one `bazel test`, and stores the logs of failed tests below `output_directory`."""

    output_directory: Path
    device: str
    tested_against: str  # INSTALLED or BUILD_TREE
    console_log: Path  # Bazel's console output: quoted if no event gives a cause, but never used to decide a status
    python_labels: Collection[str] = ()  # the labels of the Python tests

    def iter_results(self, events: Iterable[dict], expected_labels: Sequence[str]) -> Iterator[TestResult]:
        """Yield one result for each of `expected_labels`: when its test finishes, or else after all `events`."""
        pending_labels = dict.fromkeys(expected_labels)
        attempts_by_label: dict[str, list[Attempt]] = defaultdict(list)
        build_errors = BuildErrors(self.console_log)
        for event in events:
            label = get_event_label(event)
            status = STATUS_BY_BAZEL_STATUS.get(event.get("testSummary", {}).get("overallStatus"))
            if "testResult" in event:
                attempts_by_label[label].append(Attempt(event["id"]["testResult"], event["testResult"]))
            elif status and label in pending_labels:
                del pending_labels[label]
                yield self._create_executed_result(label, status, attempts_by_label.pop(label, []))
            else:
                build_errors.add_event(event)
        for label in pending_labels:
            yield self._create_unexecuted_result(label, build_errors)

    def _create_executed_result(self, label: str, bazel_status: Status, attempts: list[Attempt]) -> TestResult:
        """Return the result of the test `label` from its `attempts` and from `bazel_status`, which Bazel reports."""
        attempts = sorted(attempts, key=lambda attempt: attempt.number)
        final_attempts = list({attempt.shard_key: attempt for attempt in attempts}.values())
        record = TestResult(
            label,
            bazel_status,
            device=self.device,
            tested_against=self.tested_against,
            duration_seconds=sum(attempt.duration_ms for attempt in attempts) / 1000,
            cases=[case for attempt in final_attempts for case in attempt.cases or []],
            crashed=any(attempt.has_crashed for attempt in final_attempts),
        )
        # First the failures that Bazel did not detect, then the others, the latest first.
        failed_attempts = [
            attempt for attempt in final_attempts if attempt.has_failed and attempt.is_reported_as_passed
        ]
        failed_attempts += [attempt for attempt in reversed(attempts) if not attempt.is_reported_as_passed]
        if failed_attempts:
            log_text = "\n".join(attempt.read_log() for attempt in failed_attempts[:MAX_LOGGED_ATTEMPTS])
            record = self._attach_log(record, log_text)

        for case in record.cases:
            if case.status is Status.WRONG_INSTALLATION:
                return replace(record, status=Status.WRONG_INSTALLATION, message=case.message, cases=[])
        if any(attempt.is_cached for attempt in final_attempts):
            message = "Bazel returned a cached result instead of running the test."
            return replace(record, status=Status.NOT_RUN, message=message)
        if record.status is Status.TIMED_OUT:
            return replace(record, message=f"Stopped after {failed_attempts[0].duration_ms // 1000} s.")
        if record.status is Status.FAILED:
            return record
        return self._validate_pass(record, final_attempts)

    def _validate_pass(self, record: TestResult, final_attempts: list[Attempt]) -> TestResult:
        """Return the passed `record`, with another status unless `final_attempts` completed and ran a case.

        Bazel checks only that the exit code is 0.
        """
        if any(attempt.has_failed for attempt in final_attempts):
            cause = "it exited prematurely"
            if record.failed_cases:
                first_case = record.failed_cases[0]
                cause = f"{first_case.name} failed: {first_case.message}"
            message = logs.format_single_line(f"The test exited with code 0, but {cause}")
            return replace(record, status=Status.FAILED, message=message)

        logs_without_report = [attempt.read_log() for attempt in final_attempts if attempt.cases is None]
        if logs_without_report and self.tested_against == INSTALLED:  # the test launcher always writes a report
            record = self._attach_log(record, logs_without_report[0])
            message = "The test wrote no report (test.xml), so there is no evidence that it ran."
            return replace(record, status=Status.NOT_RUN, message=message)
        if record.label in self.python_labels:  # in the build tree, where older Python tests write no report
            for log_text in logs_without_report:
                if not evidence.has_python_test_completed(log_text):
                    record = self._attach_log(record, log_text)
                    message = "The test exited with code 0, but unittest did not print OK."
                    return replace(record, status=Status.FAILED, crashed=True, message=message)

        if not all(map(evidence.has_run_no_case, logs_without_report)):
            return record  # a program without a test framework has only its exit code
        if any(case.status is Status.PASSED for case in record.cases):
            return record
        if record.status is Status.FLAKY:
            message = f"The test ran no case when it was retried. First attempt: {record.message}"
            return replace(record, status=Status.FAILED, message=message)
        return replace(record, status=Status.EMPTY, message=_describe_empty_test(record.cases))

    def _create_unexecuted_result(self, label: str, build_errors: BuildErrors) -> TestResult:
        """Return the result of the test `label`, which did not finish, with its own error from `build_errors`."""
        status = Status.NOT_BUILT if build_errors.has_failed(label) else Status.NOT_RUN
        record = TestResult(label, status, device=self.device, tested_against=self.tested_against)
        if error_output := build_errors.get_error_output(label):
            return self._attach_log(record, error_output)
        log_path = str(self.console_log.relative_to(self.output_directory))
        return replace(record, log_path=log_path, message=build_errors.get_fallback_message(label))

    def _attach_log(self, record: TestResult, log_text: str) -> TestResult:
        """Write `log_text` as the log of `record`, and return `record` with that log and its error line."""
        package, name = labels.split_label(record.label)
        relative_path = Path("logs", self.device, package, f"{name}.log")
        log_path = self.output_directory / relative_path
        log_path.parent.mkdir(parents=True, exist_ok=True)
        log_path.write_text(redaction.redact(log_text), encoding="utf-8")
        return replace(record, log_path=str(relative_path), message=logs.read_error_line(log_path))


def _describe_empty_test(skipped_cases: list[CaseResult]) -> str:
    """Return the message for a test with only `skipped_cases`. It lists the reasons, which may be missing packages."""
    if not skipped_cases:
        return "The test found no case to run."
    reasons = sorted({case.message for case in skipped_cases if case.message})
    if not reasons:
        return "Every case was skipped."
    return logs.format_single_line(f"Every case was skipped: {'; '.join(reasons)}")
