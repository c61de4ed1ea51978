"""Check that console scripts start."""

import contextlib
import functools
import importlib
import io
import runpy
import sys
from typing import Dict

import tensorflow  # noqa: F401 (most of the scripts import it, which takes seconds each time)

from ebtf.worker.errors import CheckFailedError
from ebtf.worker.usage.cases import Result, run_forked_case


def check_scripts(paths: Dict[str, str], entry_points: Dict[str, str]) -> Result:
    """Run each script in `paths` with --help, and load each of `entry_points`. The keys are the scripts' names."""
    cases = [run_forked_case(name, _print_help, path) for name, path in paths.items()]
    cases += [run_forked_case(name, _load_entry_point, reference) for name, reference in entry_points.items()]
    return {"cases": cases}


def _print_help(path: str) -> None:
    sys.argv = [path, "--help"]
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            runpy.run_path(path, run_name="__main__")
    except SystemExit as error:
        is_absl_help = error.code == 1 and "--helpfull" in output.getvalue()  # Abseil's flag parser exits with 1
        if error.code and not is_absl_help:
            raise CheckFailedError(f"--help exits with {error.code!r}: {output.getvalue().strip()}") from None


def _load_entry_point(reference: str) -> None:
    """Import the function that `reference` names as MODULE:ATTRIBUTE."""
    module_name, _, attribute = reference.partition(":")
    functools.reduce(getattr, attribute.split("."), importlib.import_module(module_name))
