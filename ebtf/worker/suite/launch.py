"""Run a test file against the TensorFlow in $EBTF_LOCATION, and ensure a report: launch.py MAIN_FILE [ARG...]

This script is started by path for every test, so it imports only the standard library.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import pathlib
import re
import runpy
import sys
import traceback
import unittest
from typing import Any, Dict, List, Optional, Tuple
from xml.etree import ElementTree

EXIT_NO_TESTS_RAN = 5  # unittest's exit code, from Python 3.12, if it ran no test case

# For each test case: the name of its JUnit element ("skipped", "failure" or "error"; None if it passed), and a message.
CaseOutcomes = Dict[str, Tuple[Optional[str], str]]


class HelperModuleFinder:
    """A meta path finder for the test-only modules in the runfiles. It is last, so the installed modules win."""

    runfiles_directory = ""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the spec of the module `name` if it is a submodule of `tensorflow` in the runfiles, or None."""
        if not name.startswith("tensorflow."):
            return None
        package_directory = os.path.join(cls.runfiles_directory, *name.split(".")[:-1])
        return importlib.machinery.PathFinder.find_spec(name, [package_directory])


class PrematureExitFile:
    """Bazel's TEST_PREMATURE_EXIT_FILE. It remains if C code calls exit(), or if an exception escapes unittest."""

    def __init__(self) -> None:
        # Remove the variable, so that a child process cannot delete the file.
        self.path = pathlib.Path(os.environ.pop("TEST_PREMATURE_EXIT_FILE"))
        self.owner_pid = os.getpid()

    def create(self) -> None:
        """Mark the test as running."""
        self.path.touch()

    def remove(self) -> None:
        """Mark the test as finished, unless the current process is a forked child of the test."""
        if os.getpid() == self.owner_pid:
            self.path.unlink()


def remove_control_characters(text: str) -> str:
    """Return `text` without the non-printable characters, which are invalid in XML. Newlines are retained."""
    return "".join(character for character in text if character.isprintable() or character == "\n")


def extract_exception_message(failure_text: str) -> str:
    """Return the last exception in unittest's `failure_text`, with its complete message and without its traceback."""
    last_exception = re.split(r"(?m)^(?:During handling of|The above exception was) .*:\n\n", failure_text)[-1]
    return re.sub(r"\ATraceback .*\n(?: .*\n)*", "", last_exception).strip()


def add_skip_reasons(skip_reasons: Dict[str, str]) -> None:
    """Add `skip_reasons`, which maps test case names to messages, to the report that the test has written."""
    report = ElementTree.parse(os.environ["XML_OUTPUT_FILE"])
    for case in report.iter("testcase"):
        name = "%s.%s" % (case.get("classname"), case.get("name"))
        if name in skip_reasons and case.find("skipped") is None:
            ElementTree.SubElement(case, "skipped", message=remove_control_characters(skip_reasons[name]))
    if skip_reasons:
        report.write(os.environ["XML_OUTPUT_FILE"], encoding="utf-8")


def write_report(outcomes: CaseOutcomes) -> None:
    """Write `outcomes` to $XML_OUTPUT_FILE as a JUnit report."""
    suite = ElementTree.Element("testsuite")
    for name, (element_name, message) in outcomes.items():
        class_name, _, method_name = name.rpartition(".")
        case = ElementTree.SubElement(suite, "testcase", classname=class_name, name=method_name)
        if element_name:
            ElementTree.SubElement(case, element_name, message=remove_control_characters(message))
    ElementTree.ElementTree(suite).write(os.environ["XML_OUTPUT_FILE"], encoding="utf-8")


def has_report() -> bool:
    """Return whether the test has written a valid report. Bazel 0.17 writes a placeholder, without class names."""
    try:
        report = ElementTree.parse(os.environ["XML_OUTPUT_FILE"])
    except (OSError, ElementTree.ParseError):
        return False
    return report.find(".//testcase[@classname]") is not None


def collect_outcomes(started_cases: List[Tuple[unittest.TestResult, str]]) -> CaseOutcomes:
    """Return the outcomes of `started_cases`, which are pairs of a unittest result and a test case name."""
    outcomes: CaseOutcomes = {name: (None, "") for _, name in started_cases}
    for result in {result for result, _ in started_cases}:
        for element_name, cases in ("skipped", result.skipped), ("failure", result.failures + result.errors):
            for case, text in cases:
                outcomes[case.id()] = (element_name, extract_exception_message(str(text)))
    return outcomes


