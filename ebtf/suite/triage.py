"""Group the failures of a run by cause, and propose the narrowest exclusion for each group that may have one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ebtf.core import labels
from ebtf.core.records import EXCLUDABLE_STATUSES, Outcome, Status, TestResult
from ebtf.core.results import RunResults
from ebtf.core.versions import parse_version
from ebtf.diagnose.advice import Advice
from ebtf.diagnose.failure import FailureAssessment, Severity, assess_failure, load_diagnosis_context
from ebtf.exclusions import Entry, Policy
from ebtf.exclusions.nearby import find_closest_version_entry
from ebtf.report import summary
from ebtf.util.serialization import json_keys

# tf.data prefetches one element for each core, and some tests assume that there are at most MANY_CORES cores.
MANY_CORES = 48
FEW_CORES = 8
DATA_SERVICE_TESTS = "//tensorflow/python/data/experimental/kernel_tests/service/..."
DATA_SERVICE_LINK = "https://github.com/tensorflow/tensorflow/issues/56840"

# Values of FailureGroup.kind, in addition to the statuses TIMED_OUT and NOT_BUILT. They appear in --json output.
FLAKY = "flaky"
ALWAYS_FAILS = "always fails"
FAILS_ON_MANY_CORES = "fails only on many cores"
NOT_RERUN = "failed, and was not rerun"
OUT_OF_MEMORY = "out of memory"
MISSING_PACKAGE = "missing Python package"
UNTESTED = "was not tested"
KIND_BY_SIGNATURE_ID = {
    "python-package": MISSING_PACKAGE,
    "no-pkg-resources": MISSING_PACKAGE,
    "test-memory": OUT_OF_MEMORY,
}
EXPECT_BY_KIND = {
    FLAKY: "flaky",
    ALWAYS_FAILS: "fail",
    NOT_RERUN: "fail",
    OUT_OF_MEMORY: "skip",
    Status.TIMED_OUT.value: "skip",
    Status.NOT_BUILT.value: "skip",
}

# Values of FailureGroup.decision.
SAFE = "safe"  # --accept adds the entries
NEEDS_REASON = "needs a reason"  # --accept adds them only together with --reason
REFUSED = "refused"  # no entry is proposed
REFUSAL_MESSAGES = {
    Severity.COMPARISON: (
        "An assertion found different values, which may be a defect of this build: such tests have exposed incorrect "
        "arithmetic on AVX-512, Arm and POWER. Run `ebtf verify`, and search for a patch."
    ),
    Severity.CRASH: "The test crashed, or failed without an error message. User programs may fail in the same way.",
    Severity.BROKEN: "The fault is in the installation or the node, not in the test.",
}

type _Attempt = tuple[RunResults, TestResult]

# Addresses, paths and numbers: they differ between error messages that have the same cause.
_VARIABLE_TEXT = re.compile(r"0x[\da-f]+|/[^\s'\"]+|\d+")


@json_keys(
    kind="kind",
    message="message",
    decision="decision",
    records="records",
    advice="advice",
    numerical="numerical",
    diagnosis="diagnosis",
    entries="entries",
    known_from="known_from",
)
@dataclass(kw_only=True)
class FailureGroup:
    """Failures with the same cause, and the exclusion entries that are proposed for them."""

    kind: str
    message: str  # the error line of the first failure
    decision: str
    records: list[TestResult] = field(default_factory=list)
    advice: str = ""  # the explanation of a REFUSED decision, and the effect of the core count if that was tested
    numerical: bool = False  # whether an assertion compared values
    diagnosis: Advice | None = None
    entries: list[Entry] = field(default_factory=list)
    known_from: str = ""  # the entry for another TensorFlow version from which `entries` are derived


def group_failures(run: RunResults, reruns: Sequence[RunResults], entries: Sequence[Entry]) -> list[FailureGroup]:
    """Return the failures of `run`, grouped by cause.

    `reruns` holds further attempts of the failed tests. `entries` holds the exclusions of all TensorFlow versions.
    """
    context = load_diagnosis_context(run)
    rerun_attempts = defaultdict(list)
    for rerun in reruns:
        for record in rerun.records:
            if record.status is not Status.SKIPPED:
                rerun_attempts[record.key].append((rerun, record))

    groups: dict[tuple, FailureGroup] = {}
    for record in run.failures:
        full_attempts, limited_attempts = _split_by_core_count(rerun_attempts[record.key])
        passes_on_few_cores = {attempt.outcome for _, attempt in limited_attempts} == {Outcome.PASSED}
        attempts_with_run = [(run, record), *full_attempts, *([] if passes_on_few_cores else limited_attempts)]
        assessments = [
            assess_failure(attempt_run, attempt, context)
            for attempt_run, attempt in attempts_with_run
            if attempt.outcome is Outcome.FAILED
        ]
        worst_assessment = max(assessments, key=lambda assessment: assessment.severity)
        attempts = [attempt for _, attempt in attempts_with_run]
        closest_entry = find_closest_version_entry(entries, run, record)
        if passes_on_few_cores:
            new_group = _create_many_cores_group(run, attempts, worst_assessment)
        else:
            new_group = _create_group(run, attempts, worst_assessment, closest_entry)
            if limited_attempts and new_group.kind != FLAKY:
                new_group.advice = f"It also fails on {FEW_CORES} cores. {new_group.advice}".strip()
        normalized_message = _VARIABLE_TEXT.sub("", new_group.message)
        group_key = (new_group.kind, new_group.decision, new_group.known_from, normalized_message)
        group = groups.setdefault(group_key, new_group)
        if group is not new_group:
            group.records.append(record)
            _merge_entries(group.entries, new_group.entries)
    return sorted(groups.values(), key=lambda group: (group.kind, -len(group.records)))


def find_obsolete_entries(run: RunResults, policy: Policy) -> list[Entry]:
    """Return the entries of `policy` that expect a failure, although all of their targets passed in `run`."""
    statuses_by_entry: dict[Entry, set[Status]] = defaultdict(set)
    for record in run.records:
        for entry in policy.get_effective_entries(record.label, record.device):
            statuses_by_entry[entry].add(record.status)
    tested_patterns = {pattern for record in run.records for pattern in policy.get_matching_patterns(record.label)}
    return [
        entry
        for entry, statuses in statuses_by_entry.items()
        if entry.expect == "fail" and statuses == {Status.PASSED} and tested_patterns.issuperset(entry.targets)
    ]


def find_uncovered_failures(group: FailureGroup, run: RunResults, entries: Sequence[Entry]) -> list[TestResult]:
    """Return the failures in `group` that would still fail `run` if the exclusions were `entries`."""
    uncovered_failures = []
    for record in group.records:
        policy = Policy.from_entries(entries, run.build, run.get_node(record))
        evaluated = policy.apply_exclusions(record)
        is_retried = evaluated.exclusion is not None and evaluated.exclusion.expect == "flaky"
        if evaluated.outcome is Outcome.FAILED and not is_retried:
            uncovered_failures.append(record)
    return uncovered_failures


def _split_by_core_count(attempts: list[_Attempt]) -> tuple[list[_Attempt], list[_Attempt]]:
    """Return the rerun `attempts` of one test that used all cores, and those that were limited to `FEW_CORES`."""
    max_core_count = max((rerun.node.core_count for rerun, _ in attempts), default=0)
    full_attempts = [(rerun, record) for rerun, record in attempts if rerun.node.core_count == max_core_count]
    limited_attempts = [(rerun, record) for rerun, record in attempts if rerun.node.core_count < max_core_count]
    return full_attempts, limited_attempts


def _create_many_cores_group(
    run: RunResults, attempts: list[TestResult], assessment: FailureAssessment
) -> FailureGroup:
    """Return a group for a test of `run` that failed in all `attempts`, with `assessment`, and passed on `FEW_CORES`.

    A race condition can also give wrong values only on many cores. A failed comparison therefore gets an entry only
    in a tf.data service test, whose expected values depend on the number of prefetched elements.
    """
    is_data_service_test = labels.matches_pattern(DATA_SERVICE_TESTS, attempts[0].label)
    if is_data_service_test and assessment.severity is Severity.COMPARISON:
        assessment = FailureAssessment(Severity.UNKNOWN)
    group = _create_group(run, attempts, assessment, None)
    group.kind = FAILS_ON_MANY_CORES
    evidence = f"It fails on more than {MANY_CORES} cores and passes on {FEW_CORES}, so the core count decides."
    if is_data_service_test:
        evidence += " tf.data prefetches one element for each core, which can be more than the test allows for."
    group.advice = f"{evidence} {group.advice}".strip()
    for entry in group.entries:
        entry.when["cores"] = [f">{MANY_CORES}"]
        entry.reason = evidence
        entry.link = DATA_SERVICE_LINK if is_data_service_test else entry.link
    return group


def _create_group(
    run: RunResults,
    attempts: list[TestResult],
    assessment: FailureAssessment,
    closest_entry: tuple[Entry, Entry] | None,
) -> FailureGroup:
    """Return a group for one test of `run`, given its `attempts` and the `assessment` of its most severe failure.

    `closest_entry` is a matching entry for another TensorFlow version, and that entry adapted to this version.
    """
    record = attempts[0]
    severity = assessment.severity
    group = FailureGroup(
        kind=_classify_failure(attempts, assessment),
        message=summary.get_reason(record),
        decision=REFUSED,
        records=[record],
        numerical=severity is Severity.COMPARISON,
        diagnosis=assessment.advice,
    )
    is_known_case = closest_entry is not None and bool(closest_entry[0].cases) and severity <= Severity.COMPARISON
    if group.kind == UNTESTED:
        group.advice = "Exclusions do not apply to this status. Fix the cause, and run the test again."
        return group
    if severity in REFUSAL_MESSAGES and not is_known_case:
        group.advice = REFUSAL_MESSAGES[severity]
        return group

    group.decision = SAFE if is_known_case or severity is Severity.HARMLESS else NEEDS_REASON
    if closest_entry:
        original_entry, adapted_entry = closest_entry
        group.entries = [adapted_entry]
        group.known_from = str(original_entry)
    else:
        group.entries = [_propose_entry(run, attempts, group)]
    return group


def _classify_failure(attempts: list[TestResult], assessment: FailureAssessment) -> str:
    """Return the FailureGroup.kind of a test, given its `attempts` in order and the `assessment` of its failure."""
    record, *reruns = attempts
    if record.status not in EXCLUDABLE_STATUSES:
        return UNTESTED
    if record.status is Status.NOT_BUILT:
        return record.status.value
    has_passed_rerun = any(rerun.outcome is Outcome.PASSED for rerun in reruns)
    if has_passed_rerun and assessment.severity is not Severity.BROKEN:
        return FLAKY
    if assessment.advice and assessment.advice.signature_id in KIND_BY_SIGNATURE_ID:
        return KIND_BY_SIGNATURE_ID[assessment.advice.signature_id]
    if record.status is Status.TIMED_OUT:
        return record.status.value
    has_failed_rerun = any(rerun.status is Status.FAILED for rerun in reruns)
    return ALWAYS_FAILS if has_failed_rerun else NOT_RERUN


def _propose_entry(run: RunResults, attempts: list[TestResult], group: FailureGroup) -> Entry:
    """Return an entry for the test of `attempts` in `group`, for only the version, architecture and device in `run`."""
    record = attempts[0]
    node = run.get_node(record)
    diagnosis = group.diagnosis

    expect = EXPECT_BY_KIND[group.kind]
    if diagnosis and diagnosis.suggested_expect == "flaky" and group.kind == NOT_RERUN:
        expect = "flaky"
    cases = []
    only_cases_failed = all(attempt.status is Status.FAILED and not attempt.crashed for attempt in attempts)
    if expect == "fail" and only_cases_failed:
        cases = sorted({case.name for attempt in attempts for case in attempt.unexpected_failed_cases})

    version = ".".join(map(str, parse_version(run.build.version)))
    conditions: dict[str, object] = {"tensorflow": version, "device": record.device}
    if node.is_root_user and "Permission" in group.message:
        conditions["root"] = True

    if diagnosis:
        explanation = {"reason": diagnosis.cause, "link": diagnosis.link}
    else:
        cpu_name = node.microarchitecture or node.arch
        explanation = {"reason": f"{group.kind.capitalize()} on {cpu_name}: {group.message}"}
    return Entry.create([record.label], arch=node.arch, expect=expect, cases=cases, when=conditions, **explanation)


def _merge_entries(entries: list[Entry], new_entries: list[Entry]) -> None:
    """Add `new_entries` to `entries`. Entries with the same effect are merged by combining their targets."""
    for new_entry in new_entries:
        effect = (new_entry.arch, new_entry.expect, new_entry.cases, new_entry.when)
        for entry in entries:
            if (entry.arch, entry.expect, entry.cases, entry.when) == effect:
                entry.targets += new_entry.targets
                break
        else:
            entries.append(new_entry)
