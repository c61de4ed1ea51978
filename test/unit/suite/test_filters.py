"""The test filter that an easyconfig's parameters define."""

import random

import pytest

from ebtf.core import labels
from ebtf.core.errors import EbtfError
from ebtf.core.results import BuildInfo
from ebtf.suite.filters import DEFAULT_TARGETS, create_test_filter, matches_filter
from ebtf.util.process import expand_shell_arguments


def create_filter(arch="x86_64", **parameters):
    return create_test_filter(BuildInfo("2.4.0", cuda="11.0.2"), "3.8", arch, **parameters)


def get_devices(test_filter, tags=(), size="small"):
    return test_filter.get_matching_devices({"tag": tags, "size": [size], "timeout": ["short"], "lang": ["py"]})


@pytest.mark.parametrize(
    ("tags", "expected_devices"),
    [
        ([], ["cpu"]),
        (["gpu"], ["gpu"]),
        (["gpu", "no_cuda11"], []),
        (["gpu", "no_cuda12"], ["gpu"]),
        (["no_oss_py38"], []),
        (["no_oss_py39"], ["cpu"]),
        (["no_aarch64"], []),
        (["v1only"], []),
    ],
)
def test_default_tag_filter_depends_on_tensorflow_python_cuda_and_architecture(tags, expected_devices):
    assert get_devices(create_filter("aarch64"), tags) == expected_devices


def test_filter_without_targets_selects_small_tests_of_default_targets():
    test_filter = create_filter()
    assert test_filter.search_patterns == DEFAULT_TARGETS
    assert get_devices(test_filter, size="small") == ["cpu"]
    assert get_devices(test_filter, size="medium") == []


def test_filter_with_explicit_targets_also_selects_medium_tests():
    test_filter = create_filter(targets="tensorflow/c/...  '//a'")
    assert test_filter.search_patterns == ["//tensorflow/c/...", "//a:a"]
    assert get_devices(test_filter, size="medium") == ["cpu"]


def test_empty_tag_filter_disables_device():
    assert list(create_filter(tag_filters={"gpu": ""}).filters) == ["cpu"]


def test_last_filter_in_testopts_overrides_default_and_other_options_remain():
    options = expand_shell_arguments("--test_size_filters=small --test_env=A='b c' --test_size_filters large")
    test_filter = create_filter(options={"cpu": options})
    assert get_devices(test_filter, size="small") == []
    assert get_devices(test_filter, size="large") == ["cpu"]
    assert test_filter.options["cpu"] == ["--test_env=A=b c"]


def test_option_with_separate_value_is_joined():
    arguments = ["--test_env", "A=1", "--test_size_filters", "large", "--keep_going", "--test_timeout", "9"]
    test_filter = create_filter(options={"cpu": arguments})
    assert test_filter.options["cpu"] == ["--test_env=A=1", "--keep_going", "--test_timeout=9"]


def test_invalid_size_in_testopts_is_rejected():
    with pytest.raises(EbtfError, match="'smal' is not a test size"):
        create_filter(options={"cpu": ["--test_size_filters=smal"]})


def test_unterminated_quote_in_testopts_is_rejected():
    with pytest.raises(EbtfError, match=r"--test_env='A.*unexpected EOF"):
        expand_shell_arguments("--test_env='A")


@pytest.mark.parametrize(
    ("expression", "expected"), [("", True), ("a,x", True), ("x", False), ("a,-b", False), ("-x", True)]
)
def test_matches_filter_requires_one_positive_term_and_no_negative_term(expression, expected):
    assert matches_filter(expression, ["a", "b"]) is expected


def match_labels(pattern, test_labels):
    return {label for label in test_labels if labels.matches_pattern(pattern, label)}


def test_skip_patterns_are_equivalent_to_applying_patterns_in_order():
    test_labels = [f"//{package}:{name}" for package in ("a", "a/b", "c") for name in "xy"]
    candidate_patterns = [*test_labels, "//a/...", "//a:all", "//c/..."]
    generator = random.Random(1)
    for _ in range(300):
        patterns = ["//...", *(generator.choice(["", "-"]) + generator.choice(candidate_patterns) for _ in range(4))]
        expected_labels = set()
        for pattern in patterns:
            if pattern.startswith("-"):
                expected_labels -= match_labels(pattern[1:], test_labels)
            else:
                expected_labels |= match_labels(pattern, test_labels)
        actual_labels = set(test_labels)
        for skip_pattern in create_filter(targets=patterns).get_skip_patterns(test_labels):
            actual_labels -= match_labels(skip_pattern, test_labels)
        assert actual_labels == expected_labels, patterns
