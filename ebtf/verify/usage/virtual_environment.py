"""Check that TensorFlow works in a virtual environment that a user creates on top of the installation."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ebtf.core.records import Status, TestResult
from ebtf.util.logs import format_single_line
from ebtf.util.process import run_command
from ebtf.verify.usage.inventory import Inventory
from ebtf.verify.usage.launcher import Launcher
from ebtf.verify.usage.results import create_result

USER_MODULE = "ebtf_user_package"


def check_virtual_environment(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Create a virtual environment with one package, and import that and TensorFlow with its interpreter."""
    if inventory.is_virtual_environment:  # a nested one would not inherit its packages
        return create_result(Status.SKIPPED, "the tested Python is already in a virtual environment")
    with open(launcher.python, "rb") as executable:
        if executable.read(2) == b"#!":  # a virtual environment would bypass the script, and lose what it sets up
            return create_result(Status.SKIPPED, "the tested Python is a wrapper script")
    with tempfile.TemporaryDirectory(prefix="ebtf-venv-") as directory:
        argv = [launcher.python, "-B", "-m", "venv", "--system-site-packages", "--without-pip", directory]
        process = run_command(argv, launcher.timeout, launcher.env, cwd=directory)
        site_directory = next(Path(directory).glob("lib/python*/site-packages"), None)
        if process.returncode or not site_directory:
            error = format_single_line(process.stderr.strip().rpartition("\n")[2])
            return create_result(Status.FAILED, f"`python -m venv --system-site-packages` fails: {error}")
        (site_directory / f"{USER_MODULE}.py").write_text("import tensorflow\n")
        search_path = f"{directory}/bin:{launcher.env.get('PATH', '')}"
        launcher = replace(launcher, python=f"{directory}/bin/python")
        launcher = launcher.with_variables(VIRTUAL_ENV=directory, PATH=search_path)
        result, _ = launcher.run_steps("imports.import_modules", names=[USER_MODULE, "tensorflow"])
    if result.status is not Status.PASSED:
        return replace(result, message=f"in a virtual environment: {result.message}")
    if (location := result.details["location"]) != str(inventory.location):
        message = f"a virtual environment imports TensorFlow from {location} instead of {inventory.location}"
        return create_result(Status.FAILED, message)
    return create_result(Status.PASSED)
