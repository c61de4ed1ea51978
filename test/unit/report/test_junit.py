"""The JUnit XML report."""

from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.report import junit


def render_and_parse(*runs):
    """Return the root element of the JUnit document of `runs`."""
    return ElementTree.fromstring(junit.render_document(runs).encode())


def test_render_document_maps_each_status_to_its_element(mixed_status_run):
    test_cases = render_and_parse(mixed_status_run).iter("testcase")
    tags = {test_case.get("name").removesuffix(" [cpu]"): test_case[0].tag for test_case in test_cases}
    assert tags == {
        **dict.fromkeys(["passed", "flaky", "unexpected_pass [gpu]"], "system-out"),
        **dict.fromkeys(["failed", "untrusted_text"], "failure"),
        **dict.fromkeys(["timed_out", "not_built", "not_run", "wrong_installation"], "error"),
        **dict.fromkeys(["empty", "skipped", "expected_failure"], "skipped"),
    }


def test_render_document_sets_totals(mixed_status_run):
    root = render_and_parse(mixed_status_run)
    assert [root.get(attribute) for attribute in ("tests", "failures", "errors")] == ["12", "2", "4"]


def test_render_document_includes_log_of_failure(mixed_status_run):
    failure = render_and_parse(mixed_status_run).find(".//testcase[@name='untrusted_text [cpu]']/failure")
    assert "start of log <script>" in failure.text


def test_render_document_gives_reason_of_expected_failure(mixed_status_run):
    skipped = render_and_parse(mixed_status_run).find(".//testcase[@name='expected_failure [cpu]']/skipped")
    assert skipped.get("message").startswith("expected failure: Needs AVX-512.")


def test_render_document_uses_unique_name_per_device_and_run(make_run):
    run = make_run(TestResult("//a:b", Status.PASSED), TestResult("//a:b", Status.PASSED, device="gpu"))
    names = {test_case.get("name") for test_case in render_and_parse(run, run).iter("testcase")}
    assert len(names) == 4


@settings(derandomize=True, deadline=None, database=None)
@given(statuses=st.lists(st.sampled_from(Status), max_size=4), text=st.text(st.characters()))
def test_render_document_with_any_text_agrees_with_verdict(statuses, text):
    records = [TestResult("//a:b", status, message=text) for status in statuses]
    run = RunResults(BuildInfo(text), Node(text, text), records, notes=[text])
    root = render_and_parse(run)
    document_passes = root.get("failures") == root.get("errors") == "0"
    assert document_passes == run.verdict.passed
