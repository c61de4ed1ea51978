"""Counts and text fragments that all report formats share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ebtf.core import labels
from ebtf.core.records import NON_TEST_METHODS, AppliedExclusion, CaseResult, Outcome, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.core.verdict import are_inconclusive
from ebtf.host.node import Node
from ebtf.util import logs

MAX_BYTES_PER_LOG = 48_000

# Displayed in place of a status whose meaning an exclusion changes.
EXPECTED_FAILURE_TEXT = "expected failure"
UNEXPECTED_PASS_TEXT = "passed unexpectedly"
IGNORED_FAILURE_TEXT = "untested (failure ignored)"  # the test failed, but a `skip` exclusion applies to it


def format_outcome(outcome: Outcome) -> str:
    """Return the displayed name of `outcome`. For an expected failure it differs from the stored value."""
    return EXPECTED_FAILURE_TEXT if outcome is Outcome.EXPECTED_FAILURE else outcome.value


def format_status(record: TestResult) -> str:
    """Return the status of `record` for display, taking its exclusion into account."""
    if record.passes_unexpectedly:
        return UNEXPECTED_PASS_TEXT
    if record.outcome is Outcome.EXPECTED_FAILURE:
        return EXPECTED_FAILURE_TEXT
    if record.outcome is Outcome.UNTESTED and record.status not in (Status.SKIPPED, Status.EMPTY):
        return IGNORED_FAILURE_TEXT
    return record.status.value


def format_verdict(run: RunResults) -> str:
    """Return the verdict of `run` in one line, such as "PASSED: 3 passed, 1 expected failure"."""
    return f"{get_verdict_name([run]).upper()}: {format_verdict_details(run)}"


def get_verdict_name(runs: Sequence[RunResults]) -> str:
    """Return "passed", "failed" or "inconclusive" for `runs` as a whole."""
    if are_inconclusive(run.verdict for run in runs):
        return "inconclusive"
    return "passed" if all(run.verdict.passed for run in runs) else "failed"


def format_verdict_details(run: RunResults) -> str:
    """Return the outcome counts of `run`, preceded by the verdict's missing evidence reason if it has one."""
    counts_text = _format_outcome_counts(run)
    reason = run.verdict.missing_evidence_reason
    if not reason:
        return counts_text
    return f"{reason} ({counts_text})" if counts_text else reason


def format_failure_summary(run: RunResults) -> str:
    """Return one line with the first failure of `run` and the number of others, or why `run` fails without one."""
    if not (failures := run.failures):
        return format_verdict_details(run)
    first_failure = min(failures, key=lambda record: record.is_pending)
    others_text = f" and {len(failures) - 1:,} more" if len(failures) > 1 else ""
    return f"{first_failure.label}{others_text}: {get_reason(first_failure) or first_failure.status.value}"


def _format_outcome_counts(run: RunResults) -> str:
    """Return the non-zero outcome counts of `run`, such as "3 passed, 2 expected failures"."""
    counts = run.outcome_counts.copy()
    # Tests that an interrupted run never started fail the run. They are counted separately: there is nothing to debug.
    pending_count = sum(record.is_pending for record in run.failures)
    counts[Outcome.FAILED] -= pending_count

    parts = []
    for outcome in Outcome:
        if count := counts[outcome]:
            plural_suffix = "s" if outcome is Outcome.EXPECTED_FAILURE and count > 1 else ""
            parts.append(f"{count:,} {format_outcome(outcome)}{plural_suffix}")
    if pending_count:
        parts.append(f"{pending_count:,} {Status.NOT_RUN.value}")
    return ", ".join(parts)


def format_node_type(node: Node) -> str:
    """Return the CPU and GPU types of `node`, such as "zen3 + 4 x A100"."""
    cpu_type = node.microarchitecture or node.arch
    gpu_counts = Counter(gpu.name or "GPU" for gpu in node.gpus)
    gpu_types = [f"{count} x {name}" for name, count in gpu_counts.items()]
    return " + ".join([cpu_type, *gpu_types])


