"""Attributing Bazel's loading, analysis and build errors to the tests that they affect.

With --keep_going, the console output mixes the errors of all targets. The build events tell them apart: the event of a
target that failed lists its root causes as children.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ebtf.bazel.attempts import MAX_LOG_BYTES, get_local_path
from ebtf.util import logs, redaction

_ROOT_CAUSE_KINDS = ("configuredLabel", "unconfiguredLabel")  # of events about loading or analysis errors


def get_event_label(event: dict) -> str:
    """Return the label of the target that `event` is about, or "" if it is about no target."""
    return _get_id_label(event["id"])


def _get_id_label(event_id: dict) -> str:
    (id_fields,) = event_id.values()
    return id_fields.get("label", "").lstrip("@")


def is_build_failure(event: dict) -> bool:
    """Return whether `event` reports that its target could not be loaded, analysed or built."""
    if "aborted" in event:
        return event["aborted"].get("reason") in ("LOADING_FAILURE", "ANALYSIS_FAILURE")
    return "completed" in event and not event["completed"].get("success")


@dataclass
class BuildErrors:
    """The errors of one Bazel command, whose console output is in `console_log` once the command has exited."""

    console_log: Path
    _failure_events: dict[str, dict] = field(default_factory=dict)  # the first one for each label
    _action_stderr: dict[str, str] = field(default_factory=dict)  # of failed actions, by their primary output
    _descriptions: dict[str, str] = field(default_factory=dict)  # of loading and analysis errors, by label

    def add_event(self, event: dict) -> None:
        """Store the error that `event` reports, if it reports one."""
        ((kind, id_fields),) = event["id"].items()
        if kind == "actionCompleted" and "action" in event and not event["action"].get("success"):
            stderr_file = event["action"].get("stderr")
            stderr = logs.read_excerpt(get_local_path(stderr_file), MAX_LOG_BYTES) if stderr_file else ""
            self._action_stderr[id_fields["primaryOutput"]] = stderr
        elif is_build_failure(event):
            label = get_event_label(event)
            self._failure_events.setdefault(label, event)
            description = event.get("aborted", {}).get("description")
            if description and label:
                self._descriptions.setdefault(label, description)

    def has_failed(self, label: str) -> bool:
        """Return whether the target `label` could not be loaded, analysed or built."""
        return label in self._failure_events

    def get_error_output(self, label: str) -> str:
        """Return the error output that belongs to the target `label` or to its root causes, or "" if there is none."""
        cause_ids = self._get_cause_ids(label)
        failed_outputs = [cause_id.get("actionCompleted", {}).get("primaryOutput") for cause_id in cause_ids]
        if stderr := "".join(self._action_stderr.get(output, "") for output in failed_outputs):
            return stderr

        cause_labels = [_get_id_label(cause_id) for cause_id in cause_ids if cause_id.keys() & _ROOT_CAUSE_KINDS]
        labels = list(dict.fromkeys([label, *cause_labels]))
        if descriptions := [self._descriptions[name] for name in labels if name in self._descriptions]:
            return "".join(f"ERROR: {description}\n" for description in descriptions)

        # For a missing target or source file, the events give only the label.
        return "".join(f"{line}\n" for line in self._console_errors if any(f"{name}'" in line for name in labels))

    def get_fallback_message(self, label: str) -> str:
        """Return a message for the target `label`, which has neither a test result nor error output of its own."""
        for cause_id in self._get_cause_ids(label):
            if "actionCompleted" in cause_id:
                output = cause_id["actionCompleted"].get("primaryOutput")
                return redaction.redact(f"The action that builds {output} failed without printing an error.")
        # The console explains a failure of the whole command, unless its errors belong to other targets.
        has_other_errors = bool(self._action_stderr or self._descriptions)
        error_line = "" if has_other_errors else logs.read_error_line(self.console_log)
        return error_line or "Bazel reported no result for this test."

    def _get_cause_ids(self, label: str) -> list[dict]:
        """Return the ids of the events that describe why the target `label` failed."""
        return self._failure_events.get(label, {}).get("children", [])

    @cached_property
    def _console_errors(self) -> list[str]:
        """The lines of the console output that start with ERROR."""
        error_lines = []
        if self.console_log.is_file():
            with self.console_log.open("rb") as stream:
                for block in logs.iter_blocks(stream):
                    lines = logs.truncate_lines(block).splitlines()
                    error_lines += [line for line in lines if line.startswith("ERROR: ")]
        return error_lines
