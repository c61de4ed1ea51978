"""The preflight checks, on fake sites with real compilers, mounts and resource limits."""

import pickle
import re
import subprocess
import sys
import threading
from operator import attrgetter

import field_reports as reports
import pytest
from field_reports import create_site
from support import get_tool_path

from ebtf.compile import jobs
from ebtf.compile.context import Extension, Finding
from ebtf.host import limits
from ebtf.preflight import check_bazel, check_python, check_wheel, checks

PREFLIGHT_SCRIPT = """
import pickle, sys
from ebtf.preflight.checks import run_preflight_checks
context = pickle.load(sys.stdin.buffer)
pickle.dump(run_preflight_checks(context), sys.stdout.buffer)
"""
FATAL_FLAGS_BY_OUTCOME = {"reject": [True], "warn": [False], "pass": []}
JOB_COUNT_WARNING = "Compile jobs"


def run_preflight_subprocess(site):
    """Return the preflight findings from a subprocess that has the environment, mounts and limits of `site`."""
    context = site.create_build_context()
    argv = [*site.launcher, sys.executable, "-c", PREFLIGHT_SCRIPT]
    output = subprocess.check_output(argv, input=pickle.dumps(context), env=context.env)
    return pickle.loads(output)


def summarize_findings(findings):
    """Return the check name and the `fatal` flag of each of `findings`."""
    return [(finding.check, finding.fatal) for finding in findings]


@pytest.mark.parametrize("scenario", reports.SCENARIOS, ids=attrgetter("name"))
def test_preflight_reports_expected_finding_for_scenario(scenario, tmp_path):
    findings = run_preflight_subprocess(scenario.create_site(tmp_path))
    if JOB_COUNT_WARNING not in scenario.message_pattern:
        # A machine with little memory per core gets this warning in every scenario.
        findings = [finding for finding in findings if JOB_COUNT_WARNING not in finding.cause]
    assert [finding.fatal for finding in findings] == FATAL_FLAGS_BY_OUTCOME[scenario.outcome], findings
    for finding in findings:
        assert re.search(scenario.message_pattern, str(finding)), finding
        assert finding.remedy


def test_preflight_reports_all_findings_with_fatal_ones_first(tmp_path):
    site = create_site(
        tmp_path,
        reports.add_cuda("11.4.1", "9.0"),
        reports.remove_file("cuDNN/include/cudnn.h"),
        reports.set_job_memory(1024),
        reports.add_source_file(".bazelversion", "5.0.0"),
    )
    assert summarize_findings(run_preflight_subprocess(site)) == [
        ("compute capabilities", True),
        ("cuDNN", True),
        ("memory", True),
        ("Bazel", False),
    ]


def test_check_that_raises_adds_warning_after_its_earlier_findings(monkeypatch):
    def raise_after_finding(context):
        yield Finding("first", "cause", "remedy")
        raise KeyError("missing")

    monkeypatch.setattr(checks, "PREFLIGHT_CHECKS", {"failing": raise_after_finding})
    findings = checks.run_preflight_checks(None)
    assert summarize_findings(findings) == [("first", True), ("failing", False)]
    assert "KeyError: 'missing'" in findings[1].cause


def test_check_that_times_out_adds_warning_without_delaying_other_checks(monkeypatch):
    test_finished = threading.Event()

    def wait_for_test_end(context):
        test_finished.wait()
        return []

    preflight_checks = {"blocked": wait_for_test_end, "other": lambda _: [Finding("other", "cause", "remedy")]}
    monkeypatch.setattr(checks, "PREFLIGHT_CHECKS", preflight_checks)
    monkeypatch.setattr(checks, "CHECK_TIMEOUT", 0.5)
    findings = checks.run_preflight_checks(None)
    test_finished.set()
    assert summarize_findings(findings) == [("other", True), ("blocked", False)]
    assert "timed out after 0.5 s" in findings[1].cause


def test_python_checks_ignore_packages_of_pending_extensions(tmp_path):
    mismatched_protobuf = reports.add_protobuf("3.10.0", 3010000, "3.14.0")
    site = create_site(tmp_path, mismatched_protobuf, reports.REQUIRES_NUMPY, reports.hide_numpy)
    context = site.create_build_context()
    context.pending_modules = ["numpy", "google.protobuf"]
    assert list(check_python.check_interpreter(context)) == []
    assert list(check_python.check_protobuf_versions(context)) == []


def check_python_header(tmp_path, module_name):
    """Return the findings for a Python.h that includes a header from the module `module_name`, which sets CPATH."""
    site = create_site(tmp_path, reports.REQUIRES_NUMPY)
    site.write_file("include/Python.h", "#include <module_crypt.h>\n")
    site.env["CPATH"] = str(site.write_file("module/include/module_crypt.h", "").parent)
    site.modules[module_name] = ("1", tmp_path / "module")
    context = site.create_build_context()
    context.python = str(site.write_file("bin/python", f"#!/bin/sh\necho {tmp_path}/include\n"))
    return list(check_python.check_interpreter(context))


def test_python_header_that_needs_search_path_that_bazel_drops_is_rejected(tmp_path):
    (finding,) = check_python_header(tmp_path, "other")
    assert finding.fatal
    assert "module_crypt.h: No such file" in finding.cause


def test_python_header_that_needs_libxcrypt_module_is_accepted(tmp_path):
    assert check_python_header(tmp_path, "libxcrypt") == []


