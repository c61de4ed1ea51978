"""Present the comparison of two recordings as a run, so that it can be saved and reported like test results."""

from collections.abc import Mapping
from pathlib import Path

from ebtf.core.records import Status
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.trace import recordings


def create_comparison_run(
    python: str, env: Mapping[str, str], first_recording: Path, second_recording: Path, tolerance: float
) -> RunResults:
    """Compare `first_recording` with `second_recording` within `tolerance`, and return one result per model.

    `python` and `env` select the TensorFlow that reads the recordings. The caller sets the run's `output_directory`.
    """
    notes = [
        f"A is {recordings.describe_recording(first_recording)}",
        f"B is {recordings.describe_recording(second_recording)}",
    ]
    versions = dict.fromkeys(map(recordings.get_tensorflow_version, (first_recording, second_recording)))
    records = recordings.compare_recordings(python, env, first_recording, second_recording, tolerance)
    for record in records:
        if record.status is Status.PASSED:  # the console prints only the messages of failures
            model_name = record.label.partition(":")[2]
            notes.append(f"{model_name}: {record.message}")
    build = BuildInfo(version=" against ".join(versions))
    return RunResults(build=build, node=Node.detect(), records=records, notes=notes)
