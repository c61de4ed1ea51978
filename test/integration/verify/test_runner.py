"""Running the checks: a crash or a timeout fails only one check, and each device is checked separately."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from support import run_ebtf

from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.core.worker_process import get_module_command
from ebtf.host.gpus import Gpu
from ebtf.host.node import Node
from ebtf.verify import runner, verify_installation

SCRIPT_DIRECTORY = Path(__file__).parent / "inside"


@pytest.fixture
def run_fake_checks(tmp_path):
    """A function that runs checks with the `behaviours` of fake_checks.py, and returns the results on `device`."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join(get_module_command(sys.executable, "fake_checks"))} "$@"\n')
    python.chmod(0o755)

    def run_checks(behaviours, gpu_ids=(), device="cpu", timeout=60, location="", cuda="", **variables):
        node = Node("node", "x86_64", gpus=[Gpu(gpu_id) for gpu_id in gpu_ids])
        build = BuildInfo("2.4.0", python=str(python), location=location, cuda=cuda)
        env = {**os.environ, "PYTHONPATH": str(SCRIPT_DIRECTORY), "FAKE_CHECKS": behaviours, **variables}
        return {
            result.label.partition(":")[2]: result
            for result in verify_installation(build, node, env, tmp_path, timeout)
            if result.device == device and "/audit:" not in result.label
        }

    return run_checks


def get_statuses(results):
    """Return the status of each of `results` by name, except for those of the runtime checks that passed."""
    return {
        name: result.status.value
        for name, result in results.items()
        if name not in ("import", "exit") or result.status is not Status.PASSED
    }


@pytest.mark.parametrize(
    ("behaviour", "expected_message"), [("crash", "crashed: Segmentation fault"), ("exit", "ended with exit code 0")]
)
def test_process_exit_fails_one_check_and_later_checks_run(run_fake_checks, behaviour, expected_message):
    results = run_fake_checks(f"pass {behaviour} pass")
    assert get_statuses(results) == {"0-pass": "passed", f"1-{behaviour}": "failed", "2-pass": "passed"}
    assert results["exit"].status is Status.PASSED
    assert results[f"1-{behaviour}"].crashed
    assert results[f"1-{behaviour}"].message == expected_message


@pytest.mark.parametrize(
    ("behaviour", "expected_status", "expected_message"),
    [
        ("raise", Status.FAILED, "ValueError: invalid value"),
        ("fail", Status.FAILED, "incorrect sum"),
        ("skip", Status.SKIPPED, "not applicable"),
    ],
)
def test_exception_class_determines_status_and_message(run_fake_checks, behaviour, expected_status, expected_message):
    result = run_fake_checks(behaviour)[f"0-{behaviour}"]
    assert (result.status, result.message, result.crashed) == (expected_status, expected_message, False)


def test_check_output_goes_to_log_of_that_check(run_fake_checks, tmp_path):
    results = run_fake_checks("raise pass")
    assert "diagnostic output" in (tmp_path / results["0-raise"].log_path).read_text()
    assert not results["1-pass"].log_path


def test_hung_check_times_out_and_logs_traceback(run_fake_checks, tmp_path):
    results = run_fake_checks("hang pass", timeout=3)
    assert get_statuses(results) == {"0-hang": "timed out", "1-pass": "passed"}
    assert results["0-hang"].message == "timed out after 3 s"
    assert "fake_checks.py" in (tmp_path / results["0-hang"].log_path).read_text()


def test_crash_at_interpreter_exit_fails_exit_check(run_fake_checks):
    results = run_fake_checks("abort_at_exit pass")
    assert get_statuses(results) == {"0-abort_at_exit": "passed", "1-pass": "passed", "exit": "failed"}
    assert results["exit"].message == "crashed: Aborted"


def test_checks_after_crash_limit_do_not_run(run_fake_checks, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CRASHES", 2)
    results = run_fake_checks("crash crash pass")
    assert get_statuses(results) == {"0-crash": "failed", "1-crash": "failed", "2-pass": "did not run"}


def test_import_from_another_installation_discards_all_results(run_fake_checks, tmp_path):
    results = run_fake_checks("pass", location=str(tmp_path), FAKE_LOCATION="/another/installation")
    assert {name: result.status for name, result in results.items()} == {"import": Status.WRONG_INSTALLATION}


def test_cpu_checks_do_not_see_gpus(run_fake_checks):
    results = run_fake_checks("fail_on_faulty_gpu", CUDA_VISIBLE_DEVICES="3")
    assert get_statuses(results) == {"0-fail_on_faulty_gpu": "passed"}


def test_failure_on_one_gpu_names_that_gpu(run_fake_checks):
    results = run_fake_checks("pass fail_on_faulty_gpu", gpu_ids=["2", "3"], device="gpu", cuda="11.0")
    assert get_statuses(results) == {"0-pass": "passed", "1-fail_on_faulty_gpu": "failed"}
    failure = results["1-fail_on_faulty_gpu"]
    assert failure.message == "GPU 3: Op.float32: incorrect result"
    assert failure.details["gpus"] == {"2": "passed", "3": "failed"}


@pytest.mark.parametrize(
    ("gpu_ids", "cuda", "expected_reason"), [([], "11.0", "no visible GPU"), (["0"], "", "no CUDA")]
)
def test_unchecked_gpu_is_reported_as_skipped(run_fake_checks, gpu_ids, cuda, expected_reason):
    (result,) = run_fake_checks("pass", gpu_ids=gpu_ids, device="gpu", cuda=cuda).values()
    assert result.status is Status.SKIPPED
    assert expected_reason in result.message


def test_verify_with_broken_tensorflow_exits_with_failure(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('libcudnn.so.8: cannot open shared object file')")
    process = run_ebtf("verify", "--python", sys.executable, "--output", tmp_path / "out", env={"PYTHONPATH": tmp_path})
    assert process.returncode == 1
    assert "libcudnn.so.8" in process.stdout


def test_verify_without_tensorflow_exits_with_usage_error(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError(\"No module named 'tensorflow'\")")
    process = run_ebtf("verify", "--python", sys.executable, cwd=tmp_path, env={"PYTHONPATH": tmp_path})
    assert process.returncode == 2
    assert "has no TensorFlow" in process.stderr
