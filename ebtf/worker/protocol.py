"""The JSON-lines protocol between ebtf/core/worker_process.py and a worker process.

A worker serves one task. Each line of its standard input is a request: a JSON object of keyword arguments for the
task's function. The worker responds with any number of events, then one result or one error:

    {"ebtf_message": "event", "payload": ...}     progress, which the task reports with send_event
    {"ebtf_message": "result", "payload": ...}    the function's return value
    {"ebtf_message": "error", "payload": {"message": "...", "is_input_error": false}}

It exits with code 1 after an error, and with code 0 at the end of its input.

Messages travel over the process's original standard output, because wrapper scripts and containers forward that but
may close other descriptors. The worker moves it to a private descriptor before it imports the task, so nothing that
TensorFlow prints can corrupt a message.

This module also runs on Python 2.7.
"""

import importlib
import json
import os
import sys
import traceback

from ebtf.worker.errors import InvalidInputError, get_error_text

KIND_KEY = "ebtf_message"
PAYLOAD_KEY = "payload"
EVENT = "event"
RESULT = "result"
ERROR = "error"
MAX_ERROR_LENGTH = 600

# The module and the function of each task. A module is imported only when its task runs.
TASKS = {
    "darshan.dump_log": ("ebtf.worker.darshan.log_reader", "dump_log"),
    "darshan.read_files": ("ebtf.worker.darshan.job", "read_files"),
    "distributed.run_phase": ("ebtf.worker.distributed.phases", "run_phase"),
    "probes.cuda_driver": ("ebtf.worker.probes.driver", "query_driver"),
    "probes.identify": ("ebtf.worker.probes.build_info", "identify_tensorflow"),
    "probes.open_libraries": ("ebtf.worker.probes.shared_libraries", "open_libraries"),
    "probes.requirements": ("ebtf.worker.probes.setup_requirements", "read_requirements"),
    "speed.measure": ("ebtf.worker.speed.timing", "measure_workload"),
    "trace.compare": ("ebtf.worker.trace.comparison", "compare_recordings"),
    "trace.record": ("ebtf.worker.trace.recorders", "record_models"),
    "usage.describe_interpreter": ("ebtf.worker.usage.interpreter", "describe_interpreter"),
    "usage.run_check": ("ebtf.worker.usage.runner", "run_check"),
    "verify.run_checks": ("ebtf.worker.verify.runner", "run_checks"),
}

STDIN_DESCRIPTOR = 0
STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2

_message_descriptor = STDOUT_DESCRIPTOR  # until serve_requests replaces it


def serve_requests(task):  # type: (str) -> None
    """Call the function of `task` for each request on standard input, and send its result or its error."""
    with os.fdopen(_detach_standard_streams(), "rb") as requests:
        for line in iter(requests.readline, b""):
            try:
                module_name, function_name = TASKS[task]
                function = getattr(importlib.import_module(module_name), function_name)
                arguments = json.loads(line.decode())
                _send_message(RESULT, function(**arguments))
            except Exception as error:
                traceback.print_exc()
                _send_error(error)
                sys.exit(1)


def send_event(payload):  # type: (object) -> None
    """Send `payload` to the host while a task is running."""
    _send_message(EVENT, payload)


def _detach_standard_streams():  # type: () -> int
    """Move standard input and output to private descriptors, and return the one for the requests.

    Other code then reads from /dev/null, and its standard output goes to standard error.
    """
    global _message_descriptor
    _message_descriptor = os.dup(STDOUT_DESCRIPTOR)
    os.dup2(STDERR_DESCRIPTOR, STDOUT_DESCRIPTOR)
    request_descriptor = os.dup(STDIN_DESCRIPTOR)
    with open(os.devnull, "rb") as null_device:
        os.dup2(null_device.fileno(), STDIN_DESCRIPTOR)
    return request_descriptor


def _send_error(error):  # type: (Exception) -> None
    is_input_error = isinstance(error, InvalidInputError)
    message = get_error_text(error)
    if not is_input_error:
        message = "%s: %s" % (type(error).__name__, message[:MAX_ERROR_LENGTH])
    _send_message(ERROR, {"message": message, "is_input_error": is_input_error})


def _send_message(kind, payload):  # type: (str, object) -> None
    # The leading newline terminates any incomplete line that a wrapper script has printed.
    line = "\n" + json.dumps({KIND_KEY: kind, PAYLOAD_KEY: payload}) + "\n"
    unsent = line.encode()
    while unsent:
        byte_count = os.write(_message_descriptor, unsent)
        unsent = unsent[byte_count:]
