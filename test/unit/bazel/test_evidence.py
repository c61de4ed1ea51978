"""Evaluating the log of a test that wrote no test.xml."""

import pytest

from ebtf.bazel.evidence import has_python_test_completed, has_run_no_case

LIT_SUMMARY = "\nTesting Time: 0.05s\n"


@pytest.mark.parametrize(
    ("log_text", "expected"),
    [
        ("Ran 2 tests in 0.1s\n\nOK\n", True),
        ("Ran 0 tests in 0.0s\n\nNO TESTS RAN\n", True),
        (f"PASS: MLIR :: a.mlir (1 of 1){LIT_SUMMARY}", True),
        ("ebtf: the program ran to completion and did not import unittest\n", True),
        ("Ran 2 tests in 0.1s\n\nFAILED (failures=1)\n", False),
        ("[ RUN      ] T.test_a\n[       OK ] T.test_a\n", False),
        ("", False),
    ],
)
def test_python_test_is_complete_only_with_final_summary(log_text, expected):
    assert has_python_test_completed(log_text) is expected


@pytest.mark.parametrize(
    ("log_text", "expected"),
    [
        ("Ran 0 tests in 0.0s\n\nOK\n", True),
        ("Ran 2 tests in 0.1s\n\nOK (skipped=2)\n", True),
        ("Ran 2 tests in 0.1s\n\nOK (skipped=1)\n", False),
        ("Ran 0 tests in 0.0s\n\nOK\nRan 1 test in 0.1s\n\nOK\n", False),
        (f"UNSUPPORTED: MLIR :: a.mlir (1 of 1){LIT_SUMMARY}", True),
        (f"UNSUPPORTED: MLIR :: a.mlir (1 of 2)\nPASS: MLIR :: b.mlir (2 of 2){LIT_SUMMARY}", False),
        ("output of a program without a test framework\n", False),
    ],
)
def test_log_shows_no_case_only_if_all_were_skipped_or_none_found(log_text, expected):
    assert has_run_no_case(log_text) is expected
