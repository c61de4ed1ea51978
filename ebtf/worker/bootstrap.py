"""Make `ebtf.worker` importable in any Python, then run a part of it.

    bootstrap.py TASK                    serve requests for TASK, as protocol.py describes
    bootstrap.py -m MODULE [ARGUMENT...] run MODULE as __main__

This script also runs on Python 2.7, so that the probes can report on such an installation.
"""

import os
import runpy
import sys
import types

WORKER_DIRECTORY = os.path.dirname(os.path.realpath(__file__))


def remove_script_directory():  # type: () -> None
    """Remove this script's directory from sys.path, where its subpackages would shadow `trace` and `darshan`."""
    if sys.path and os.path.realpath(sys.path[0]) == WORKER_DIRECTORY:  # absent under -I and PYTHONSAFEPATH
        del sys.path[0]


def register_package():  # type: () -> None
    """Register `ebtf.worker` in sys.modules, below an empty `ebtf` package.

    Adding the plugin's site-packages to sys.path would instead expose libraries that belong to another Python version,
    and could shadow those of the tested installation.
    """
    parent = types.ModuleType("ebtf")
    parent.__path__ = []
    package = types.ModuleType("ebtf.worker")
    package.__path__ = [WORKER_DIRECTORY]
    vars(parent)["worker"] = package
    sys.modules["ebtf"] = parent
    sys.modules["ebtf.worker"] = package


def main():  # type: () -> None
    """Run the task or the module that the command line names."""
    remove_script_directory()
    register_package()
    if sys.argv[1] == "-m":
        module_name = sys.argv[2]
        del sys.argv[1:3]
        runpy.run_module(module_name, run_name="__main__")
    else:
        from ebtf.worker.protocol import serve_requests

        serve_requests(sys.argv.pop(1))


if __name__ == "__main__":
    main()
