import itertools
import random

import pytest

from ebtf.core import labels
from ebtf.core.errors import EbtfError

LABEL = "//tensorflow/python:a_test"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("//a/b", "//a/b:b"), ("//a:*", "//a:all"), ("//a/...:all", "//a/..."), ("//a/:b", "//a:b"), ("//...", "//...")],
)
def test_normalize_label_returns_canonical_form(text, expected):
    assert labels.normalize_label(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"-{LABEL}",
        f"  '-{LABEL}',\r\n",
        f'"{LABEL}"',
        f"“{LABEL}”",
        f"-{LABEL} \\",
        f"@{LABEL}",
        f"see {LABEL}.",
        f"{LABEL}            FAILED in 3 out of 3 in 2.1s",
        f"{LABEL} (24/25 cached) FAILED in 1 out of 25 in 23.0s",
        f"FAIL: {LABEL} (shard 1 of 2) (see /tmp/a//b/test.log)",
        f"==================== Test output for {LABEL}:",
        f"'-{LABEL}',  # https://example.org/1",
        "//bazel_pip/tensorflow/python:a_test",
        "-tensorflow/python:a_test",
    ],
)
def test_extract_labels_finds_label_in_surrounding_text(text):
    assert labels.extract_labels(text) == [LABEL]


@pytest.mark.parametrize("text", ["", "a_test", ":a_test", "@xla//xla:a_test", "//a:b:c", "//a/...:b", "//a:b_*"])
def test_extract_labels_rejects_text_without_valid_label(text):
    with pytest.raises(EbtfError, match="not a Bazel"):
        labels.extract_labels(text)


def test_label_arguments_with_quoted_summary_give_tests_that_did_not_pass():
    summary = "//a:ok  PASSED in 1s\n//a:b  FAILED in 2.0s\n  /tmp/b/test.log\n\n//a:c  TIMEOUT in 60.0s\n"
    assert labels.parse_label_arguments([summary]) == ["//a:b", "//a:c"]


def test_label_arguments_with_unquoted_summary_give_only_labels():
    assert labels.parse_label_arguments(["//a:b", "FAILED", "in", "2.0s"]) == ["//a:b"]


def test_label_arguments_with_bare_name_are_rejected():
    with pytest.raises(EbtfError, match="'c_test' is not a Bazel label"):
        labels.parse_label_arguments(["//a:b", "c_test"])


def test_pattern_encloses_another_exactly_if_it_matches_all_its_tests():
    packages = ["a", "ab", "a/b", "a/b/c", "b"]
    tests = [f"//{package}{suffix}:{name}" for package in packages for suffix in ("", "/z") for name in "xy"]
    patterns = ["//...", *(f"//{package}{suffix}" for package in packages for suffix in (":x", ":all", "/..."))]
    for outer, inner in itertools.product(patterns, repeat=2):
        inner_tests = [test for test in tests if labels.matches_pattern(inner, test)]
        assert inner_tests
        expected = all(labels.matches_pattern(outer, test) for test in inner_tests)
        assert (outer in labels.list_enclosing_patterns(inner)) == expected, (outer, inner)


def test_extract_labels_on_random_text_returns_normalized_labels_or_raises():
    generator = random.Random(1)
    tokens = ["//", "//", "/", ":", "a", "b_test", "...", ".", "-", " ", "'", "*", "all", "bazel_pip/", "\n", "@"]
    accepted_count = 0
    for _ in range(5000):
        text = "".join(generator.choices(tokens, k=generator.randint(1, 7)))
        try:
            extracted_labels = labels.extract_labels(text)
        except EbtfError:
            continue
        accepted_count += 1
        assert [labels.normalize_label(label) for label in extracted_labels] == extracted_labels
    assert accepted_count > 100
