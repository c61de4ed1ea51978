"""The table of preflight checks, and the functions that run them concurrently."""

import threading
import time
from collections.abc import Callable, Iterable

from ebtf.compile import compiler_flags, jobs, libc, storage, syslibs
from ebtf.compile.context import BuildContext, Finding
from ebtf.core.errors import EbtfError
from ebtf.preflight import (
    check_bazel,
    check_cuda,
    check_cuda_layout,
    check_python,
    check_syslibs,
    check_wheel,
    check_zstd,
)

# For all checks together. It is long, because a check that is skipped on a busy node can cost hours of compilation.
CHECK_TIMEOUT = 600.0

type Check = Callable[[BuildContext], Iterable[Finding]]


def run_preflight_checks(context: BuildContext) -> list[Finding]:
    """Return the findings for `context` of the checks that need only the source tree and the loaded modules."""
    return _run_checks(context, PREFLIGHT_CHECKS, CHECK_TIMEOUT)


def run_precompile_checks(context: BuildContext) -> list[Finding]:
    """Return the findings for `context` after the earlier extensions are installed and prebuildopts has run.

    The warnings of repeated checks are omitted, because the preflight has printed them.
    """
    findings = _run_checks(context, PRECOMPILE_CHECKS, CHECK_TIMEOUT)
    return [finding for finding in findings if finding.fatal or finding.check == "pip check"]


def raise_on_fatal_findings(findings: list[Finding]) -> None:
    """Raise an EbtfError that lists the fatal `findings`, if there are any."""
    messages = [str(finding) for finding in findings if finding.fatal]
    if messages:
        raise EbtfError("\n".join(["Preflight checks failed, so nothing was compiled.", *messages]))


def _run_checks(context: BuildContext, checks: dict[str, Check], timeout: float) -> list[Finding]:
    """Run `checks` on `context` concurrently, and return the fatal findings followed by the warnings.

    A check that raises an exception or exceeds `timeout` seconds adds only a warning, since it has not shown a problem.
    """
    findings_by_check: dict[str, list[Finding]] = {name: [] for name in checks}

    def run_check(name: str) -> None:
        try:
            for finding in checks[name](context):
                findings_by_check[name].append(finding)
        except Exception as error:
            findings_by_check[name].append(_create_incomplete_warning(name, f"{type(error).__name__}: {error}"))

    # Daemon threads, so that a check that blocks on an unresponsive file server does not prevent the process exit.
    threads = {name: threading.Thread(target=run_check, args=[name], daemon=True) for name in checks}
    deadline = time.monotonic() + timeout
    for thread in threads.values():
        thread.start()
    findings = []
    for name, thread in threads.items():
        thread.join(max(deadline - time.monotonic(), 0))
        has_timed_out = thread.is_alive()
        findings += findings_by_check[name]
        if has_timed_out:
            findings.append(_create_incomplete_warning(name, f"timed out after {timeout:g} s"))
    return sorted(findings, key=lambda finding: not finding.fatal)


def _create_incomplete_warning(check_name: str, reason: str) -> Finding:
    """Return the warning that the check `check_name` did not finish because of `reason`."""
    cause = f"This check did not finish ({reason})."
    return Finding(check_name, cause, "The build continues without this check.", fatal=False)


def _check_system_libs_variable(context: BuildContext) -> list[Finding]:
    """Return the findings for a TF_SYSTEM_LIBS in `context.shell_prefix`. The easyblock's own value is always valid."""
    names = syslibs.parse_system_libs(context.shell_prefix)
    return syslibs.validate_system_libs(names, context.source)


PREFLIGHT_CHECKS: dict[str, Check] = {
    "Bazel": check_bazel.check_bazel_version,
    "Bazel's helpers": check_bazel.check_bazel_helpers,
    "C library": lambda context: libc.select_workarounds(context).findings,
    compiler_flags.CHECK_NAME: compiler_flags.check_compiler_flags,
    "system libraries": _check_system_libs_variable,
    "system library files": check_syslibs.check_system_libraries,
    "zstd": check_zstd.check_zstd_conflict,
    "Python": check_python.check_interpreter,
    "protobuf": check_python.check_protobuf_versions,
    "packing the wheel": check_wheel.check_packaging_tools,
    "requirements": check_wheel.check_requirements,
    "compute capabilities": check_cuda.check_compute_capabilities,
    "GPU": check_cuda.check_gpu_driver,
    "host compiler": check_cuda.check_host_compiler,
    "CUDA files": check_cuda.check_cuda_files,
    "CUDA layout": check_cuda_layout.check_local_paths,
    "CUDA releases": check_cuda.check_cuda_versions,
    "memory": jobs.check_memory,
    "process limit": jobs.check_threads,
    "build directory": storage.check_builddir,
    "installation directory": storage.check_installdir,
}
# These run again, because the earlier extensions, preconfigopts and prebuildopts can change their result.
_REPEATED_CHECK_NAMES = (
    "packing the wheel",
    "requirements",
    "system library files",
    "compute capabilities",
    "CUDA layout",
)
PRECOMPILE_CHECKS: dict[str, Check] = {
    **{name: PREFLIGHT_CHECKS[name] for name in _REPEATED_CHECK_NAMES},
    "pip check": check_wheel.run_pip_check,
}
