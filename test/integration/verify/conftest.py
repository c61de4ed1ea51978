"""Fixtures for the tests that use real TensorFlow wheels."""

import json
import subprocess
from pathlib import Path

import pytest
from support import get_tool_path, run_offline

from ebtf.core.worker_process import get_module_command

TEST_DIRECTORY = Path(__file__).parent
SCRIPT_DIRECTORY = TEST_DIRECTORY / "inside"  # scripts that run inside the tested Python


@pytest.fixture(scope="session")
def tensorflow_2_4_python():
    return get_tool_path("tensorflow-2.4/bin/python")


@pytest.fixture(scope="session")
def newest_tensorflow_python():
    return get_tool_path("tensorflow-newest/bin/python")


@pytest.fixture(scope="session")
def make_faulty_libm_env(tmp_path_factory):
    """A function that returns the environment variables that inject `fault` into libm. See wrong_libm.c."""
    library = tmp_path_factory.mktemp("libm") / "wrong_libm.so"
    options = ["-shared", "-fPIC", "-Wl,--no-as-needed", "-lm", "-ldl"]
    subprocess.run(["gcc", TEST_DIRECTORY / "wrong_libm.c", "-o", library, *options], check=True)
    return lambda fault: {"LD_PRELOAD": library, "WRONG_LIBM": fault}


@pytest.fixture(scope="session")
def run_in_tensorflow():
    """A function that runs a script of SCRIPT_DIRECTORY with `ebtf.worker` importable, and parses its JSON output."""

    def run_script(python, script_name, *arguments):
        argv = get_module_command(python, Path(script_name).stem, *arguments)
        process = run_offline(*argv, env={"PYTHONPATH": SCRIPT_DIRECTORY})
        assert process.returncode == 0, process.stderr[-3000:]
        return json.loads(process.stdout.splitlines()[-1])

    return run_script
