"""Commands that are interrupted, or that get unusual paths and labels. Real Bazel, fake TensorFlow."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import fakes
import pytest
import support
from sites import make_unittest_source

from ebtf.bazel import client
from ebtf.core.records import Status
from ebtf.core.results import RunResults


def wait_for_first_result(process, journal_path):
    while not (journal_path.exists() and journal_path.read_bytes().endswith(b"\n")):
        assert process.poll() is None
        time.sleep(0.05)


@pytest.fixture(scope="module", params=[signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def interrupted_run(request, tmp_path_factory):
    """A run that received a signal after quick_test had finished, and while slow_test had not."""
    root = tmp_path_factory.mktemp("interrupted")
    installation = fakes.FakeInstallation(root)
    installation.add_test("quick_test", make_unittest_source(a=f"open('{root}/quick', 'x')"))  # fails if it is rerun
    slow_body = f"while not os.path.exists('{root}/continue'): time.sleep(0.1)"
    installation.add_test("slow_test", make_unittest_source(a=slow_body))
    installation.save_suite()
    env = {**os.environ, **{name: str(value) for name, value in installation.env.items()}}
    command = [support.OFFLINE, sys.executable, "-m", "ebtf", "test", "prefix", "--jobs=2", "--output=interrupted"]
    with subprocess.Popen(command, env=env, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        wait_for_first_result(process, root / "interrupted/journal.jsonl")
        process.send_signal(request.param)
        process.wait()
        (root / "continue").touch()
        stdout = process.stdout.read() if request.param == signal.SIGTERM else ""
    return SimpleNamespace(installation=installation, signal_number=request.param, stdout=stdout)


@pytest.mark.xdist_group("interrupted-run")
class TestInterruptedRun:
    def test_completed_result_is_retained(self, interrupted_run):
        run = RunResults.load(interrupted_run.installation.root / "interrupted")
        assert [record.status for record in run.records] == [Status.PASSED, Status.NOT_RUN]
        if interrupted_run.signal_number == signal.SIGTERM:
            assert "To finish it: ebtf test" in interrupted_run.stdout

    def test_report_fails(self, interrupted_run):
        result = interrupted_run.installation.run_ebtf("report", "interrupted")
        assert (result.returncode, result.stdout.splitlines()[0]) == (1, "FAILED: 1 passed, 1 did not run")

    def test_failed_option_runs_only_the_remaining_test(self, interrupted_run):
        result, records = interrupted_run.installation.run_tests("--failed", "--since", "interrupted")
        assert result.returncode == 0
        assert [record.status for record in records.values()] == [Status.PASSED, Status.PASSED]


@pytest.fixture(scope="module")
def special_character_run(tmp_path_factory):
    """A run with special characters in its prefix, TMPDIR and label, and with damaged results of a previous run."""
    root = tmp_path_factory.mktemp("special")
    installation = fakes.FakeInstallation(root / "müller")
    installation.add_test("a", make_unittest_source(unselected="self.fail()"))
    installation.add_test("a,b@c", make_unittest_source(cpu="pass", gpu="self.skipTest('needs a GPU')"), flaky=True)
    installation.save_suite()
    (installation.prefix / "ebtf/results/results.json").write_text("{")
    (root / "a b").mkdir()
    result, records = installation.run_tests("--fork", "//tensorflow/python:a,b@c", TMPDIR=root / "a b")
    return SimpleNamespace(stdout=result.stdout, records=records, output_directory=installation.output_directory)


@pytest.mark.xdist_group("special-characters")
class TestSpecialCharacterRun:
    def test_only_the_selected_test_runs_and_passes(self, special_character_run):
        statuses = {name: record.status for name, record in special_character_run.records.items()}
        assert statuses == {"a,b@c": Status.PASSED}

    def test_console_and_html_report_show_skip_reason(self, special_character_run):
        assert "Cases: 1 passed, 1 skipped\n  1 skipped: needs a GPU" in special_character_run.stdout
        assert "1 skipped: needs a GPU" in (special_character_run.output_directory / "report.html").read_text()


def test_bazel_accepts_more_targets_than_fit_on_a_command_line(tmp_path):
    name = "a" * 200
    workspace = tmp_path / "workspace"
    fakes.write_file(workspace / "WORKSPACE", "")
    fakes.write_file(workspace / "BUILD", f'exports_files(["{name}"])')
    fakes.write_file(workspace / name, "")
    bazel = client.Bazel(
        workspace,
        tmp_path / "output",
        dict(os.environ),
        executable=support.get_tool_path("bazel-4-warm/bin/bazel"),
        startup_options=["--batch", *client.get_query_startup_options(4)],
    )
    events = list(bazel.stream_events("build", ["--nobuild"], [f"//:{name}"] * 40_000, tmp_path / "log"))
    assert any("targetConfigured" in event["id"] for event in events), (tmp_path / "log").read_text()


def test_scratch_directory_avoids_tmpdir_that_is_mounted_noexec(tmp_path):
    code = "from ebtf.bazel import client\nwith client.create_scratch_directory() as directory: print(directory)"
    script = 'mount -t tmpfs -o noexec none "$TMPDIR" && exec "$0" -c "$1"'
    result = support.run_offline("unshare", "-rm", "sh", "-c", script, sys.executable, code, env={"TMPDIR": tmp_path})
    assert result.stdout.startswith("/tmp/ebtf-"), result.stderr


def test_verify_runs_its_checks_through_the_python_wrapper_it_was_given(tmp_path):
    fakes.create_tensorflow_package(tmp_path / "lib/tensorflow")
    script = f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nPYTHONPATH={tmp_path}/lib exec {sys.executable} "$@"\n'
    wrapper = fakes.write_executable(tmp_path / "python", script)
    result = support.run_ebtf("verify", "--python", wrapper, "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["build"]["python"] == str(wrapper)
    assert "bootstrap.py verify.run_checks" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize(
    ("label", "expected_message"),
    [
        ("//tensorflow/pyton/...", "Did you mean 'python'?"),
        ("//tensorflow:a_test", "has no BUILD file"),
        ("//tensorflow/python:absent_test", "no such target"),
    ],
)
def test_wrong_label_with_source_does_not_blame_bazel_version(tmp_path, label, expected_message):
    fakes.create_tensorflow_package(tmp_path / "lib/tensorflow")
    fakes.write_file(tmp_path / "source/configure.py", "")
    fakes.write_file(tmp_path / "source/.bazelversion", "3.1.0")
    fakes.write_file(tmp_path / "source/tensorflow/tf_version.bzl", 'TF_VERSION = "2.4.0"')
    fakes.write_file(tmp_path / "source/tensorflow/python/BUILD", "")
    options = ["--python", sys.executable, "--bazel", support.get_tool_path("bazel-4-warm/bin/bazel"), "--list"]
    result = support.run_ebtf(
        "test", "--source=source", *options, label, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "lib"}
    )
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert ".bazelversion" not in result.stderr


def test_fetch_rejects_directory_as_easyconfig(tmp_path):
    result = support.run_ebtf("fetch", tmp_path)
    assert result.returncode == 2
    assert result.stderr == f"ebtf fetch: {tmp_path} is a directory. Pass the path or name of an easyconfig.\n"
