"""The Bazel flags that depend on Bazel's version."""

from typing import NamedTuple


class CompatibilityFlag(NamedTuple):
    """A flag that restores the behaviour of an earlier Bazel."""

    option: str
    min_major_version: int  # the first Bazel that needs it
    is_for_legacy_sources: bool = False  # only TensorFlow's own Starlark files need it, a generated workspace does not


COMPATIBILITY_FLAGS = (
    CompatibilityFlag("--noenable_bzlmod", 7),
    CompatibilityFlag("--noincompatible_disable_starlark_host_transitions", 7, is_for_legacy_sources=True),
    CompatibilityFlag("--enable_workspace", 8),
)


def get_workspace_options(major_version: int) -> list[str]:
    """Return the options that make Bazel `major_version` read a WORKSPACE file instead of MODULE.bazel."""
    return [flag.option for flag in _select_flags(major_version) if not flag.is_for_legacy_sources]


def get_legacy_source_options(major_version: int) -> list[str]:
    """Return the options that let Bazel `major_version` load a TensorFlow that was written for an earlier Bazel."""
    return [flag.option for flag in _select_flags(major_version)]


def _select_flags(major_version: int) -> list[CompatibilityFlag]:
    return [flag for flag in COMPATIBILITY_FLAGS if major_version >= flag.min_major_version]
