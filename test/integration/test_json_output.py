"""The --json keys and check labels of 0.2.0, for the commands that need EasyBuild, Bazel or TensorFlow."""

import json
import os

import fakes
import pytest
import support
from sites import Site, make_unittest_source
from stored_files import CHECK_LABELS, assert_has_fixture_keys


def get_checked_output(process):
    """Assert that the exit code of `process` agrees with the "passed" key of its JSON output, and return the output.

    Either verdict is accepted, because the numerical checks and the benchmark depend on the machine.
    """
    assert process.stdout, process.stderr
    passed = json.loads(process.stdout).get("passed", True)
    is_benchmark = "//verify/speed:" in process.stdout  # on a busy machine, it is inconclusive
    assert process.returncode in ({0} if passed else {1, 2} if is_benchmark else {1}), process.stderr
    return process.stdout


@pytest.fixture
def run_with_tensorflow(tmp_path):
    """Return a function that runs `ebtf ARGUMENTS --json` with TensorFlow 2.4, and returns its output."""

    def run_command(*arguments):
        python = support.get_tool_path("tensorflow-2.4/bin/python")
        env = support.write_skip_exclusion(tmp_path / "exclusions", "//verify/usage:all")
        process = support.run_ebtf(*arguments, "--python", python, "--json", cwd=tmp_path, env=env)
        return get_checked_output(process)

    return run_command


def assert_has_released_labels(output, *groups):
    """Assert that the JSON `output` has a result for each check of release 0.2.0 in `groups`."""
    prefixes = tuple(f"//verify/{group}" for group in groups)
    expected_labels = {label for label in CHECK_LABELS if label.startswith(prefixes)}
    assert expected_labels
    assert {record["label"] for record in json.loads(output)["records"]} >= expected_labels


def test_verify_json_has_released_keys_and_labels(run_with_tensorflow):
    output = run_with_tensorflow("verify")
    assert_has_fixture_keys("verify", output)
    audits = [f"audit:{name}" for name in ("capabilities", "files", "instructions", "one_ssl", "system_libs")]
    assert_has_released_labels(output, "runtime", "ops", "models", "xla", "saving", "libraries", *audits)


def test_speed_json_has_released_keys(run_with_tensorflow):
    assert_has_fixture_keys("speed", run_with_tensorflow("speed", "--short"))


def test_trace_and_compare_json_have_released_keys_and_labels(run_with_tensorflow):
    assert_has_fixture_keys("trace", run_with_tensorflow("trace", "recording"))
    output = run_with_tensorflow("compare", "recording", "recording")
    assert_has_fixture_keys("compare", output)
    assert_has_released_labels(output, "compare")


def test_check_json_has_released_keys(tmp_path):
    site = Site(tmp_path)
    site.set_parameters(test_fork="invalid")
    process = site.run_ebtf("check", "--json", site.easyconfig)
    assert process.returncode == 1, process.stderr
    assert "test_fork" in process.stdout
    assert_has_fixture_keys("check", process.stdout)


def test_fetch_json_has_released_keys(tmp_path):
    site = Site(tmp_path)
    process = site.run_ebtf("fetch", "--json", site.easyconfig)
    assert process.returncode == 0, process.stderr
    assert_has_fixture_keys("fetch", process.stdout)


def test_test_json_has_released_keys(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("known_test", make_unittest_source(bad="self.fail()"))
    installation.add_test("new_test", make_unittest_source(bad="self.fail()"))
    installation.save_suite(use_fork_server=False)
    installation.run_ebtf("exclusions", "add", "//tensorflow/python:known_test", "--expect=fail", "--reason=Known.")
    search_path = f"{fakes.create_nvidia_smi(tmp_path / 'bin', [40960])}:{os.environ['PATH']}"
    process, _ = installation.run_tests("--json", PATH=search_path, CUDA_VISIBLE_DEVICES="0")
    assert process.returncode == 1, process.stderr
    assert_has_fixture_keys("test", process.stdout)
