"""The workarounds for the toolchain's C library, probed with the real compiler."""

import pytest
from fakes import write_file

from ebtf.compile.libc import select_workarounds


@pytest.fixture
def old_glibc_compiler(tmp_path):
    """The path of a GCC that emulates glibc 2.12: no MADV_HUGEPAGE, clock_gettime in librt, and dladdr in libdl."""
    script = """#!/bin/bash
    code=$(cat)
    [[ $code != *clock_gettime* || $* == *-lrt* ]] && [[ $code != *dladdr* || $* == *-ldl* ]] || exit 1
    exec gcc "$@" <<<"${code/MADV_HUGEPAGE/MADV_UNKNOWN}"
    """
    compiler_path = tmp_path / "cc"
    write_file(compiler_path, script)
    compiler_path.chmod(0o755)
    return str(compiler_path)


def test_old_glibc_disables_jemalloc_and_adds_libraries(create_context, tmp_path, old_glibc_compiler):
    workarounds = select_workarounds(create_context(tmp_path, cc=old_glibc_compiler))
    assert not workarounds.jemalloc
    assert workarounds.findings == []
    expected_options = ["--linkopt=-lrt", "--host_linkopt=-lrt", "--linkopt=-ldl", "--host_linkopt=-ldl"]
    assert workarounds.bazel_options == expected_options


def test_recent_glibc_enables_jemalloc_without_librt(create_context, tmp_path):
    workarounds = select_workarounds(create_context(tmp_path))
    assert workarounds.jemalloc
    assert "rt" not in workarounds.libraries


def test_easyconfig_parameters_override_defaults(create_context, tmp_path):
    workarounds = select_workarounds(create_context(tmp_path, with_jemalloc=False, with_librt=True))
    assert not workarounds.jemalloc
    assert "rt" in workarounds.libraries


@pytest.mark.parametrize(
    ("parameters", "cause"), [({"with_jemalloc": True}, "MADV_HUGEPAGE"), ({"with_libdl": False}, "dladdr")]
)
def test_parameter_that_old_glibc_cannot_satisfy_is_fatal(
    create_context, tmp_path, old_glibc_compiler, parameters, cause
):
    (finding,) = select_workarounds(create_context(tmp_path, cc=old_glibc_compiler, **parameters)).findings
    assert finding.fatal
    assert cause in finding.cause
