"""Test results from the build events of real Bazel versions. record_events.py defines the tests and records them."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from ebtf.bazel.events import BuildEventParser
from ebtf.core.records import BUILD_TREE, INSTALLED, Status

RECORDINGS_DIRECTORY = Path(__file__).with_name("recordings")
COMPILE_ERROR = "a.cc:1:2: error: 'x' was not declared"


@dataclass
class Recording:
    """A recording whose files have been written below `directory`."""

    directory: Path
    events: list[dict]

    def parse_result(self, name, events=None, tested_against=INSTALLED, is_python=False):
        """Return the result of the test `name`, from `events` or by default from all recorded events."""
        label = f"//pkg:{name}"
        parser = self.create_parser(tested_against, [label] if is_python else [])
        (record,) = parser.iter_results(self.events if events is None else events, [label])
        return record

    def create_parser(self, tested_against=INSTALLED, python_labels=()):
        return BuildEventParser(
            output_directory=self.directory,
            device="cpu",
            tested_against=tested_against,
            console_log=self.directory / "console.log",
            python_labels=python_labels,
        )

    def read_log(self, record):
        return (self.directory / record.log_path).read_text()


@pytest.fixture(scope="module", params=["bazel-4", "bazel-6", "bazel-7"])
def recording(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    text = (RECORDINGS_DIRECTORY / f"{request.param}.json").read_text()
    content = json.loads(text.replace("/RECORDING_ROOT", str(directory)))
    for name, file_text in content["files"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(file_text)
    (directory / "console.log").write_text("\n".join(content["console"]))
    return Recording(directory, content["events"])


@pytest.mark.parametrize(
    ("name", "expected_status", "expected_message", "expected_crashed"),
    [
        ("pass", Status.PASSED, "", False),
        ("fail", Status.FAILED, "AssertionError: 1 != 2", False),
        ("flaky", Status.FLAKY, "AssertionError: 1 != 2", False),
        ("crash", Status.FAILED, "Fatal Python error: Segmentation fault", True),
        ("timeout", Status.TIMED_OUT, "Stopped after 3 s.", True),
        ("shards_pass", Status.PASSED, "", False),
        ("shards_fail", Status.FAILED, "AssertionError: 1 != 2", False),
        ("shards_crash", Status.FAILED, "AssertionError: 1 != 2", True),
        ("wrong_import", Status.WRONG_INSTALLATION, "imported /other", True),
        ("build_failure", Status.NOT_BUILT, COMPILE_ERROR, False),
    ],
)
def test_result_has_status_and_error_line(recording, name, expected_status, expected_message, expected_crashed):
    record = recording.parse_result(name)
    assert (record.status, record.message, record.crashed) == (expected_status, expected_message, expected_crashed)


@pytest.mark.parametrize(
    ("name", "expected_status", "expected_message"),
    [
        ("no_cases", Status.EMPTY, "The test found no case to run."),
        ("all_skipped", Status.EMPTY, "Every case was skipped: No GPU available"),
        ("no_report", Status.NOT_RUN, "The test wrote no report (test.xml), so there is no evidence that it ran."),
        (
            "failed_case_exit_0",
            Status.FAILED,
            "The test exited with code 0, but T.test_b failed: AssertionError: 1 != 2",
        ),
        (
            "flaky_then_empty",
            Status.FAILED,
            "The test ran no case when it was retried. First attempt: AssertionError: 1 != 2",
        ),
    ],
)
def test_exit_code_0_without_evidence_does_not_pass(recording, name, expected_status, expected_message):
    record = recording.parse_result(name)
    assert (record.status, record.message) == (expected_status, expected_message)


def test_premature_exit_with_exit_code_0_is_crash(recording):
    record = recording.parse_result("premature_exit")
    assert (record.status, record.crashed) == (Status.FAILED, True)


@pytest.mark.parametrize(
    ("name", "is_python", "expected_status"),
    [
        ("no_report", False, Status.PASSED),
        ("no_report", True, Status.FAILED),
        ("no_report_unittest", True, Status.PASSED),
        ("no_report_no_cases", True, Status.EMPTY),
    ],
)
def test_build_tree_test_without_report_is_evaluated_from_its_log(recording, name, is_python, expected_status):
    assert recording.parse_result(name, tested_against=BUILD_TREE, is_python=is_python).status is expected_status


def test_passed_test_has_cases_and_duration_but_no_log(recording):
    record = recording.parse_result("pass")
    assert [(case.name, case.status) for case in record.cases] == [("T.test_a", Status.PASSED)]
    assert record.duration_seconds > 0
    assert record.log_path == ""


def test_sharded_test_has_cases_of_all_shards(recording):
    cases = recording.parse_result("shards_fail").cases
    assert sorted(case.status for case in cases) == [Status.FAILED, Status.PASSED, Status.PASSED]


def test_flaky_test_has_cases_of_last_attempt_and_log_of_failed_attempt(recording):
    record = recording.parse_result("flaky")
    assert [case.status for case in record.cases] == [Status.PASSED]
    assert record.log_path == "logs/cpu/pkg/flaky.log"
    assert "AssertionError: 1 != 2" in recording.read_log(record)


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("analysis_failure", "Error in fail: the test needs TensorRT"),
        ("dependency_analysis_failure", "Error in fail: the library needs CUDA"),
        ("missing_target", "no such target '//other:absent'"),
        ("missing_package", "no such package 'absent'"),
        ("invisible_dependency", "target '//other:private' is not visible"),
    ],
)
def test_analysis_failure_has_its_own_error_and_not_compile_error_of_other_test(recording, name, expected_error):
    record = recording.parse_result(name)
    assert record.status is Status.NOT_BUILT
    assert expected_error in record.message
    assert expected_error in recording.read_log(record)
    assert "was not declared" not in record.message + recording.read_log(record)


def test_build_failure_without_output_names_failed_action(recording):
    record = recording.parse_result("silent_build_failure")
    assert record.status is Status.NOT_BUILT
    assert record.message.endswith("pkg/silent.o failed without printing an error.")


def test_build_failure_from_missing_input_names_that_file(recording):
    record = recording.parse_result("missing_input")
    assert record.status is Status.NOT_BUILT
    assert "missing input file '//pkg:absent.txt'" in record.message


@pytest.mark.parametrize("cache_fields", [{"cachedLocally": True}, {"executionInfo": {"cachedRemotely": True}}])
def test_cached_result_does_not_pass(recording, cache_fields):
    events = [
        {**event, "testResult": event["testResult"] | cache_fields} if "testResult" in event else event
        for event in recording.events
    ]
    record = recording.parse_result("pass", events)
    assert record.status is Status.NOT_RUN
    assert record.message == "Bazel returned a cached result instead of running the test."


def test_event_stream_without_summary_does_not_pass(recording):
    events = [event for event in recording.events if "testSummary" not in event]
    assert recording.parse_result("pass", events).status is Status.NOT_RUN


def test_unfinished_test_does_not_get_error_of_other_test(recording):
    record = recording.parse_result("unknown")
    assert (record.status, record.message) == (Status.NOT_RUN, "Bazel reported no result for this test.")


def test_failure_of_whole_command_is_quoted_from_console(tmp_path):
    (tmp_path / "console.log").write_text("ERROR: Unrecognized option: --unknown\n")
    record = Recording(tmp_path, []).parse_result("pass")
    assert record.status is Status.NOT_RUN
    assert (record.message, record.log_path) == ("ERROR: Unrecognized option: --unknown", "console.log")


def test_each_expected_label_has_exactly_one_result(recording):
    labels = ["//pkg:analysis_failure", "//pkg:flaky", "//pkg:shards_pass", "//pkg:unknown"]
    records = recording.create_parser().iter_results(recording.events, labels)
    assert sorted(record.label for record in records) == labels


def test_result_is_yielded_before_event_stream_ends(recording):
    events = iter(recording.events)
    assert next(recording.create_parser().iter_results(events, ["//pkg:pass"])).status is Status.PASSED
    assert list(events)
