"""The test filter: the test parameters of EasyBuild's TensorFlow easyblock, with defaults for those that are unset."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ebtf.core import labels
from ebtf.core.errors import EbtfError
from ebtf.core.results import BuildInfo
from ebtf.core.versions import parse_version

DEFAULT_TARGETS = ["//tensorflow/core/...", "//tensorflow/cc/...", "//tensorflow/c/...", "//tensorflow/python/..."]
TEST_SIZES = ("small", "medium", "large", "enormous")
FILTER_KINDS = ("tag", "size", "timeout", "lang")  # as in Bazel's --test_KIND_filters


@dataclass
class TestFilter:
    """The requested tests: target patterns, and the Bazel filters and options of each device."""

    patterns: list[str]  # normalized, in evaluation order; a negative pattern starts with "-"
    filters: dict[str, dict[str, str]]  # by device, then by one of FILTER_KINDS
    options: dict[str, list[str]] = field(default_factory=dict)  # the rest of testopts, by device

    @property
    def search_patterns(self) -> list[str]:
        """The positive target patterns."""
        return [pattern for pattern in self.patterns if not pattern.startswith("-")]

    def restrict_to_python(self) -> TestFilter:
        """Return a filter that selects only Python tests, which do not have to be compiled."""
        python_filters = {device: {**filters, "lang": "py"} for device, filters in self.filters.items()}
        return replace(self, filters=python_filters)

    def get_matching_devices(self, values_by_kind: Mapping[str, Collection[str]]) -> list[str]:
        """Return the devices whose filters match a test. `values_by_kind` has its values for each of FILTER_KINDS."""
        devices = []
        for device, filters in self.filters.items():
            if all(matches_filter(expression, values_by_kind[kind]) for kind, expression in filters.items()):
                devices.append(device)
        return devices

    def get_skip_patterns(self, test_labels: Collection[str]) -> list[str]:
        """Return the negative patterns, without their "-".

        If a later positive pattern adds some of `test_labels` again, the negative pattern is replaced by the labels
        that it still removes.
        """
        skip_patterns = []
        for index, signed_pattern in enumerate(self.patterns):
            if not signed_pattern.startswith("-"):
                continue
            pattern = signed_pattern.removeprefix("-")
            later_patterns = {other for other in self.patterns[index:] if not other.startswith("-")}
            matched = [label for label in test_labels if labels.matches_pattern(pattern, label)]
            removed = [label for label in matched if later_patterns.isdisjoint(labels.iter_matching_patterns(label))]
            skip_patterns += [pattern] if removed == matched else removed
        return skip_patterns


def create_test_filter(
    build: BuildInfo,
    python_version: str,
    arch: str,
    targets: str | Sequence[str] | None = None,
    tag_filters: dict[str, str | None] | None = None,
    options: dict[str, list[str]] | None = None,
) -> TestFilter:
    """Return the filter for an easyconfig's test parameters, with defaults for `build`, `python_version` and `arch`.

    `targets` is the value of test_targets. `tag_filters` and `options` map a device to its tag filter and its testopts.
    A tag filter of None selects the default, and an empty one disables the device.
    """
    tag_filters = tag_filters or {}
    options = options or {}
    targets_text = targets if isinstance(targets, str) else " ".join(targets or [])
    patterns = [_normalize_pattern(token) for token in targets_text.split()]
    has_explicit_targets = any(not pattern.startswith("-") for pattern in patterns)
    if not has_explicit_targets:
        patterns = DEFAULT_TARGETS + patterns
    # With explicit targets, the sizes are those that ./configure sets, as with EasyBuild's easyblock.
    default_sizes = "small,medium" if has_explicit_targets else "small"

    test_filter = TestFilter(patterns, {})
    devices = ("cpu", "gpu") if build.cuda else ("cpu",)
    for device in devices:
        tag_filter = tag_filters.get(device)
        if tag_filter is None:
            tag_filter = get_default_tag_filter(device, build, python_version, arch)
        if not tag_filter:
            continue
        filters, other_options = split_filters(options.get(device, []), {"tag": tag_filter, "size": default_sizes})
        # An easyconfig has one tag filter for all architectures. TensorFlow has no no_x86_64 tag.
        if arch != "x86_64" and f"no_{arch}" not in filters["tag"]:
            filters["tag"] = ",".join(filter(None, [filters["tag"], f"-no_{arch}"]))
        test_filter.filters[device] = filters
        test_filter.options[device] = other_options
    return test_filter


def get_default_tag_filter(device: str, build: BuildInfo, python_version: str, arch: str) -> str:
    """Return the tag filter that TensorFlow's CI uses for `device`, `build`, `python_version` and `arch`."""
    excluded_tags = ["no_pip", "nopip", "no_oss", "oss_excluded", "oss_serial", "benchmark-test", "tpu"]
    excluded_tags.append(f"no_oss_py{python_version.replace('.', '')}")
    excluded_tags.append(f"no_{arch}")
    excluded_tags.append("v2only" if parse_version(build.version) < (2,) else "v1only")
    if device == "cpu":
        included_tags = []
        excluded_tags += ["gpu", "no_cuda_on_cpu_tap"]
    else:
        included_tags = ["gpu", "requires-gpu-sm35"]  # the second is the tag's name in TensorFlow 1.x
        cuda_major_version = build.cuda.partition(".")[0]
        excluded_tags += ["no_gpu", "nogpu", "gpu_cupti", f"no_cuda{cuda_major_version}"]
    return ",".join([*included_tags, *(f"-{tag}" for tag in excluded_tags)])


