"""`ebtf trace` and `ebtf compare` on real wheels."""

import json
import shutil

import pytest
from support import run_ebtf

from ebtf.core.records import Status
from ebtf.core.results import RunResults

pytestmark = pytest.mark.xdist_group("traces")


def record_tensors(output_directory, python, *options, env=None):
    """Run `ebtf trace`, and return `output_directory`."""
    completed = run_ebtf("trace", output_directory, "--python", python, *options, env=env)
    assert completed.returncode == 0, completed.stderr
    return output_directory


def compare_expecting_failure(first_directory, second_directory, python, output_directory):
    """Run `ebtf compare`, assert that it exits with 1, and return the results by model name."""
    completed = run_ebtf("compare", first_directory, second_directory, "--python", python, "--output", output_directory)
    assert completed.returncode == 1, completed.stderr
    run = RunResults.load(output_directory)
    assert not run.verdict.passed
    return {record.label.partition(":")[2]: record for record in run.records}


def get_first_differing_ops(records):
    """Return the name of the first op that differs, for each model in `records` that did not pass."""
    failures = {name: record for name, record in records.items() if record.status is not Status.PASSED}
    return {name: record.details["trace"]["culprit"] for name, record in failures.items()}


@pytest.mark.parametrize(
    ("recorder", "model_count", "faulty_models"),
    [("tfdbg", 8, ["dense", "dense-optimised"]), ("tensor-tracer", 4, ["dense"])],
)
def test_compare_across_versions_reports_only_faulty_op(
    tensorflow_2_4_python,
    newest_tensorflow_python,
    make_faulty_libm_env,
    tmp_path,
    recorder,
    model_count,
    faulty_models,
):
    correct = record_tensors(tmp_path / "it's correct", tensorflow_2_4_python, "--format", recorder)
    faulty_env = make_faulty_libm_env("lgamma")
    faulty = record_tensors(tmp_path / "faulty", newest_tensorflow_python, "--format", recorder, env=faulty_env)
    records = compare_expecting_failure(correct, faulty, tensorflow_2_4_python, tmp_path / "results")
    assert len(records) == model_count
    assert get_first_differing_ops(records) == dict.fromkeys(faulty_models, "Lgamma_1")
    assert "Lgamma_1" in (tmp_path / "results/report.html").read_text()


@pytest.fixture(scope="module")
def model_files(run_in_tensorflow, tensorflow_2_4_python, tmp_path_factory):
    """A directory with the SavedModel `model`, its `inputs.npz`, and `misnamed.npz` with an unknown input name."""
    directory = tmp_path_factory.mktemp("model")
    paths = [directory / name for name in ("model", "inputs.npz", "misnamed.npz")]
    run_in_tensorflow(tensorflow_2_4_python, "saved_model.py", *paths)
    return directory


@pytest.fixture(scope="module")
def faulty_model_recording(model_files, tensorflow_2_4_python, make_faulty_libm_env, tmp_path_factory):
    """A Tensor Tracer recording of the SavedModel, with a faulty lgamma."""
    options = ["--model", model_files / "model", "--inputs", model_files / "inputs.npz", "--format", "tensor-tracer"]
    output_directory = tmp_path_factory.mktemp("faulty")
    return record_tensors(output_directory, tensorflow_2_4_python, *options, env=make_faulty_libm_env("lgamma"))


def test_compare_across_formats_reports_op_in_nested_function(
    model_files, faulty_model_recording, tensorflow_2_4_python, tmp_path
):
    options = ["--model", model_files / "model", "--inputs", model_files / "inputs.npz"]
    correct = record_tensors(tmp_path / "correct", tensorflow_2_4_python, *options)
    records = compare_expecting_failure(correct, faulty_model_recording, tensorflow_2_4_python, tmp_path / "results")
    assert get_first_differing_ops(records)["model"].endswith("/suspect")


def test_tensor_tracer_recording_omits_model_weights(faulty_model_recording):
    total_bytes = sum(path.stat().st_size for path in faulty_model_recording.rglob("*"))
    assert 0 < total_bytes < 100_000  # the weights have 360 kB


