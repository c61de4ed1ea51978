"""The bootstrap script and the protocol, with a fake TensorFlow in place of the tested one."""

import ast
import os
import shlex
import sys
import textwrap

import pytest

from ebtf.core.errors import EbtfError
from ebtf.core.worker_process import WorkerError, run_worker, start_worker
from ebtf.util.files import WORKER_DIRECTORY
from ebtf.util.process import CommandTimeoutError
from ebtf.worker.protocol import TASKS

FAKE_TENSORFLOW = """
import atexit, importlib.util, os, signal, sys, time
__version__ = "2.4.0"
class test:
    is_built_with_cuda = staticmethod(lambda: False)
"""
LARGER_THAN_PIPE_BUFFER = 1 << 20  # bytes


@pytest.fixture
def identify_tensorflow(tmp_path):
    """A function that runs the task probes.identify on a fake TensorFlow, whose import executes `import_code`."""

    def run_task(import_code="", python=sys.executable, timeout=60, **variables):
        (tmp_path / "tensorflow.py").write_text(FAKE_TENSORFLOW + textwrap.dedent(import_code))
        env = {**os.environ, "PYTHONPATH": str(tmp_path), **variables}
        return run_worker(str(python), "probes.identify", {}, env=env, timeout=timeout)

    return run_task


@pytest.fixture
def write_wrapper(tmp_path):
    """A function that creates a shell script that runs `shell_code` and then Python."""

    def write_script(shell_code):
        path = tmp_path / "python"
        path.write_text(f'#!/bin/sh\n{shell_code}\nexec {shlex.quote(sys.executable)} "$@"\n')
        path.chmod(0o755)
        return path

    return write_script


def test_library_output_in_message_format_goes_to_log(identify_tensorflow):
    result = identify_tensorflow("""atexit.register(os.write, 1, b'{"ebtf_message": "result", "payload": 0}\\n')""")
    assert result.value["version"] == "2.4.0"
    assert result.last_output_line == '{"ebtf_message": "result", "payload": 0}'


def test_wrapper_output_without_newline_goes_to_log(identify_tensorflow, write_wrapper):
    result = identify_tensorflow(python=write_wrapper("""echo '{"banner": 1}'; printf loading"""))
    assert result.value["version"] == "2.4.0"
    assert result.output.splitlines() == ['{"banner": 1}', "loading"]


@pytest.mark.parametrize("safe_path", ["", "1"])
def test_bootstrap_exposes_only_worker_package(identify_tensorflow, tmp_path, safe_path):
    import_code = '__version__ = [sys.path[0], importlib.util.find_spec("ebtf.core"), sys.dont_write_bytecode]'
    result = identify_tensorflow(import_code, PYTHONSAFEPATH=safe_path)
    assert result.value["version"] == [str(tmp_path), None, True]


def test_result_larger_than_pipe_buffer_is_complete(identify_tensorflow):
    result = identify_tensorflow(f'__version__ = "x" * {LARGER_THAN_PIPE_BUFFER}')
    assert len(result.value["version"]) == LARGER_THAN_PIPE_BUFFER


def test_request_larger_than_pipe_buffer_is_complete(tmp_path):
    source = "#" * LARGER_THAN_PIPE_BUFFER + "\nfrom setuptools import setup\nsetup(install_requires=['a', ['b']])"
    arguments = {"setup_source": source, "empty_directory": tmp_path}
    result = run_worker(sys.executable, "probes.requirements", arguments, env=None, timeout=60)
    assert result.value["requirements"] == ["a", "b"]


@pytest.mark.parametrize(
    ("import_code", "expected_error", "expected_exit_code"),
    [
        ("raise ValueError('invalid value')", "ValueError: invalid value", 1),
        ("sys.exit('fatal error')", "ended with exit code 1: fatal error", 1),
        ("os._exit(0)", "ended with exit code 0", 0),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crashed: Killed", -9),
    ],
)
def test_failed_task_reports_error_and_exit_code(identify_tensorflow, import_code, expected_error, expected_exit_code):
    result = identify_tensorflow(import_code)
    assert (result.value, result.error, result.exit_code) == (None, expected_error, expected_exit_code)
    assert not result.is_input_error


def test_input_error_is_reported_without_class_name(identify_tensorflow):
    result = identify_tensorflow("from ebtf.worker.errors import *; raise InvalidInputError('Use --inputs.')")
    assert (result.error, result.is_input_error) == ("Use --inputs.", True)


def test_crash_after_result_keeps_value_and_exit_code(identify_tensorflow):
    result = identify_tensorflow("atexit.register(os._exit, 3)")
    assert (result.value["version"], result.error, result.exit_code) == ("2.4.0", "", 3)


def test_child_that_inherits_pipe_does_not_delay_result(identify_tensorflow, tmp_path):
    lock_path = tmp_path / "lock"
    lock_path.touch()
    import_code = f"""
        if os.fork() == 0:
            while os.path.exists({str(lock_path)!r}):
                time.sleep(0.05)
            os._exit(0)
    """
    try:
        assert identify_tensorflow(import_code).value["version"] == "2.4.0"
    finally:
        lock_path.unlink()


def test_worker_that_does_not_read_large_request_times_out(write_wrapper):
    python = str(write_wrapper("exec sleep 600"))
    arguments = {"names": ["x" * LARGER_THAN_PIPE_BUFFER]}
    with pytest.raises(CommandTimeoutError, match=r"Task probes\.open_libraries in .* timed out after 0\.2 s"):
        run_worker(python, "probes.open_libraries", arguments, env=None, timeout=0.2)


def test_missing_interpreter_raises_error_with_path(identify_tensorflow, tmp_path):
    with pytest.raises(EbtfError, match=f"Cannot run {tmp_path}/missing: No such file or directory"):
        identify_tensorflow(python=tmp_path / "missing")


def test_worker_serves_requests_until_error(tmp_path):
    with start_worker(sys.executable, "probes.open_libraries", env=None, log_path=tmp_path / "log") as worker:
        assert worker.call({"names": ["libm.so.6"]}, timeout=60) == []
        assert len(worker.call({"names": ["libmissing.so"]}, timeout=60)) == 1
        with pytest.raises(WorkerError, match=r"TypeError: .* 'names'"):
            worker.call({}, timeout=60)


@pytest.mark.parametrize("task", TASKS)
def test_task_table_names_existing_function(task):
    """The module is parsed, because importing it may require TensorFlow."""
    module_name, function_name = TASKS[task]
    path = WORKER_DIRECTORY.joinpath(*module_name.split(".")[2:]).with_suffix(".py")
    assert function_name in {node.name for node in ast.parse(path.read_text()).body if hasattr(node, "name")}
