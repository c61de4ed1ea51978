"""Run the checks of `ebtf verify`, each with its own log. This module is importable even if TensorFlow is broken."""

import faulthandler
import os
import resource
import signal
import sys
import time
import traceback
from functools import partial
from typing import Any, Callable, Dict, List, Set

from ebtf.worker.affinity import list_threads
from ebtf.worker.errors import CheckFailedError, CheckSkipped, get_error_text
from ebtf.worker.memory_maps import list_loaded_libraries
from ebtf.worker.protocol import STDERR_DESCRIPTOR, STDOUT_DESCRIPTOR, send_event
from ebtf.worker.verify.events import END, EXIT_CHECK, IMPORT_CHECK, PLAN, START, get_log_filename

MAX_MESSAGE_LENGTH = 500
_threads_before_first_session: Set[int] = set()


def run_checks(log_directory: str, finished_checks: List[str]) -> None:
    """Import TensorFlow, then run each check that is not in `finished_checks`. Logs go to `log_directory`."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # logs where a check hung
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    checks: Dict[str, Callable] = {}

    def load_checks() -> Dict[str, Any]:
        result = import_tensorflow()
        checks.update(collect_checks())
        return result

    if not _run_check(IMPORT_CHECK, load_checks, log_directory):
        return
    send_event({"type": PLAN, "names": list(checks)})
    for name, check in checks.items():
        if name not in finished_checks:
            _run_check(name, check, log_directory)
    # Conflicting libraries often crash only at exit. The host derives this check's result from the exit code.
    _start_check(EXIT_CHECK, log_directory)


def import_tensorflow() -> Dict[str, Any]:
    """Import TensorFlow, and return a result with its location, features and float32 ops, and the loaded libraries."""
    import tensorflow  # noqa: F401  (before NumPy, as in a user's script)

    from ebtf.worker.compat import ON_GPU, require_device
    from ebtf.worker.verify.build_checks import detect_features, get_location
    from ebtf.worker.verify.op_checks import list_float_ops

    _threads_before_first_session.update(list_threads())
    require_device()
    details: Dict[str, Any] = {
        "location": get_location(),
        "loaded": list_loaded_libraries(),
        "float_ops": list_float_ops(),
    }
    if not ON_GPU:
        details["features"] = detect_features()
    return {"details": details}


def collect_checks() -> Dict[str, Callable]:
    """Return every check for the device under test, by GROUP:CHECK name."""
    from ebtf.worker.compat import ON_GPU
    from ebtf.worker.verify import (
        build_checks,
        library_checks,
        model_checks,
        numpy_checks,
        op_checks,
        saving_checks,
        symbol_checks,
    )

    # Each key is part of a check label, //verify/KEY:CHECK, and must not change.
    groups: Dict[str, Dict[str, Callable]] = {}
    if not ON_GPU:
        # The affinity check precedes any BLAS call, which may start threads that do not belong to TensorFlow.
        groups["runtime"] = {"affinity": partial(build_checks.check_affinity, _threads_before_first_session)}
        groups["numpy"] = numpy_checks.CHECKS
        location = build_checks.get_location()
        groups["audit"] = {"exported_symbols": partial(symbol_checks.check_exported_symbols, location)}
    groups.update(ops=op_checks.create_checks(), models=model_checks.CHECKS, xla=model_checks.XLA_CHECKS)
    if not ON_GPU:
        groups["saving"] = saving_checks.CHECKS
        groups["libraries"] = library_checks.CHECKS
    return {f"{group}:{name}": check for group, checks in groups.items() for name, check in checks.items()}


def _start_check(name: str, log_directory: str) -> None:
    """Redirect stdout and stderr to the log of the check `name`, and report its start."""
    sys.stdout.flush()
    sys.stderr.flush()
    with open(os.path.join(log_directory, get_log_filename(name)), "a") as log:
        os.dup2(log.fileno(), STDOUT_DESCRIPTOR)
        os.dup2(log.fileno(), STDERR_DESCRIPTOR)
    send_event({"type": START, "name": name})


def _run_check(name: str, check: Callable, log_directory: str) -> bool:
    """Run `check` and report its result under `name`. Return whether it passed."""
    _start_check(name, log_directory)
    start_time = time.monotonic()
    result = evaluate_check(check)
    result["seconds"] = round(time.monotonic() - start_time, 3)
    send_event({"type": END, "name": name, "result": result})
    return result["status"] == "passed"


def evaluate_check(check: Callable) -> Dict[str, Any]:
    """Call `check` and return its result with a status. An exception becomes a skipped or failed result."""
    try:
        result = {"status": "passed", **(check() or {})}
    except CheckSkipped as error:
        return {"status": "skipped", "message": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "message": _describe_exception(error)}
    failed_cases = [case for case in result.get("cases", []) if case["status"] == "failed"]
    if failed_cases:
        result["status"] = "failed"
        result.setdefault("message", "{name}: {message}".format(**failed_cases[0]))
    return result


def _describe_exception(error: Exception) -> str:
    """Return a one-line message for `error`."""
    text = get_error_text(error)
    # TensorFlow embeds the loader's ImportError in a long message of its own.
    import_errors = [line for line in text.splitlines() if line.startswith("ImportError")]
    reason = import_errors[-1] if import_errors else text
    message = reason.partition("\n")[0][:MAX_MESSAGE_LENGTH]
    if isinstance(error, CheckFailedError):
        return message
    return f"{type(error).__name__}: {message}"