def test_trace_with_unknown_input_name_creates_no_output(model_files, tensorflow_2_4_python, tmp_path):
    options = ["--model", model_files / "model", "--inputs", model_files / "misnamed.npz"]
    completed = run_ebtf("trace", tmp_path / "new", "--python", tensorflow_2_4_python, *options)
    assert completed.returncode == 2
    assert "the model's inputs are features" in completed.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def user_results(run_in_tensorflow, tensorflow_2_4_python, user_directory):
    """The comparison results for pairs of recordings, which are made in `user_directory` without `ebtf trace`."""
    return run_in_tensorflow(tensorflow_2_4_python, "user_recordings.py", user_directory)


@pytest.fixture(scope="module")
def user_recording(user_results, user_directory):
    """One of the tfdbg recordings that `user_results` creates."""
    return user_directory / "plain-a"


@pytest.mark.parametrize(
    ("graph_name", "expected_op", "expected_message"),
    [
        ("plain", "fault", "though its inputs agree"),
        ("tracer", "fault", "LeakyRelu differs first"),
        ("loop", "loop/late", "LeakyRelu differs first"),
        ("nan_in_one", "fault", "first Inf or NaN, at fault, in one recording"),
        ("tracer_nan", "fault", "first Inf or NaN"),
        ("inf_in_both", "log_of_zero", "in both recordings"),
        ("weights", "weights", "start from different data"),
        ("hidden_fault", "fault", "differs first"),
    ],
)
def test_compare_of_differing_user_recordings_reports_op(user_results, graph_name, expected_op, expected_message):
    result = user_results[graph_name]
    assert (result["status"], result["details"]["trace"]["culprit"]) == ("failed", expected_op)
    assert expected_message in result["message"]


@pytest.mark.parametrize(
    ("graph_name", "expected_message"),
    [
        ("same_loop", "ops agree"),
        ("mask", "at mask, which reaches no output"),
        ("name_collision", "ops agree"),
        ("cancellation", "have a larger tolerance"),
        ("half", "have a larger tolerance"),
    ],
)
def test_compare_of_equivalent_user_recordings_passes(user_results, graph_name, expected_message):
    result = user_results[graph_name]
    assert (result["status"], result["details"]["trace"]["culprit"]) == ("passed", None)
    assert expected_message in result["message"]


def test_compare_fails_if_one_recording_lacks_model(user_recording, tensorflow_2_4_python, tmp_path):
    for relative_path in ("a/one", "a/two", "b/one"):
        shutil.copytree(user_recording, tmp_path / relative_path)
    records = compare_expecting_failure(tmp_path / "a", tmp_path / "b", tensorflow_2_4_python, tmp_path / "results")
    assert {name: record.status for name, record in records.items()} == {"one": Status.PASSED, "two": Status.NOT_RUN}
    assert records["two"].message == f"{tmp_path / 'b'} contains no recording of this model"


def test_compare_rejects_truncated_dump_file(user_recording, tensorflow_2_4_python, tmp_path):
    truncated_recording = shutil.copytree(user_recording, tmp_path / "truncated")
    (dump_path,) = truncated_recording.rglob("fault_0_*")
    dump_path.write_bytes(dump_path.read_bytes()[:-9])
    completed = run_ebtf(
        "compare", user_recording, truncated_recording, "--python", tensorflow_2_4_python, cwd=tmp_path
    )
    assert completed.returncode == 2
    assert f"{dump_path} is damaged" in completed.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["trace", "nonempty"], "nonempty is not empty"),
        (["trace", "nonempty/notes"], "nonempty/notes is not a directory"),
        (["trace", "new", "--model", "nonempty"], "--model nonempty is not a SavedModel"),
        (["trace", "new", "--inputs", "x.npz"], "Pass its directory to --model"),
        (["compare", "nonempty", "nonempty"], "nonempty contains no recording"),
        (["compare", "missing", "nonempty"], "missing is not a directory"),
        (["compare", "nonempty", "nonempty", "--tolerance", "nan"], "above zero"),
        (["compare", "newer_format", "nonempty"], "Upgrade"),
    ],
)
def test_invalid_arguments_are_rejected_without_output(tensorflow_2_4_python, tmp_path, arguments, expected_message):
    for directory_name, filename in [("nonempty", "notes"), ("newer_format", "recording.json")]:
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / filename).write_text(json.dumps({"format": 2}))
    completed = run_ebtf(*arguments, "--python", tensorflow_2_4_python, cwd=tmp_path)
    assert completed.returncode == 2
    assert expected_message in completed.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["newer_format", "nonempty"]
