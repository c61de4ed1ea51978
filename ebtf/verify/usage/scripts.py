"""Check that the console scripts of TensorFlow and of the packages that it requires start."""

import os
import re
import shutil
from importlib.metadata import EntryPoint
from pathlib import Path

from ebtf.core.records import CaseResult, Status, TestResult
from ebtf.verify.usage.inventory import Inventory
from ebtf.verify.usage.launcher import Launcher
from ebtf.verify.usage.packages import Distribution
from ebtf.verify.usage.results import add_cases, create_case, create_result

# In TensorFlow's releases, the entry points of these scripts take an argument, so calling them is a TypeError.
UNCALLABLE_SCRIPTS = ("estimator_ckpt_converter", "import_pb_to_tensorboard")
# The interpreter of a script. pip uses the second form if the path is too long for the first.
_INTERPRETER = re.compile(r"""#!/bin/sh\n'''exec' (?:["']([^"']+)["']|(\S+))|#! ?(?:/usr/bin/env +(?:-S +)?)?(\S+)""")


def check_scripts(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Run the scripts of TensorFlow and TensorBoard with --help, and load the entry points of the others.

    The others are not run, because a script that does not parse its arguments would start its real work.
    """
    paths: dict[str, Path] = {}
    entry_points: dict[str, str] = {}
    cases: list[CaseResult] = []
    for name, (distribution, entry_point) in _collect_scripts(inventory).items():
        path = _find_script(name, distribution, inventory)
        if skip_reason := _get_skip_reason(entry_point, inventory):
            cases.append(CaseResult(name, Status.SKIPPED, message=skip_reason))
        elif not path:
            cases.append(create_case(name, f"{name}: this script of {distribution.name} is missing or not executable"))
        elif interpreter := _find_missing_interpreter(path, inventory):
            cases.append(create_case(name, f"{name}: {path} needs the interpreter {interpreter}, which does not exist"))
        elif (distribution is inventory.tensorflow or name == "tensorboard") and name not in UNCALLABLE_SCRIPTS:
            paths[name] = path
        else:
            entry_points[name] = f"{entry_point.module}:{entry_point.attr}"
    if paths or entry_points:
        return add_cases(launcher.run_function("scripts.check_scripts", paths=paths, entry_points=entry_points), cases)
    if any(case.status is Status.FAILED for case in cases):
        return add_cases(create_result(Status.PASSED), cases)
    return add_cases(create_result(Status.SKIPPED, "no package declares a console script"), cases)


def _collect_scripts(inventory: Inventory) -> dict[str, tuple[Distribution, EntryPoint]]:
    """Return the console scripts of TensorBoard, and of the required distributions in TensorFlow's location."""
    scripts: dict[str, tuple[Distribution, EntryPoint]] = {}
    for distribution in inventory.required_distributions:
        if distribution.location == inventory.location or distribution.name == "tensorboard":
            for entry_point in distribution.source.entry_points.select(group="console_scripts"):
                scripts.setdefault(entry_point.name, (distribution, entry_point))
    return scripts


def _get_skip_reason(entry_point: EntryPoint, inventory: Inventory) -> str:
    """Return why the script of `entry_point` need not start, or "" if it must."""
    if entry_point.extras:
        return f"it needs the optional feature {', '.join(entry_point.extras)}"
    if "tensorboard" in entry_point.name and not inventory.expects_package("tensorboard"):
        return "TensorBoard is neither required nor installed"
    return ""


def _find_script(name: str, distribution: Distribution, inventory: Inventory) -> Path | None:
    """Return the executable file of the script `name` of `distribution`, or None."""
    directories = [str(path.parent) for path in distribution.files if path.parts[-2:] == ("bin", name)] or [
        "../../../bin"
    ]
    search_path = os.pathsep.join(os.path.normpath(distribution.location / directory) for directory in directories)
    path = shutil.which(name, path=search_path)
    if not path and not distribution.files:
        path = shutil.which(name, path=inventory.env.get("PATH"))
    return Path(path) if path else None


def _find_missing_interpreter(script_path: Path, inventory: Inventory) -> str:
    """Return the interpreter in the shebang line of `script_path` if it cannot be executed, otherwise ""."""
    match = _INTERPRETER.match(script_path.read_text(errors="replace"))
    interpreter = next(filter(None, match.groups())) if match else ""
    is_relative_to_script = "$" in interpreter  # as in a relocatable environment
    return "" if is_relative_to_script or shutil.which(interpreter, path=inventory.env.get("PATH")) else interpreter
