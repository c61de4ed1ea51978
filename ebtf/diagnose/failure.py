"""Classify a failed test by how strongly it indicates a defective installation."""

import re
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.labels import is_check
from ebtf.core.records import Status, TestResult
from ebtf.core.results import METADATA_DIRECTORY, RunResults
from ebtf.diagnose.advice import Advice, create_advice, match_signature
from ebtf.diagnose.context import DiagnosisContext
from ebtf.util import logs

MAX_LOG_BYTES = 1 << 17

_CRASH = re.compile(
    r"signal SIG(?!KILL)|^Fatal Python error|Check failed: |^terminate called|Segmentation fault"
    r"|^\*\*\* Received signal",
    re.MULTILINE,
)
_KILLED = re.compile(r"signal SIGKILL")
_LOAD_ERROR = re.compile(r"\b(?:Import|ModuleNotFound)Error\b|undefined symbol|Failed to load the native|dlerror")
# Assertion messages are too varied to list. Every failed assertion is therefore treated as a comparison of values,
# unless it matches one of the two patterns after this one.
_ASSERTION = re.compile(
    r"\b\w*AssertionError\b|^Failure: |: Failure$|[Aa]ssertion failed|Condition x .* did not hold"
    r"|to be true\. Summarized data|had (?:NaN|Inf)"
    r"|values? (?:differ|mismatch)",
    re.MULTILINE,
)
# An expected exception was not raised, a C++ exception was thrown, or a Status was not OK.
_NON_COMPARING_ASSERTION = re.compile(
    r"AssertionError: [\w.]+ not raised(?: by [\w<>]+)?\s*"
    r"|Failure: (?:\S+:\d+|unknown file)\s+(?:C\+\+ exception with|Value of: [\w.()>-]+\.ok\(\)\s+Actual: false"
    r"|Expected equality of these values:\s+\(?(?:::)?\w*(?:::)?(?:Status::OK|OkStatus)\(\))(?s:.*)"
)
# A call of `self.fail` in a test file, with a message that contains no number or comparison operator.
_EXPLICIT_FAILURE = re.compile(
    r'_test\.py", line \d+, in .*\n +self\.fail\(.*\n(?: +[~^]+\n)?(AssertionError: [^\d\n=<>]+)$', re.MULTILINE
)


class Severity(IntEnum):
    """How strongly a test failure indicates a defective installation, in increasing order."""

    HARMLESS = 0  # a known problem of the test or its environment, such as a port that is in use
    UNKNOWN = 1
    COMPARISON = 2  # a computed value differs from the expected value
    CRASH = 3
    BROKEN = 4  # the installation or the node is defective, for example a library does not load


@dataclass(frozen=True)
class FailureAssessment:
    """The severity of a test failure, and advice if a failure signature matches."""

    severity: Severity
    advice: Advice | None = None


def load_diagnosis_context(run: RunResults) -> DiagnosisContext:
    """Return the context of the installation that `run` tested. It has only the version if the metadata is missing."""
    # Results are stored in PREFIX/ebtf/results. That prefix is preferred, since `run.prefix` may no longer exist.
    enclosing_prefix = run.output_directory.resolve().parent.parent
    for prefix in (enclosing_prefix, Path(run.prefix)):
        if (prefix / METADATA_DIRECTORY / "installation.json").is_file():
            try:
                return DiagnosisContext.from_environment(run.build.version, Installation.load(prefix).variables)
            except EbtfError, OSError:
                break
    return DiagnosisContext(tensorflow_version=run.build.version)


