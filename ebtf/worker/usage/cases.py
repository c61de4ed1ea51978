"""Run one case of a usage check, in this process or in a forked one."""

import json
import os
import signal
import sys
import tempfile
import time
from typing import Any, Callable, Dict

from ebtf.worker.protocol import send_event
from ebtf.worker.verify.runner import evaluate_check

Result = Dict[str, Any]  # the JSON keys of a CaseResult or of a TestResult


def run_case(name: str, function: Callable, *arguments: Any) -> Result:
    """Call `function` with `arguments`, and return the result of the case `name`."""
    send_event(name)  # the host names the last case after a crash or a timeout
    start_time = time.monotonic()
    result = evaluate_check(lambda: function(*arguments))
    return {"name": name, "seconds": round(time.monotonic() - start_time, 3), **result}


def run_forked_case(name: str, function: Callable, *arguments: Any) -> Result:
    """Like `run_case`, but in a forked process, so that the case can neither crash nor affect the other cases."""
    return run_case(name, _call_in_forked_process, lambda: function(*arguments))


def _call_in_forked_process(function: Callable) -> Result:
    """Call `function` in a forked process, and return its status and message."""
    _flush_output()
    with tempfile.TemporaryFile("w+") as result_file:
        process_id = os.fork()
        if process_id == 0:
            try:
                json.dump(evaluate_check(function), result_file)
                result_file.flush()
                _flush_output()
            finally:
                os._exit(0)  # the exit handlers would wait for threads that only the parent has
        _, wait_status = os.waitpid(process_id, 0)
        result_file.seek(0)
        result_text = result_file.read()
    if os.WIFSIGNALED(wait_status):
        signal_names = {member.value: member.name for member in signal.Signals}
        signal_number = os.WTERMSIG(wait_status)
        return {"status": "failed", "message": f"crashed with {signal_names.get(signal_number, signal_number)}"}
    if not result_text:
        return {"status": "failed", "message": f"ended the process with exit code {os.WEXITSTATUS(wait_status)}"}
    return json.loads(result_text)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
