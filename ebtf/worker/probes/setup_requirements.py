"""Read the requirements of a setup.py by executing it. This module also runs on Python 2.7."""

import os
import platform
import sys

import setuptools


class _SetupCalled(BaseException):
    """Stops setup.py at its call of setup(). The only argument is `install_requires`."""


def read_requirements(setup_source, empty_directory):  # type: (str, str) -> dict
    """Execute `setup_source` in `empty_directory`, and return its requirements and this Python's markers."""
    os.chdir(empty_directory)  # setup.py searches the working directory for files
    setuptools.setup = _intercept_setup
    # Python 2.7 rejects an encoding declaration in a unicode string.
    source = setup_source if isinstance(setup_source, str) else setup_source.encode("utf-8")
    try:
        exec(source, {"__name__": "__main__", "__file__": "setup.py"})
    except _SetupCalled as call:
        markers = {"python_version": "%d.%d" % sys.version_info[:2], "python_full_version": platform.python_version()}
        return {"requirements": _flatten_list(call.args[0]), "markers": markers}
    raise ValueError("setup.py did not call setuptools.setup()")


def _intercept_setup(install_requires=(), **_other_options):  # type: (object, object) -> None
    raise _SetupCalled(install_requires)


def _flatten_list(value):  # type: (object) -> list
    """Return the items of `value`, which may contain nested lists and tuples, as one list."""
    if isinstance(value, (list, tuple)):
        return [item for element in value for item in _flatten_list(element)]
    return [value]
