"""An installation that fails its tests, is published with exclusions, and is rebuilt.

Each fixture takes the site one step further, and returns what the tests need to know of that step. No test changes or
reads the site itself, so the tests can run in any order.
"""

import json
import os
from types import SimpleNamespace

import pytest
from sites import Site, make_unittest_source

from ebtf.core.records import BUILD_TREE, INSTALLED, Status

pytestmark = pytest.mark.xdist_group("failed-installation")
FAILING_TESTS = {
    "conv2d_test": (Status.FAILED, "AssertionError: 1 != 2"),
    "slow_test": (Status.TIMED_OUT, "Stopped after"),
    "crash_test": (Status.FAILED, "SIGSEGV"),
    "syntax_test": (Status.NOT_BUILT, "undeclared_name"),
    "abort_test": (Status.FAILED, "Check failed: 1 == 2"),
    "early_exit_test": (Status.FAILED, "before it reached its end"),
    "tree_exit_test": (Status.FAILED, "before it reached its end"),
    "late_abort_test": (Status.FAILED, "SIGABRT"),
}
# These two programs follow GoogleTest's protocol.
STDIO = "#include <cstdio>\n#include <cstdlib>\n"
EARLY_EXIT = STDIO + 'int main() { fopen(getenv("TEST_PREMATURE_EXIT_FILE"), "w"); exit(0); }'
LATE_ABORT = (
    STDIO
    + """int main() {
    FILE* report = fopen(getenv("XML_OUTPUT_FILE"), "w");
    fputs("<testsuite><testcase classname='T' name='known'><failure/></testcase></testsuite>", report);
    fclose(report);
    abort();
}"""
)


def get_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in directory.rglob("*")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("failed-installation"))
    site.add_test("conv2d_test", make_unittest_source(sum="self.assertEqual(1, 2)"))
    site.add_test("slow_test", make_unittest_source(sleep="time.sleep(600)"), tags=["slow"])
    site.add_test("crash_test", make_unittest_source(crash="os.kill(os.getpid(), 11)"))
    site.add_test("syntax_test", "int main() { return undeclared_name; }")
    site.add_test("abort_test", '#include <cstdio>\nint main() { puts("F a.cc:1] Check failed: 1 == 2"); return 1; }')
    site.add_test("early_exit_test", EARLY_EXIT)
    site.add_test("tree_exit_test", make_unittest_source(a="self.fail()", b="os._exit(0)"), tags=["no_pip"])
    site.add_test("late_abort_test", LATE_ABORT)
    site.run_ebtf("exclusions", "add", "//tensorflow/core:late_abort_test", "--case", "T.known", "--reason", "one case")
    site.add_test("empty_test", make_unittest_source())
    site.add_test("medium_test", make_unittest_source(never="self.fail()"), size="medium")
    site.add_test(
        "unpacked_test", make_unittest_source(tree="assert 'runfiles' in tensorflow.__file__"), tags=["no_pip"]
    )
    site.set_parameters(
        testopts="--test_timeout=6", test_tag_filters_cpu="-gpu", test_targets=["-//tensorflow/core:gone_test"]
    )
    site.set_parameters(prebuildopts="echo using $https_proxy; ")
    return site


@pytest.fixture(scope="module")
def failed(site):
    result = site.assert_rejected("tests and checks failed", https_proxy="http://me:s3cret@127.0.0.1:9")
    results_directory = (site.prefix / "ebtf/results").resolve()
    return SimpleNamespace(
        output=result.stdout,
        log=site.read_log(result),
        records=site.load_records(),
        results_directory=results_directory,
        result_files=set(results_directory.rglob("*")),
        compiled_sources=site.get_compiled_sources(result),
        bazel_processes=site.list_bazel_processes(),
        diagnosis=site.run_ebtf("diagnose", site.find_log_file(result)).stdout,
        has_module=site.module_file.exists(),
    )


@pytest.fixture(scope="module")
def module_only(site, failed):
    return SimpleNamespace(result=site.run_eb("--module-only"), has_module=site.module_file.exists())


@pytest.fixture(scope="module")
def published(site, failed, module_only):
    assert site.run_ebtf("exclusions", "remove", "late_abort_test").returncode == 0
    site.add_exclusion(*(failed.records[name].label for name in FAILING_TESTS))
    result = site.assert_success()
    return SimpleNamespace(
        compiled_sources=site.get_compiled_sources(result),
        module_text=site.module_file.read_text(),
        records=site.load_records(),
        build_entries=os.listdir(site.root / "build"),
        software_entries=os.listdir(site.prefix.parent),
        stored_json={file.name: file.read_text() for file in (site.prefix / "ebtf").rglob("*.json")},
    )


