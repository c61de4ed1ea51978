"""Run one usage check. This module does not import TensorFlow."""

import faulthandler
import importlib
import os
import resource
import signal
from typing import Any, Dict

from ebtf.worker.verify.runner import evaluate_check


def run_check(function: str, working_directory: str, arguments: Dict[str, Any]) -> Dict[str, Any]:
    """Call `function`, which is MODULE.NAME in this package, with `arguments` in `working_directory`.

    Return the JSON keys of a TestResult.
    """
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # logs where a check hung
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.chdir(working_directory)
    module_name, _, function_name = function.partition(".")

    def call_function() -> Any:
        module = importlib.import_module("ebtf.worker.usage." + module_name)
        return getattr(module, function_name)(**arguments)

    return evaluate_check(call_function)