def install_report_hook() -> None:
    """Record the test cases that unittest starts. At exit, write the report, or add skip reasons to an existing one.

    Tests of older TensorFlow versions write no report, so there would be no evidence of which cases ran. Tests of
    newer versions omit the skip reasons.
    """
    started_cases: List[Tuple[unittest.TestResult, str]] = []
    original_start_test = unittest.TestResult.startTest
    owner_pid = os.getpid()

    def start_test(result: unittest.TestResult, test: unittest.TestCase) -> None:
        if isinstance(result, unittest.TextTestResult):  # excludes results that tests of test utilities create
            started_cases.append((result, test.id()))
        original_start_test(result, test)

    def finalize_report() -> None:
        if os.getpid() != owner_pid:
            return
        outcomes = collect_outcomes(started_cases)
        if has_report():
            add_skip_reasons({name: text for name, (element, text) in outcomes.items() if element == "skipped"})
        else:
            write_report(outcomes)

    unittest.TestResult.startTest = start_test  # type: ignore[assignment, method-assign]
    atexit.register(finalize_report)


def track_unittest_results() -> List[unittest.TestResult]:
    """Return a list to which the result object of each unittest run is appended when that run starts."""
    results: List[unittest.TestResult] = []
    original_start_test_run = unittest.TestResult.startTestRun

    def start_test_run(result: unittest.TestResult) -> None:
        results.append(result)
        original_start_test_run(result)

    unittest.TestResult.startTestRun = start_test_run  # type: ignore[assignment, method-assign]
    return results


def find_tensorflow_location() -> str:
    """Return the directory that contains the `tensorflow` package, or "" if there is none. Do not import it."""
    module = sys.modules.get("tensorflow")
    init_file = module.__file__ if module else getattr(importlib.util.find_spec("tensorflow"), "origin", None)
    if not init_file:
        return ""
    package_directory = os.path.dirname(os.path.realpath(init_file))
    return os.path.dirname(package_directory)


def check_tensorflow_location() -> None:
    """Write an error report and exit, unless Python finds TensorFlow in $EBTF_LOCATION."""
    actual_location = find_tensorflow_location()
    expected_location = os.path.realpath(os.environ["EBTF_LOCATION"])
    if actual_location == expected_location:
        return
    if actual_location:
        message = "Python imports TensorFlow from %s, not from %s" % (actual_location, expected_location)
    else:
        message = "Python cannot find the TensorFlow in %s" % expected_location
    write_report({"ebtf.WrongCopy.test": ("error", message)})  # ebtf.bazel.cases recognizes this class name
    sys.exit(message)


def run_main_file(argv: List[str]) -> None:
    """Run the file `argv[0]` as __main__ with the arguments `argv`, and make its helper modules importable."""
    HelperModuleFinder.runfiles_directory = os.path.join(os.environ["TEST_SRCDIR"], os.environ["TEST_WORKSPACE"])
    sys.meta_path.append(HelperModuleFinder)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def run_test(argv: List[str]) -> None:
    """Run the test file `argv[0]` with the arguments `argv`, and record its cases and whether it ran to completion."""
    if os.environ.get("EBTF_STARTED"):  # a running test has started its own executable as a subprocess
        run_main_file(argv)
        return
    os.environ["EBTF_STARTED"] = "1"
    check_tensorflow_location()
    install_report_hook()
    results = track_unittest_results()
    premature_exit_file = PrematureExitFile()
    premature_exit_file.create()
    try:
        run_main_file(argv)
    except SystemExit as system_exit:
        # unittest.main() ends with SystemExit. One that is raised while the suite is running is a premature exit.
        frames = traceback.extract_tb(system_exit.__traceback__)
        if all(frame.filename != unittest.suite.__file__ for frame in frames):
            premature_exit_file.remove()
        # A failed setUpClass can cause the same exit code. Without a failure, the empty report describes the result.
        is_empty_run = bool(results) and all(result.wasSuccessful() and not result.testsRun for result in results)
        if system_exit.code == EXIT_NO_TESTS_RAN and is_empty_run:
            return
        raise
    premature_exit_file.remove()


if __name__ == "__main__":
    del sys.path[0]  # the directory of this script
    run_test(sys.argv[1:])