@pytest.fixture(scope="module")
def retested(site, published):
    times_before = get_modification_times(site.prefix)
    result = site.run_ebtf("test", site.prefix, "--output", "again", MODULEPATH="", PYTHONPATH=site.source_directory)
    assert result.returncode == 0, result.stdout + result.stderr
    records = site.load_records(site.root / "again")
    return SimpleNamespace(records=records, times_before=times_before, times=get_modification_times(site.prefix))


@pytest.fixture(scope="module")
def broken_rebuild(site, retested):
    commands = "postinstallcmds = ['rm %(installdir)s/lib/*/*/tensorflow/python/math_ops.py']"
    site.edit_easyconfig("moduleclass", f"{commands}\nmoduleclass")
    site.assert_rejected("cannot import name 'math_ops'", "--rebuild")
    return SimpleNamespace(
        module_text=site.module_file.read_text(),
        computed_sum=site.evaluate_expression("__import__('tensorflow.python.math_ops').python.math_ops.add(1, 2)"),
        records=site.load_records(site.layout.get_auxiliary_path("failed")),
    )


@pytest.fixture(scope="module")
def forced_rebuild(site, broken_rebuild):
    site.install_snappy(header=2, library=3)
    return SimpleNamespace(
        output=site.assert_success("--rebuild", "--ignore-test-failure").stdout,
        snappy_versions=site.evaluate_expression("tf.kernels.snappy_header(), tf.kernels.snappy_library()"),
        records=site.load_records(),
    )


def test_failed_installation_leaves_no_module_and_no_bazel_server(failed):
    assert not failed.has_module
    assert failed.bazel_processes == []


@pytest.mark.parametrize("name", FAILING_TESTS)
def test_failing_test_is_printed_with_error_and_log(failed, name):
    expected_status, expected_error = FAILING_TESTS[name]
    record = failed.records[name]
    log_file = failed.results_directory / record.log_path
    assert record.status is expected_status
    assert expected_error in record.message
    assert log_file in failed.result_files
    for text in (record.label, expected_error, str(log_file)):
        assert text in failed.output


def test_other_tests_run_and_record_their_location(failed):
    locations = {
        name: record.tested_against for name, record in failed.records.items() if record.status is Status.PASSED
    }
    assert locations == {"math_ops_test": INSTALLED, "kernels_test": BUILD_TREE, "unpacked_test": BUILD_TREE}
    assert failed.records["empty_test"].status is Status.EMPTY
    assert "medium_test" not in failed.records


def test_easybuild_log_masks_proxy_password(failed):
    assert "using http://***@127.0.0.1:9" in failed.log
    assert "s3cret" not in failed.log + failed.output


def test_diagnose_prints_verdict_from_easybuild_log(failed):
    assert "of TensorFlow's tests and checks failed" in failed.diagnosis
    assert "conv2d_test" in failed.diagnosis


def test_output_lists_system_and_bundled_libraries(failed):
    assert "system libraries: snappy" in failed.output
    assert "bundled: curl (cURL is not a dependency)" in failed.output


def test_module_only_rejects_failed_installation(module_only):
    assert module_only.result.returncode > 0
    assert "conv2d_test" in module_only.result.stdout
    assert not module_only.has_module


def test_second_attempt_with_exclusions_compiles_nothing(failed, published):
    assert failed.compiled_sources >= {"arithmetic.cc", "platform.cc"}  # and the tests that compile with the wheel
    assert published.compiled_sources == set()
    assert published.records["slow_test"].exclusion.reason == "broken on purpose"


def test_successful_installation_removes_temporary_directories(site, published):
    assert published.build_entries == []
    assert published.software_entries == [site.prefix.name]


def test_stored_files_have_format_versions_and_no_builder_variables(published):
    expected = {"results.json": 3, "suite.json": 4, "files.json": 1, "installation.json": 3}
    assert {name: json.loads(published.stored_json[name])["format"] for name in expected} == expected
    assert "EBTF_EXCLUSIONS" not in published.stored_json["installation.json"]


def test_stored_suite_runs_without_modifying_installation(retested):
    assert retested.records["math_ops_test"].status is Status.PASSED
    assert retested.records["kernels_test"].status is Status.SKIPPED
    assert retested.times == retested.times_before


def test_failed_rebuild_leaves_published_build_working(published, broken_rebuild):
    assert broken_rebuild.module_text == published.module_text
    assert broken_rebuild.computed_sum == "3"
    assert broken_rebuild.records["math_ops_test"].status is Status.FAILED


def test_library_changed_in_place_is_recompiled(forced_rebuild):
    assert forced_rebuild.snappy_versions == "2 3"


def test_ignore_test_failure_publishes_and_stores_failure(forced_rebuild):
    assert "Test failure ignored" in forced_rebuild.output
    assert forced_rebuild.records["math_ops_test"].status is Status.FAILED
