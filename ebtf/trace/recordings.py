"""Record the intermediate tensors of a model, and compare two recordings."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ebtf.core.errors import EbtfError, TensorFlowNotFoundError
from ebtf.core.records import Status, TestResult
from ebtf.core.worker_process import run_worker
from ebtf.host.node import Node
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import from_json_value, json_keys
from ebtf.verify.checks import get_device_environment

FORMAT_VERSION = 1
INFO_FILENAME = "recording.json"
LABEL_PREFIX = "//verify/compare:"
TRACE_TIMEOUT = 6 * 3600.0  # seconds. A user's model may be large.
TFDBG = "tfdbg"
TENSOR_TRACER = "tensor-tracer"
_RECORDERS_BY_FILENAME_PREFIX = {"_tfdbg_device_": TFDBG, "tensor_tracer_report.report_pb": TENSOR_TRACER}


@json_keys(
    tensorflow_version="tensorflow",
    models="models",
    recorder="recorder",
    node_name="node",
    microarchitecture="cpu",
    device="device",
)
@dataclass(frozen=True, kw_only=True)
class RecordingInfo:
    """The origin of a recording, stored as recording.json."""

    tensorflow_version: str
    models: list[str]
    recorder: str  # TFDBG or TENSOR_TRACER
    node_name: str
    microarchitecture: str
    device: str


class _ModelRecording(NamedTuple):
    """The directory with the tensors of one model, and the recorder that wrote it."""

    directory: Path
    recorder: str


def create_recording(
    python: str,
    env: Mapping[str, str],
    node: Node,
    output_directory: Path,
    recorder: str = TFDBG,
    gpu_id: str = "",
    model_directory: Path | None = None,
    signature: str = "serving_default",
    inputs_file: Path | None = None,
) -> RecordingInfo:
    """Run a model with `python` in `env`, on `gpu_id` or else the CPU, and save its tensors with `recorder`.

    The model is the `signature` of the SavedModel in `model_directory`, with the inputs in `inputs_file`. Without
    `model_directory`, the reference models are recorded. `output_directory` is created atomically. Return the
    content of its recording.json, or raise EbtfError.
    """
    output_directory = output_directory.resolve()
    _validate_paths(output_directory, model_directory, inputs_file)
    parent_directory = output_directory.parent
    parent_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output_directory.name}.", dir=parent_directory) as temporary_directory:
        staging_directory = Path(temporary_directory, "recording")
        staging_directory.mkdir()
        arguments = {
            "output_directory": staging_directory,
            "recorder": recorder,
            "model_directory": model_directory,
            "signature": signature,
            "inputs_file": inputs_file,
        }
        response = _run_trace_task(python, get_device_environment(env, gpu_id), "trace.record", arguments)
        info = RecordingInfo(
            tensorflow_version=response["tensorflow_version"],
            models=response["models"],
            recorder=recorder,
            node_name=node.name,
            microarchitecture=node.microarchitecture,
            device="gpu" if gpu_id else "cpu",
        )
        save_json(staging_directory / INFO_FILENAME, FORMAT_VERSION, info)
        staging_directory.replace(output_directory)
    return info


def compare_recordings(
    python: str, env: Mapping[str, str], first_directory: Path, second_directory: Path, tolerance: float
) -> list[TestResult]:
    """Compare the recordings in `first_directory` and `second_directory`, and return a result for each model.

    `tolerance` is relative to a tensor's largest element. The TensorFlow of `python` and `env` only parses the files.
    """
    first_models = _find_model_recordings(first_directory)
    second_models = _find_model_recordings(second_directory)
    if len(first_models) == len(second_models) == 1:  # compare two single models even if their names differ
        first_models = {"model": first_models.popitem()[1]}
        second_models = {"model": second_models.popitem()[1]}
    pairs = {name: [first_models[name], second_models[name]] for name in first_models if name in second_models}
    if not pairs:
        raise EbtfError(
            f"The recordings have no model in common: {first_directory} contains {', '.join(first_models)}, "
            f"and {second_directory} contains {', '.join(second_models)}. Pass two recordings of the same model."
        )

    arguments = {"pairs": pairs, "tolerance": tolerance}
    response = _run_trace_task(python, get_device_environment(env, gpu_id=""), "trace.compare", arguments)
    records = []
    for name, members in response.items():
        records.append(from_json_value(TestResult, {**members, "label": LABEL_PREFIX + name}))
    records += _report_missing_models(first_models, second_models, second_directory)
    records += _report_missing_models(second_models, first_models, first_directory)
    return records


def describe_recording(directory: Path) -> str:
    """Return the path `directory` and, if it has a recording.json, the TensorFlow version, device and node."""
    info = _load_recording_info(directory)
    if info is None:
        return str(directory)
    hardware = f"the {info.device} of {info.node_name} ({info.microarchitecture})"
    return f"{directory}: TensorFlow {info.tensorflow_version} on {hardware}"


def get_tensorflow_version(directory: Path) -> str:
    """Return the version of the TensorFlow that wrote the recording in `directory`, or "unknown"."""
    info = _load_recording_info(directory)
    return info.tensorflow_version if info else "unknown"


def _load_recording_info(directory: Path) -> RecordingInfo | None:
    """Return the recording.json of `directory`, or None if the recording was not made by `ebtf trace`."""
    path = directory / INFO_FILENAME
    return load_json(path, FORMAT_VERSION, "a recording", RecordingInfo) if path.is_file() else None


def _validate_paths(output_directory: Path, model_directory: Path | None, inputs_file: Path | None) -> None:
    """Raise EbtfError if `output_directory` has content, or if `model_directory` or `inputs_file` is invalid."""
    if output_directory.exists() and not output_directory.is_dir():
        raise EbtfError(f"Output path {output_directory} is not a directory. Pass a new or empty directory as DIR.")
    if output_directory.exists() and any(output_directory.iterdir()):
        raise EbtfError(f"Output directory {output_directory} is not empty. Pass a new or empty directory as DIR.")
    if model_directory and not any(model_directory.glob("saved_model.pb*")):
        raise EbtfError(
            f"--model {model_directory} is not a SavedModel. Pass the directory that contains saved_model.pb."
        )
    if inputs_file and not inputs_file.is_file():
        raise EbtfError(f"--inputs {inputs_file} is not a file. Pass a .npz file with an array for each model input.")


def _report_missing_models(
    expected_models: Mapping[str, _ModelRecording], actual_models: Mapping[str, _ModelRecording], directory: Path
) -> list[TestResult]:
    """Return a failure for each of `expected_models` that is not among `actual_models`, the models in `directory`."""
    missing_names = sorted(expected_models.keys() - actual_models.keys())
    if not any(recording.recorder == TFDBG for recording in actual_models.values()):
        # Only tfdbg can record the optimised graph.
        missing_names = [name for name in missing_names if not name.endswith("-optimised")]
    message = f"{directory} contains no recording of this model"
    return [TestResult(label=LABEL_PREFIX + name, status=Status.NOT_RUN, message=message) for name in missing_names]


def _find_model_recordings(root: Path) -> dict[str, _ModelRecording]:
    """Return the recordings below `root`, keyed by a name derived from their relative path, or raise EbtfError."""
    remedy = "Pass a directory written by `ebtf trace`, tfdbg or Tensor Tracer."
    if not root.is_dir():
        raise EbtfError(f"{root} is not a directory. {remedy}")
    recordings = {}
    for directory, subdirectory_names, filenames in os.walk(root):
        if recorder := _detect_recorder(subdirectory_names + filenames):
            relative_path = Path(directory).relative_to(root).as_posix()
            name = "_".join(relative_path.replace(":", " ").split())  # a label allows no colon or whitespace
            recordings[name] = _ModelRecording(Path(directory), recorder)
            subdirectory_names.clear()
    if not recordings:
        raise EbtfError(
            f"{root} contains no recording: it has no _tfdbg_device_* directory "
            f"and no tensor_tracer_report.report_pb file. {remedy}"
        )
    return dict(sorted(recordings.items()))


def _detect_recorder(entry_names: list[str]) -> str | None:
    """Return the recorder that wrote a directory with `entry_names`, or None if the directory is not a recording."""
    for filename_prefix, recorder in _RECORDERS_BY_FILENAME_PREFIX.items():
        if any(name.startswith(filename_prefix) for name in entry_names):
            return recorder
    return None


def _run_trace_task(python: str, env: Mapping[str, str], task: str, arguments: dict[str, Any]) -> Any:
    """Run the worker `task` with `arguments`, using `python` in `env`. Return its value, or raise EbtfError."""
    result = run_worker(python, task, arguments, env=env, timeout=TRACE_TIMEOUT)
    if not result.error:
        return result.value
    if result.is_input_error:
        raise EbtfError(result.error)
    if re.search("No module named '(tensorflow|numpy)'", result.error):  # the tasks import NumPy first
        raise TensorFlowNotFoundError(python)
    raise EbtfError(f"TensorFlow in {python} failed: {result.error}")
