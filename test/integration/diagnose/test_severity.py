"""`assess_failure` recognizes failed comparisons in the real output of the assertion libraries that TensorFlow uses."""

import subprocess

import pytest
import support

from ebtf.bazel.cases import read_cases
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.diagnose.context import DiagnosisContext
from ebtf.diagnose.failure import Severity, assess_failure
from ebtf.host.node import Node
from ebtf.util.files import WORKER_DIRECTORY

# Failing statements, separated by "; " or a newline. Each becomes one test case.
PYTHON_COMPARISONS = """
self.assertEqual(6, 5); self.assertEqual("a", "b"); self.assertEqual([1], [2]); self.assertEqual({"a": 2}, {"a": 3})
self.assertNotEqual(1, 1); self.assertTrue(np.allclose(1, 2)); self.assertFalse(1); self.assertIs(1, None)
self.assertIn(1, [2]); self.assertLess(2, 1); self.assertGreaterEqual(1, 2); self.assertAlmostEqual(1.0, 1.1)
self.assertCountEqual([1], [2]); self.assertRegex("a", "b"); self.assertEqual(1, 2, "Address already in use")
self.assertLen([1], 2); self.assertEmpty([1]); self.assertBetween(3, 1, 2); self.assertSameElements([1], [2])
self.assertSequenceAlmostEqual([1.0], [2.0]); self.assertStartsWith("a", "b"); self.assertDictEqual({}, {1: 1})
np.testing.assert_allclose(1, 2); np.testing.assert_equal(128, 127); np.testing.assert_array_less(2, 1)
np.testing.assert_array_max_ulp(1.0, 2.0); np.testing.assert_approx_equal(1.0, 2.0)
self.assertAllClose(1, 2); self.assertAllEqual([1], [2]); self.assertNear(1, 2, 0.1); self.assertAllLess([2], 1)
self.assertArrayNear([1], [2], 0.1); self.assertNDArrayNear(np.ones(1), np.zeros(1), 0.1); self.assertAllInSet([1], [2])
self.assertAllInRange([3], 1, 2); self.assertNotAllClose(1, 1); self.assertDTypeEqual(np.ones(1), np.int32)
tf.debugging.assert_equal(1, 2); tf.debugging.assert_near(1.0, 2.0); tf.debugging.Assert(False, [1])
tf.debugging.check_numerics(np.nan, "x"); assert 1 == 2; self.fail("got 128, expected 127")
"""
PYTHON_OTHER_FAILURES = """
self.assertRaises(KeyError, int); self.fail('a thread is still running'); raise KeyError('missing')
"""
GOOGLETEST_COMPARISONS = """
EXPECT_EQ(128, 127); EXPECT_FLOAT_EQ(1, 2); EXPECT_NEAR(1, 2, 0.1); ASSERT_TRUE(areApprox(1, 2))
EXPECT_LT(2, 1); EXPECT_STREQ("a", "b"); EXPECT_PRED2(areApprox, 1, 2); ADD_FAILURE() << 3
EXPECT_TRUE(status.ok()), [] { EXPECT_EQ(1, 2) ;}()
"""
GOOGLETEST_OTHER_FAILURES = 'EXPECT_TRUE(status.ok()); throw std::runtime_error("missing")'
GOOGLETEST_DECLARATIONS = """
#include <gtest/gtest.h>
bool areApprox(int, int) { return false; }
struct { bool ok() { return false; } } status;
"""


def make_test_cases(comparisons, other_failures):
    """Return `{case name: statement}` for the statements in `comparisons` and `other_failures`."""
    statements_by_name = {}
    for category, text in {"comparison": comparisons, "other": other_failures}.items():
        statements = text.strip().replace("\n", "; ").split("; ")
        for index, statement in enumerate(statements):
            statements_by_name[f"test_{category}_{index}"] = statement
    return statements_by_name


def assert_severities_match_names(output_directory, case_names):
    """Assert that all `case_names` failed in `output_directory`/test.xml, with the severity that their names imply."""
    run = RunResults(
        build=BuildInfo(version="2.4.0"), node=Node(name="n", arch="x86_64"), output_directory=output_directory
    )
    actual = {}
    for case in read_cases(output_directory / "test.xml"):
        if case.status is Status.FAILED:
            result = TestResult(label="//a:b", status=Status.FAILED, log_path="log", cases=[case])
            method_name = case.name.rpartition(".")[2]
            actual[method_name] = assess_failure(run, result, DiagnosisContext()).severity
    expected = {name: Severity.COMPARISON if "comparison" in name else Severity.UNKNOWN for name in case_names}
    assert actual == expected


@pytest.mark.parametrize(("version", "main_call"), [("2.4", "tf.test.main()"), ("newest", "unittest.main()")])
def test_failed_python_comparisons_have_comparison_severity(tmp_path, version, main_call):
    test_cases = make_test_cases(PYTHON_COMPARISONS, PYTHON_OTHER_FAILURES)
    methods = "".join(f"    def {name}(self):\n        {statement}\n" for name, statement in test_cases.items())
    imports = "import unittest, numpy as np, tensorflow as tf"
    (tmp_path / "a_test.py").write_text(f"{imports}\nclass T(tf.test.TestCase):\n{methods}{main_call}\n")
    python = support.get_tool_path(f"tensorflow-{version}/bin/python")
    environment = {
        "XML_OUTPUT_FILE": tmp_path / "test.xml",
        "TEST_PREMATURE_EXIT_FILE": tmp_path / "premature",
        "TEST_SRCDIR": tmp_path,
        "TEST_WORKSPACE": "",
        "EBTF_LOCATION": next(python.parents[1].glob("lib/*/site-*")),
    }
    result = support.run_offline(python, WORKER_DIRECTORY / "suite/launch.py", tmp_path / "a_test.py", env=environment)
    assert result.returncode == 1
    (tmp_path / "log").write_text(result.stderr)
    assert_severities_match_names(tmp_path, test_cases)


@pytest.mark.system
def test_failed_googletest_comparisons_have_comparison_severity(tmp_path):
    test_cases = make_test_cases(GOOGLETEST_COMPARISONS, GOOGLETEST_OTHER_FAILURES)
    definitions = "".join(f"TEST(T, {name}) {{ {statement}; }}\n" for name, statement in test_cases.items())
    (tmp_path / "a.cc").write_text(GOOGLETEST_DECLARATIONS + definitions)
    subprocess.run(["g++", "a.cc", "-lgtest_main", "-lgtest", "-pthread"], cwd=tmp_path, check=True)
    result = subprocess.run(["./a.out", "--gtest_output=xml:test.xml"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 1
    (tmp_path / "log").write_bytes(result.stdout)
    assert_severities_match_names(tmp_path, test_cases)


@pytest.mark.parametrize(("crashed", "expected_severity"), [(False, Severity.BROKEN), (True, Severity.CRASH)])
def test_failed_audit_has_crash_severity_only_after_crash(make_run, crashed, expected_severity):
    message = "the bundled version was compiled in"
    result = TestResult(label="//verify/audit:zlib", status=Status.FAILED, message=message, crashed=crashed)
    assert assess_failure(make_run(result), result, DiagnosisContext()).severity is expected_severity
