"""`ebtf test PREFIX` runs a stored suite with its stored settings. Real Bazel, fake TensorFlow."""

import sys
from pathlib import Path

import fakes
import pytest
import support
from sites import make_unittest_source

from ebtf.core.records import Status, TestResult
from ebtf.core.results import RunResults


def test_cases_and_logs_are_read_when_site_configures_remote_cache(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("skipped_test", make_unittest_source(a="self.skipTest('not here')"))
    installation.add_test("failing_test", make_unittest_source(a="self.assertEqual(1, 2)"))
    installation.save_suite()
    fakes.write_file(tmp_path / "bazelrc", "build --remote_cache=grpc://127.0.0.1:9092\n")
    real_bazel = support.get_tool_path("bazel-4-warm/bin/bazel")
    script = f'#!/bin/sh\n[ "$1" = --version ] || set -- --bazelrc={tmp_path}/bazelrc "$@"\nexec {real_bazel} "$@"\n'
    bazel = fakes.write_executable(tmp_path / "bazel", script)
    cache_command = [support.get_tool_path("tensorflow-2.4/bin/python"), Path(__file__).with_name("remote_cache.py")]
    test_command = [sys.executable, "-m", "ebtf", "test", "prefix", "--no-fork", "--bazel", bazel, "--output", "run"]

    result = support.run_offline(*cache_command, *test_command, env=installation.env, cwd=tmp_path)
    assert "GetCapabilities" in result.stdout, result.stderr
    records = fakes.load_results_by_name(tmp_path / "run")
    assert records["skipped_test"].status is Status.EMPTY
    assert "1 != 2" in records["failing_test"].message


def test_tests_start_in_order_of_decreasing_previous_duration(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    for index in range(12):
        body = f"open('{tmp_path}/order', 'a').write('{index} ')"
        installation.add_test(f"t{index:02}_test", make_unittest_source(a=body))
    installation.save_suite()
    previous_run = RunResults.load(installation.prefix)
    for index, test in enumerate(installation.tests):
        previous_run.records.append(TestResult(test.label, Status.PASSED, duration_seconds=1 + index))
    previous_run.save()

    installation.run_tests("--jobs=1", "--no-fork", "--bazel", support.get_tool_path("bazel-6/bin/bazel"))
    start_order = list(map(int, (tmp_path / "order").read_text().split()))
    assert min(start_order[:3]) > max(start_order[-3:])  # Bazel's threads may swap adjacent tests


def test_stored_settings_apply_to_test_and_triage_and_expand_in_current_environment(tmp_path):
    proxy_url = "http://me:s3cret@127.0.0.1:9"
    installation = fakes.FakeInstallation(tmp_path)
    body = f"open('{tmp_path}/values', 'a').write('%(X)s %(Y)s %(https_proxy)s\\n' % os.environ)\nself.fail()"
    installation.add_test("environment_test", make_unittest_source(a=body))
    testopts = "--test_env=X --test_env=Y=$X --test_env=https_proxy=$https_proxy"
    installation.save_suite(testopts, shell_prefix="export X=1 && ", job_count=3)
    installation.env["https_proxy"] = proxy_url

    installation.run_tests()
    output_directory = installation.output_directory
    installation.run_ebtf("triage", output_directory, "--tries", "1", "--output", "triage")
    assert (tmp_path / "values").read_text() == f"1 1 {proxy_url}\n" * 2
    assert "--local_test_jobs=3" in (output_directory / "commands.log").read_text()
    assert (tmp_path / "triage").is_dir()
    assert not support.find_files_containing("s3cret", installation.prefix, output_directory, tmp_path / "triage")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["prefix", "//tensorflow/python:god_test"], "Did you mean '//tensorflow/python:good_test'?"),
        (["prefix", "--failed"], "--failed selects nothing"),
        (["prefix", "--bazel", "/no/bazel"], "Cannot find the program /no/bazel"),
        (["prefix", "--python", "python"], "require --source"),
        (["source"], "contains no ebtf/installation.json"),
        (["--source", "prefix"], "not the root of a TensorFlow source tree"),
    ],
)
def test_invalid_arguments_exit_with_usage_error_and_message(tmp_path, arguments, expected_message):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("good_test", make_unittest_source(a="pass"))
    installation.save_suite()
    result = installation.run_ebtf("test", *arguments)
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