def test_header_version_of_rootless_protobuf_is_read_from_compiler_sysroot(tmp_path):
    add_compiler = reports.add_program("sysroot-g++", f'exec g++ --sysroot={tmp_path}/root "$@"')
    site = create_site(tmp_path, reports.add_protobuf("3.10.0", 3010000, "3.10.0"), add_compiler)
    site.modules["protobuf"] = ("3.10.0", None)
    header_path = f"root/usr/include/{check_python.PROTOBUF_VERSION_HEADER}"
    site.write_file(header_path, "#define GOOGLE_PROTOBUF_VERSION 3006001\n")
    context = site.create_build_context()
    context.cxx = "sysroot-g++"
    (finding,) = check_python.check_protobuf_versions(context)
    assert "3.6.1 for the headers" in finding.cause


@pytest.fixture
def real_bazel_context(tmp_path):
    """A build that requires Bazel 3 and has the real Bazel 4.0.0 on its PATH."""
    context = create_site(tmp_path, reports.REQUIRES_BAZEL_3).create_build_context()
    context.env["PATH"] = f"{get_tool_path('bazel-4/bin/bazel').parent}:{context.env['PATH']}"
    return context


def test_version_of_real_bazel_is_detected(real_bazel_context):
    (finding,) = check_bazel.check_bazel_version(real_bazel_context)
    assert "is version 4.0.0" in finding.cause


def test_helpers_of_real_bazel_are_accepted(real_bazel_context):
    assert list(check_bazel.check_bazel_helpers(real_bazel_context)) == []


@pytest.mark.parametrize(
    ("check", "expected_message"),
    [
        (check_bazel.check_bazel_version, "Bazel: bazel was not found on $PATH"),
        (check_python.check_interpreter, "Python: Cannot run python"),
    ],
    ids=["bazel", "python"],
)
def test_program_missing_from_path_is_rejected(tmp_path, check, expected_message):
    context = create_site(tmp_path).create_build_context()
    context.env["PATH"] = ""
    context.python = "python"
    (finding,) = check(context)
    assert finding.fatal
    assert str(finding).startswith(expected_message)


@pytest.mark.parametrize(
    ("memory_gb", "core_count", "thread_count", "steps", "expected_job_count"),
    [
        pytest.param(32, 48, None, [], 8, id="memory-limit"),
        pytest.param(32, 48, None, [reports.set_attributes(parallel=48)], 48, id="explicit-parallel"),
        pytest.param(32, 48, None, [reports.set_parameters(jvm_max_memory=16384)], 4, id="large-heap"),
        pytest.param(
            32, 48, None, [reports.add_cpp_files(1500), reports.add_program("stat", "echo tmpfs")], 6, id="tmpfs"
        ),
        pytest.param(32, 4, None, [], 4, id="core-limit"),
        pytest.param(256, 128, None, [], 48, id="easybuild-default"),
        pytest.param(256, 128, 158, [], 10, id="process-limit"),
        pytest.param(4, 48, None, [], 1, id="minimum"),
    ],
)
def test_job_count_respects_limits_unless_parallel_is_explicit(
    tmp_path, monkeypatch, memory_gb, core_count, thread_count, steps, expected_job_count
):
    monkeypatch.setattr(limits, "get_memory_limit_mb", lambda: memory_gb * 1024)
    monkeypatch.setattr(limits, "get_core_count", lambda: core_count)
    monkeypatch.setattr(limits, "get_available_thread_count", lambda: thread_count)
    context = create_site(tmp_path, *steps).create_build_context()
    assert jobs.compute_job_count(context) == expected_job_count


def check_requirement_with_extension(directory, name, version, module):
    """Return the findings for the requirement `absent-package >= 3` if the extension `name` has yet to be installed."""
    context = create_site(directory, reports.add_requirements("absent-package >= 3")).create_build_context()
    context.extensions = [Extension(name, version, [module], precedes_tensorflow=True)]
    context.pending_modules = [module]
    return list(check_wheel.check_requirements(context))


@pytest.mark.parametrize(
    ("name", "version", "module"),
    [
        ("Absent_Package", "3.1", "absent"),
        ("absent-package-python", "3.1", "google.absent"),
        ("other", "3.1", "google.absent_package"),
        ("absent-package", "abc123", "absent"),
    ],
)
def test_requirement_is_satisfied_by_extension_name_or_alias(tmp_path, name, version, module):
    assert check_requirement_with_extension(tmp_path, name, version, module) == []


@pytest.mark.parametrize(
    ("name", "version", "module", "expected_text"),
    [
        ("absent-package", "2.9", "absent", "the provided version is 2.9"),
        ("absent-package-plugin", "3.1", "absent_package_plugin", "which no extension or dependency provides"),
    ],
)
def test_requirement_is_not_satisfied_by_older_or_unrelated_extension(tmp_path, name, version, module, expected_text):
    (finding,) = check_requirement_with_extension(tmp_path, name, version, module)
    assert expected_text in finding.cause


@pytest.fixture
def unversioned_package_context(tmp_path):
    """A build whose environment contains the Python package `example` with version 0.0.0."""
    site = create_site(tmp_path)
    site.write_file("python/example-0.0.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 0.0.0\n")
    site.env["PYTHONPATH"] = str(tmp_path / "python")
    return site.create_build_context()


def test_pip_check_rejects_undeclared_unversioned_package(unversioned_package_context):
    (finding,) = check_wheel.run_pip_check(unversioned_package_context)
    assert finding.fatal
    assert "example has version 0.0.0" in finding.cause


def test_pip_check_accepts_package_in_unversioned_packages(unversioned_package_context):
    unversioned_package_context.unversioned_packages = ["Example"]
    assert list(check_wheel.run_pip_check(unversioned_package_context)) == []
