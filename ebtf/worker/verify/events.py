"""The events of the task verify.run_checks. The host imports this module too.

    {"type": "start", "name": NAME}                  a check starts
    {"type": "end", "name": NAME, "result": {...}}   it ends; "result" has the JSON keys of a TestResult
    {"type": "plan", "names": [NAME, ...]}           all checks, sent after TensorFlow has been imported

A start without an end tells the host which check crashed or hung. NAME is GROUP:CHECK, as in the check's label.
"""

START = "start"
END = "end"
PLAN = "plan"

IMPORT_CHECK = "runtime:import"
EXIT_CHECK = "runtime:exit"


def get_log_filename(check_name: str) -> str:
    """Return the name of the log file for `check_name`."""
    return check_name.replace(":", "-") + ".log"