def matches_filter(expression: str, values: Collection[str]) -> bool:
    """Return whether `values` satisfy the comma-separated filter `expression`.

    As in Bazel, no negative term may be in `values`. If there are positive terms, at least one must be in `values`.
    """
    terms = [term.strip() for term in expression.split(",") if term.strip()]
    positive_terms = [term.lstrip("+") for term in terms if not term.startswith("-")]
    negative_terms = [term.removeprefix("-") for term in terms if term.startswith("-")]
    if any(term in values for term in negative_terms):
        return False
    return not positive_terms or any(term in values for term in positive_terms)


def split_filters(options: list[str], default_filters: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the filters in the Bazel `options` by kind, completed from `default_filters`, and the other options.

    ebtf applies the filters itself, so that it knows exactly which tests must have a result.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind in FILTER_KINDS:
        parser.add_argument(f"--test_{kind}_filters", dest=kind, default=default_filters.get(kind, ""))
    try:
        filters, other_arguments = parser.parse_known_args(options)
    except argparse.ArgumentError as error:
        raise EbtfError(f"Invalid test options: {error}. Write the option as --option=value.") from None
    sizes = {size.strip(" -") for size in filters.size.split(",")}
    if invalid_sizes := sizes - {*TEST_SIZES, ""}:
        raise EbtfError(
            f"--test_size_filters: {min(invalid_sizes)!r} is not a test size. Valid sizes: {', '.join(TEST_SIZES)}."
        )
    return vars(filters), _join_option_values(other_arguments)


def _join_option_values(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with each "--option", "value" pair joined as "--option=value".

    Each option must be one element, because only some options are passed to the tests of an installation.
    """
    options: list[str] = []
    for argument in arguments:
        follows_option_name = bool(options and re.fullmatch(r"--\w+", options[-1]))
        if follows_option_name and not argument.startswith("-"):
            options[-1] += f"={argument}"
        else:
            options.append(argument)
    return options


def _normalize_pattern(token: str) -> str:
    """Return the normalized form of the target pattern `token`, preserving a leading "-"."""
    token = token.strip("'\"")  # EasyBuild's easyblock passes test_targets through a shell
    sign = "-" if token.startswith("-") else ""
    pattern = token.removeprefix("-")
    if not pattern.startswith("//"):
        pattern = f"//{pattern}"
    return sign + labels.normalize_label(pattern)