def get_run_headings(runs: Sequence[RunResults]) -> list[str]:
    """Return a unique heading for each of `runs`: the node type, plus whatever else tells the runs apart."""
    has_several_subjects = len({run.subject for run in runs}) > 1
    has_several_commands = len({run.command for run in runs} - {""}) > 1
    names = []
    for run in runs:
        parts = [format_node_type(run.node)]
        if has_several_subjects:
            parts = [run.build.module, *parts] if run.build.module else [*parts, run.build.version]
        if has_several_commands and run.command:
            parts.append(run.command)
        names.append(", ".join(parts))

    headings = []
    for run_number, name in enumerate(names, start=1):
        is_ambiguous = names.count(name) > 1
        headings.append(f"{name} (run {run_number})" if is_ambiguous else name)
    return headings


def format_duration(seconds: float) -> str:
    """Return `seconds` as text, such as "1.5 s", "2 min 3 s" or "1 h 4 min"."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {remaining_seconds} s"
    hours, remaining_minutes = divmod(minutes, 60)
    return f"{hours} h {remaining_minutes} min"


def format_sentence(text: str) -> str:
    """Return `text` with a capital first letter and a full stop."""
    return f"{text[:1].upper()}{text[1:]}."


def format_exclusion(exclusion: AppliedExclusion) -> str:
    """Return `exclusion` as "[ID] REASON"."""
    return f"[{exclusion.id}] {exclusion.reason}"


def count_outcomes_by_group(run: RunResults) -> dict[tuple[str, str], Counter[Outcome]]:
    """Return the outcome counts of `run` for each `(device, tested_against)` pair, sorted by pair.

    Tests that an interrupted run did not finish are not counted.
    """
    counts: dict[tuple[str, str], Counter[Outcome]] = defaultdict(Counter)
    for record in run.records:
        counts[record.device, record.tested_against][record.outcome] += not record.is_pending
    return dict(sorted(counts.items()))


def format_case_summary(run: RunResults, max_skip_reasons: int = 3) -> list[str]:
    """Return lines with the test case counts and the op coverage of `run`.

    The `max_skip_reasons` most frequent reasons for skipped cases get one line each.
    """
    coverage_lines = [record.details["coverage"] for record in run.records if "coverage" in record.details][:1]
    cases = _list_test_cases(run)
    if not cases:
        return coverage_lines

    status_counts = Counter(case.status for case in cases)
    count_texts = [f"{status_counts[status]:,} {status.value}" for status in Status if status_counts[status]]
    lines = [f"Cases: {', '.join(count_texts)}"]

    skipped_cases = [case for case in cases if case.status is Status.SKIPPED]
    reason_counts = Counter(case.message or "no reason given" for case in skipped_cases).most_common()
    for reason, count in reason_counts[:max_skip_reasons]:
        lines.append(f"  {count:,} skipped: {logs.format_single_line(reason)}")
    if unlisted_count := sum(count for _, count in reason_counts[max_skip_reasons:]):
        lines.append(f"  {unlisted_count:,} skipped for other reasons")
    return lines + coverage_lines


def _list_test_cases(run: RunResults) -> list[CaseResult]:
    """Return the cases of TensorFlow's tests in `run`, without verification checks and inherited helper methods."""
    tests = [record for record in run.records if not labels.is_check(record.label)]
    cases = [case for test in tests for case in test.cases]
    return [case for case in cases if case.name.rpartition(".")[2] not in NON_TEST_METHODS]


def get_reason(record: TestResult) -> str:
    """Return the one-line error message or skip reason of `record`, or "" if it has none."""
    messages = [record.message, *(case.message for case in record.failed_cases)]
    unexpected_cases = record.unexpected_failed_cases
    if unexpected_cases and unexpected_cases != record.failed_cases:
        # The first error in the log may belong to a case that is expected to fail.
        messages.insert(0, unexpected_cases[0].message)
    if record.status is Status.SKIPPED and record.exclusion:
        messages.append(record.exclusion.reason)
    first_message = next(filter(None, messages), "")
    return logs.format_single_line(first_message)


def group_by_reason(records: Iterable[TestResult]) -> list[tuple[str, list[TestResult]]]:
    """Group `records` by `get_reason`. Return `(reason, records)` pairs, the largest group first."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record.key):
        groups[get_reason(record)].append(record)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def get_log_size_limit(runs: Sequence[RunResults], total_bytes: int) -> int:
    """Return the maximum size of one log excerpt, such that all failure logs of `runs` fit in `total_bytes`."""
    log_count = 0
    for run in runs:
        counts = run.outcome_counts
        log_count += counts[Outcome.FAILED] + counts[Outcome.EXPECTED_FAILURE]
    return min(MAX_BYTES_PER_LOG, total_bytes // max(log_count, 1))
