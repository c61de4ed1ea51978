"""The text that `ebtf.report.console` prints for one run and for several."""

import re

import pytest

from ebtf.core.records import AppliedExclusion, Status, TestResult
from ebtf.report.console import format_comparison, format_run


@pytest.fixture
def changed_run_text(make_run):
    """The report of a run that is compared with a previous run, with one test for each kind of change."""

    def create_run(**statuses):
        return make_run(*(TestResult(f"//a:{name}", Status[status]) for name, status in statuses.items()))

    previous_run = create_run(regressed="PASSED", fixed="FAILED", same="FAILED", omitted="FAILED", skipped="FAILED")
    run = create_run(regressed="TIMED_OUT", fixed="PASSED", same="FAILED", new="FAILED", skipped="SKIPPED")
    return format_run(run, previous_run)


def get_section_lines(text, title):
    """Return the lines of the only section of `text` whose heading starts with `title`, without the heading."""
    (section,) = [section for section in text.split("\n\n") if section.startswith(title)]
    return section.splitlines()[1:]


def test_format_run_starts_with_verdict(mixed_status_run):
    first_line = format_run(mixed_status_run).splitlines()[0]
    assert first_line == "FAILED: 3 passed, 6 failed, 1 expected failure, 2 untested"


def test_format_run_counts_outcomes_by_device_and_tested_against(mixed_status_run):
    assert (
        "device  tested against  passed  failed  expected failure  untested\n"
        "cpu     installed       2       6       1                 2\n"
        "gpu     build tree      1       0       0                 0\n"
    ) in format_run(mixed_status_run)


def test_format_run_with_two_expected_failures_uses_plural(make_run):
    exclusion = AppliedExclusion("known", "fail", "Known defect.")
    failures = [TestResult(f"//a:{name}", Status.FAILED, exclusion=exclusion) for name in ("first", "second")]
    text = format_run(make_run(TestResult("//a:passed", Status.PASSED), *failures))
    assert text.splitlines()[0] == "PASSED: 1 passed, 2 expected failures"


@pytest.mark.parametrize(
    "status", [Status.FAILED, Status.TIMED_OUT, Status.NOT_BUILT, Status.NOT_RUN, Status.WRONG_INSTALLATION]
)
def test_format_run_lists_failure_under_its_status(mixed_status_run, status):
    lines = get_section_lines(format_run(mixed_status_run), f"{status.value.capitalize()} (")
    assert f"  why {status.name}\n    //a:{status.name.lower()}" in "\n".join(lines)


@pytest.mark.parametrize(
    ("title", "expected_start"),
    [
        ("Flaky", "  //a:flaky"),
        ("Untested: ran no test case", "  //a:empty"),
        ("Expected failures", "  //a:expected_failure  [known] Needs"),
        ("Passed, although an exclusion expects a failure", "  //a:unexpected_pass (gpu, build tree)"),
    ],
)
def test_format_run_lists_notable_result_in_its_section(mixed_status_run, title, expected_start):
    (line,) = get_section_lines(format_run(mixed_status_run), title)
    assert line.startswith(expected_start)


def test_format_run_lists_failure_with_skip_exclusion_as_untested(make_run):
    record = TestResult("//a:b", Status.FAILED, exclusion=AppliedExclusion("known", "skip", "Hangs."))
    lines = get_section_lines(format_run(make_run(record)), "Untested: failed, but a skip exclusion applies")
    assert lines == ["  //a:b  [known] Hangs."]


def test_format_run_includes_notes(mixed_status_run):
    assert "Note: GPU tests did not run." in format_run(mixed_status_run)


def test_format_run_includes_absolute_log_path(mixed_status_run):
    assert str(mixed_status_run.output_directory / "log") in format_run(mixed_status_run)


def test_format_run_omits_passed_tests(mixed_status_run):
    assert "//a:passed" not in format_run(mixed_status_run)


@pytest.mark.parametrize(
    "format_text", [format_run, lambda run: format_comparison([run, run])], ids=["run", "comparison"]
)
def test_console_text_has_no_control_characters_or_secrets(mixed_status_run, format_text):
    text = format_text(mixed_status_run)
    assert text.replace("\n", "").isprintable()
    assert "@proxy" in text
    assert "s3cret" not in text


def test_format_run_with_many_failures_prints_message_once_and_one_line_per_test(make_run):
    indexes = range(300)
    run = make_run(*(TestResult(f"//a:t{i}", Status.FAILED, message="no numpy", log_path=f"{i}.log") for i in indexes))
    lines = format_run(run).splitlines()
    assert sum("no numpy" in line for line in lines) == 1
    assert set(lines) >= {f"    //a:t{i}  {run.output_directory}/{i}.log" for i in indexes}
    assert lines[0] == lines[-1] == "FAILED: 300 failed"


def test_format_run_with_long_output_prints_failures_last(make_run):
    empty_tests = [TestResult(f"//a:t{index}", Status.EMPTY) for index in range(100)]
    run = make_run(TestResult("//a:failed", Status.FAILED), *empty_tests)
    assert "    //a:failed" in format_run(run).splitlines()[-10:]


def test_format_run_without_evidence_gives_reason(make_run):
    run = make_run(TestResult("//a:b", Status.EMPTY))
    assert format_run(run).splitlines()[0] == "FAILED: nothing was tested (1 untested)"


@pytest.mark.parametrize(
    ("title", "expected_lines"),
    [
        ("Newly failing", ["  //a:regressed", "  //a:new  previously untested"]),
        ("Newly passing", ["  //a:fixed"]),
        ("No longer run", ["  //a:skipped"]),
    ],
)
def test_format_run_with_previous_run_lists_only_changed_tests(changed_run_text, title, expected_lines):
    assert get_section_lines(changed_run_text, title) == expected_lines


def test_format_run_with_previous_run_of_same_version_ignores_omitted_tests(changed_run_text):
    assert "//a:omitted" not in changed_run_text


def test_format_comparison_lists_differing_tests_by_node_type(make_run):
    unchanged_result = TestResult("//a:same", Status.PASSED)
    runs = [
        make_run(unchanged_result, TestResult("//a:lu", Status.PASSED)),
        make_run(unchanged_result, TestResult("//a:lu", Status.FAILED), cpu="power9"),
        make_run(unchanged_result),
    ]
    text = format_comparison(runs)
    assert re.search(r"zen3 \(run 1\) +power9 +zen3 \(run 3\)\n//a:lu +cpu +passed +failed +-\n", text)
    assert "//a:same" not in text


def create_pending_result(label):
    return TestResult(label, Status.NOT_RUN, details={"pending": True})


def test_finished_run_lists_only_real_changes_since_interrupted_run(make_run):
    previous_run = make_run(
        TestResult("//a:fixed", Status.FAILED), *map(create_pending_result, ["//a:good", "//a:bad", "//a:pending"])
    )
    run = make_run(
        TestResult("//a:fixed", Status.PASSED),
        TestResult("//a:good", Status.PASSED),
        TestResult("//a:bad", Status.FAILED),
        create_pending_result("//a:pending"),
    )
    text = format_run(run, previous_run)
    assert re.search(r"Newly failing .* \(1\):\n  //a:bad  previously untested\n", text)
    assert re.search(r"Newly passing .* \(1\):\n  //a:fixed$", text)


def test_outcome_table_does_not_count_pending_tests_as_failed(make_run):
    text = format_run(make_run(TestResult("//a:good", Status.PASSED), create_pending_result("//a:pending")))
    assert re.search(r"cpu +installed +1 +0 +0 +0\n", text)