def assess_failure(run: RunResults, result: TestResult, context: DiagnosisContext) -> FailureAssessment:
    """Return the most severe assessment of the failed cases of `result` that no exclusion covers.

    The test log is read from `run`. `context` selects the variant of the advice.
    """
    log_text = logs.truncate_lines(run.read_log_excerpt(result, MAX_LOG_BYTES).encode())
    failed_cases = result.unexpected_failed_cases
    assessments = [_assess_message(case.message, log_text, context) for case in failed_cases]
    if not failed_cases or result.crashed:
        assessments.append(_assess_process_exit(result, log_text, context))
    most_severe = max(assessments, key=attrgetter("severity"))

    if is_check(result.label):
        if most_severe.severity < Severity.COMPARISON:
            return FailureAssessment(Severity.COMPARISON, most_severe.advice)
        if most_severe.severity is Severity.CRASH and not result.crashed:
            return FailureAssessment(Severity.BROKEN)  # an audit has no log, and its message states the defect
    return most_severe


def _assess_message(message: str, log_text: str, context: DiagnosisContext) -> FailureAssessment:
    """Assess a failure by its error `message`. `log_text` is the test log."""
    signature_match = match_signature(message, max_start=len(message))
    advice = create_advice(signature_match, context, log_text) if signature_match else None
    defect_advice = advice if advice and not advice.suggested_expect else None
    if defect_advice and defect_advice.signature_id != "wrong-numbers":
        return FailureAssessment(Severity.BROKEN, defect_advice)
    if _LOAD_ERROR.search(message):
        return FailureAssessment(Severity.BROKEN)
    if _is_failed_comparison(message, log_text):
        return FailureAssessment(Severity.COMPARISON, defect_advice)
    return FailureAssessment(Severity.HARMLESS if advice else Severity.UNKNOWN, advice)


def _is_failed_comparison(message: str, log_text: str) -> bool:
    """Return whether `message` reports a failed assertion that may have compared values.

    `log_text` supplies the tracebacks that identify calls of `self.fail`.
    """
    if not _ASSERTION.search(message):
        return False
    assertions = re.split(r"\n(?=Failure: )", message)  # GoogleTest continues after a failure, and can report several
    explicit_failures = _EXPLICIT_FAILURE.findall(log_text)
    return not all(
        _NON_COMPARING_ASSERTION.fullmatch(assertion) or assertion.strip() in explicit_failures
        for assertion in assertions
    )


def _assess_process_exit(result: TestResult, log_text: str, context: DiagnosisContext) -> FailureAssessment:
    """Assess a crash, a timeout or another failure of `result` that no test case reports, using its `log_text`."""
    message_assessment = _assess_message(result.message, log_text, context)
    if message_assessment.severity is Severity.BROKEN:
        return message_assessment
    if result.status is not Status.FAILED:  # never harmless: a hang can be a defect, regardless of the log
        if result.status is Status.TIMED_OUT and _ASSERTION.search(log_text):
            return FailureAssessment(Severity.COMPARISON)
        return FailureAssessment(Severity.UNKNOWN)
    if crash := _CRASH.search(log_text):
        return FailureAssessment(Severity.CRASH, _find_crash_advice(log_text, crash.start(), context))
    # Cases that failed before the process exited are missing from the XML report, and appear only in the log.
    has_failed_assertion = any(_ASSERTION.search(line) for line in log_text.splitlines())
    if has_failed_assertion and message_assessment.severity < Severity.COMPARISON:
        return FailureAssessment(Severity.COMPARISON)
    if _KILLED.search(log_text):  # by another process, such as the OOM killer
        return FailureAssessment(Severity.UNKNOWN)
    if "Traceback (most recent call last)" in log_text:
        return message_assessment
    # A program without a recognizable error message may have failed a comparison of values.
    return FailureAssessment(max(message_assessment.severity, Severity.CRASH))


def _find_crash_advice(log_text: str, crash_offset: int, context: DiagnosisContext) -> Advice | None:
    """Return the advice for the crash at `crash_offset` in `log_text`, or None. Harmless signatures are ignored.

    The signature must start on the line of the crash, but can extend into the stack trace below it.
    """
    crash_text = log_text[crash_offset:]
    first_line = crash_text.partition("\n")[0]
    signature_match = match_signature(crash_text, max_start=len(first_line))
    if not signature_match:
        return None
    advice = create_advice(signature_match, context, log_text)
    return None if advice.suggested_expect else advice
