import pytest

from ebtf.bazel import flags

HOST_TRANSITIONS = "--noincompatible_disable_starlark_host_transitions"


@pytest.mark.parametrize(
    ("major_version", "expected"),
    [(6, []), (7, ["--noenable_bzlmod"]), (8, ["--noenable_bzlmod", "--enable_workspace"])],
)
def test_workspace_options_depend_on_bazel_version(major_version, expected):
    assert flags.get_workspace_options(major_version) == expected


@pytest.mark.parametrize(("major_version", "expected"), [(6, []), (7, ["--noenable_bzlmod", HOST_TRANSITIONS])])
def test_legacy_source_options_also_allow_host_transitions(major_version, expected):
    assert flags.get_legacy_source_options(major_version) == expected
