"""Parsing test.xml in the formats of absl and GoogleTest."""

import pytest

from ebtf.bazel import cases
from ebtf.core.records import CaseResult, Status


@pytest.fixture
def read_report(tmp_path):
    def read_elements(elements):
        path = tmp_path / "test.xml"
        path.write_text(f"<testsuites><testsuite>{elements}</testsuite></testsuites>")
        return cases.read_cases(path)

    return read_elements


@pytest.mark.parametrize(
    ("attributes", "children", "expected_status", "expected_message"),
    [
        ('status="run"', "", Status.PASSED, ""),
        ('status="notrun"', "", Status.SKIPPED, ""),
        ('status="run" result="skipped"', "", Status.SKIPPED, ""),
        ("", '<skipped message="No GPU"/>', Status.SKIPPED, "No GPU"),
        ("", '<failure message="a.cc:7" type=""/>', Status.FAILED, "Failure: a.cc:7"),
        ("", """<error message="'x'" type="&lt;class 'KeyError'&gt;"/>""", Status.FAILED, "KeyError: 'x'"),
        ("", "<failure>first</failure><error>second</error>", Status.FAILED, "first\nsecond"),
        ("", "<skipped/><error>in tearDown</error>", Status.FAILED, "in tearDown"),
        ("", "<error>http://me:s3cret@proxy</error>", Status.FAILED, "http://***@proxy"),
    ],
)
def test_case_has_status_and_message(read_report, attributes, children, expected_status, expected_message):
    element = f'<testcase classname="__main__.T" name="test_a" time="1.5" {attributes}>{children}</testcase>'
    assert read_report(element) == [CaseResult("T.test_a", expected_status, 1.5, expected_message)]


@pytest.mark.parametrize("name", ["test_session", "test_scope"])
def test_inherited_helper_method_does_not_count_as_passed(read_report, name):
    assert read_report(f'<testcase classname="T" name="{name}"/>') == [CaseResult(f"T.{name}", Status.SKIPPED)]


def test_long_failure_message_retains_start_and_end(read_report):
    (case,) = read_report(f'<testcase classname="T" name="a"><error>start{"x" * 5000}end</error></testcase>')
    assert case.message.startswith("start")
    assert case.message.endswith("end")
    assert len(case.message) < 2100


def test_report_without_cases_is_empty_list(read_report):
    assert read_report("") == []


@pytest.mark.parametrize("elements", ['<testcase name="pkg/a_test" status="run"/>', "<testcase"])
def test_fallback_or_malformed_report_counts_as_missing(read_report, elements):
    assert read_report(elements) is None


def test_oversized_report_counts_as_missing(read_report, monkeypatch):
    monkeypatch.setattr(cases, "MAX_REPORT_BYTES", 10)
    assert read_report('<testcase classname="T" name="a"/>') is None


def test_missing_report_is_none(tmp_path):
    assert cases.read_cases(tmp_path / "test.xml") is None
