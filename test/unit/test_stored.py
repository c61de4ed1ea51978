"""Files that earlier versions wrote still load without loss. See test/stored/README.rst."""

import dataclasses
import json
import shlex
import shutil

import pytest
from stored_files import FIXTURE_DIRECTORY, assert_contains, iter_members, read_json
from support import REPO

from ebtf.cli import main
from ebtf.compile.cache.input_manifest import InputManifest
from ebtf.core import installation, results
from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.records import AppliedExclusion, CaseResult, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.publish import modulefile
from ebtf.publish.lock import LockOwner
from ebtf.publish.manifest import Manifest
from ebtf.suite import model
from ebtf.suite.model import Suite
from ebtf.suite.runner.job_array import TaskSpec
from ebtf.suite.settings import ExecutionSettings
from ebtf.trace import recordings
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import decode_json, encode_json, to_json_object

FORMAT_1_PREFIX = REPO / "test/stored/1"


def read_format_1_file(name):
    """Return the content of the file `name` that 0.1.0 wrote, without its format number."""
    content = read_json(FORMAT_1_PREFIX / "ebtf" / name)
    assert content.pop("format") == 1
    return content


def assert_no_loss(actual, expected):
    """Assert that `actual` contains every value of `expected`, and that their arrays have the same lengths."""
    assert_contains(actual, expected)
    actual_members = dict(iter_members(actual))
    for location, value in iter_members(expected):
        if isinstance(value, list):
            assert len(actual_members[location]) == len(value), location


def test_format_1_results_load_without_loss():
    expected = read_format_1_file("results/results.json")
    del expected["passed"]  # derived from the records
    actual = json.loads(encode_json(RunResults.load(FORMAT_1_PREFIX)))
    assert_no_loss(actual, expected)


def test_format_1_suite_loads_without_loss():
    expected = read_format_1_file("suite/suite.json")
    actual = json.loads(encode_json(Suite.load(FORMAT_1_PREFIX)))
    assert split_options(actual) == expected.pop("options")
    assert_no_loss(actual, expected)


def split_options(suite_content):
    """Return the options in `suite_content`, which are shell text, as the lists that formats 1 and 2 stored."""
    return {device: shlex.split(text) for device, text in suite_content["settings"]["options"].items()}


def test_format_1_installation_loads_with_its_new_prefix():
    assert Installation.load(FORMAT_1_PREFIX).variables == {"PYTHONPATH": f"{FORMAT_1_PREFIX}/lib"}


def test_format_1_suite_gets_default_package_renames():
    content = to_json_object(Suite.load(FORMAT_1_PREFIX))
    assert content["renamed"] == {"xla": "tensorflow/compiler/xla", "tsl": "tensorflow/tsl"}


def count_fields(*classes):
    return sum(len(dataclasses.fields(cls)) for cls in classes)


def test_new_stored_field_requires_new_format_version():
    # If this fails, increment that format version unless it is newer than the last release's, then correct the count.
    result_classes = (RunResults, BuildInfo, Node, TestResult, CaseResult, AppliedExclusion)
    assert (results.FORMAT_VERSION, count_fields(*result_classes)) == (3, 50)
    assert (model.FORMAT_VERSION, count_fields(Suite, BuildInfo, model.TestTarget, ExecutionSettings)) == (4, 37)
    assert (installation.FORMAT_VERSION, count_fields(Installation, BuildInfo)) == (3, 15)


def test_loading_newer_format_asks_for_upgrade(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format": results.FORMAT_VERSION + 1, "new": 1}))
    with pytest.raises(EbtfError, match="Upgrade easybuild-tensorflow"):
        RunResults.load(tmp_path)


def test_saved_results_contain_current_release(tmp_path, capsys):
    RunResults(BuildInfo("2.4.0"), Node("n", "x86_64"), output_directory=tmp_path).save()
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"ebtf {RunResults.load(tmp_path).ebtf_version}\n"


def test_format_1_results_are_attributed_to_first_release():
    assert RunResults.load(FORMAT_1_PREFIX).ebtf_version == "0.1.0"


def assert_preserves_content(saved, fixture):
    """Assert that `saved` equals `fixture`. With a higher format number, it may have additional keys."""
    if saved["format"] == fixture["format"]:
        assert saved == fixture
    else:
        assert saved["format"] > fixture["format"]
        assert_contains(saved, {**fixture, "format": saved["format"]})


@pytest.mark.parametrize("directory", ["prefix/ebtf/results", "slurm", "speed", "compare"])
def test_results_survive_round_trip(directory, tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / directory / "results.json", tmp_path)
    run = RunResults.load(tmp_path)
    (tmp_path / "results.json").unlink()
    run.save()
    fixture = read_json(FIXTURE_DIRECTORY / directory / "results.json")
    assert_preserves_content(read_json(tmp_path / "results.json"), fixture)


def test_journal_replaces_pending_records_and_survives_round_trip(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "interrupted", tmp_path / "run")
    expected = read_json(directory / "results.json")
    updates = {
        record["label"]: record for record in map(json.loads, (directory / "journal.jsonl").read_text().splitlines())
    }
    assert 0 < len(updates) < len(expected["records"])
    expected["records"] = [updates.get(record["label"], record) for record in expected["records"]]
    RunResults.load(directory).save()
    assert_preserves_content(read_json(directory / "results.json"), expected)


def resave_suite(directory, tmp_path):
    """Load the suite in `directory`, save it below `tmp_path`, and return the parsed result."""
    input_directory = shutil.copytree(directory, tmp_path / "input")
    for name in (name for test in read_json(input_directory / "suite.json")["tests"] for name in test["files"]):
        (input_directory / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (input_directory / "files" / name).touch()
    Suite.load(input_directory).save(tmp_path)
    return read_json(tmp_path / "suite/suite.json")


@pytest.mark.parametrize("directory", ["prefix/ebtf/suite", "slurm"])
def test_suite_survives_round_trip(directory, tmp_path):
    fixture = read_json(FIXTURE_DIRECTORY / directory / "suite.json")
    assert_preserves_content(resave_suite(FIXTURE_DIRECTORY / directory, tmp_path), fixture)


def test_format_2_suite_is_migrated_to_settings(tmp_path):
    directory = REPO / "test/stored/suite-format-2"
    fixture = read_json(directory / "suite.json")
    saved = resave_suite(directory, tmp_path)
    assert split_options(saved) == fixture.pop("options")
    assert_preserves_content(saved, fixture)


def test_installation_survives_round_trip_with_its_new_prefix(tmp_path):
    prefix = shutil.copytree(FIXTURE_DIRECTORY / "prefix", tmp_path / "prefix")
    path = prefix / "ebtf/installation.json"
    expected = json.loads(path.read_text().replace(read_json(path)["prefix"], str(prefix)))
    Installation.load(prefix).save()
    assert_preserves_content(read_json(path), expected)


def test_manifest_survives_round_trip(tmp_path):
    Manifest.load(FIXTURE_DIRECTORY / "prefix").save(tmp_path)
    fixture = read_json(FIXTURE_DIRECTORY / "prefix/ebtf/files.json")
    assert_preserves_content(read_json(tmp_path / "ebtf/files.json"), fixture)


def test_build_inputs_survive_round_trip(tmp_path):
    InputManifest.load(FIXTURE_DIRECTORY / "inputs.json").save(tmp_path / "inputs.json")
    assert_preserves_content(read_json(tmp_path / "inputs.json"), read_json(FIXTURE_DIRECTORY / "inputs.json"))


@pytest.mark.parametrize(
    ("name", "cls", "version"),
    [
        ("prefix/ebtf/module.json", modulefile.ModuleSettings, modulefile.FORMAT),
        ("darshan/ebtf/module.json", modulefile.ModuleSettings, modulefile.FORMAT),
        ("trace/recording.json", recordings.RecordingInfo, recordings.FORMAT_VERSION),
    ],
)
def test_versioned_file_survives_round_trip(name, cls, version, tmp_path):
    save_json(tmp_path / "saved.json", version, load_json(FIXTURE_DIRECTORY / name, version, name, cls))
    assert_preserves_content(read_json(tmp_path / "saved.json"), read_json(FIXTURE_DIRECTORY / name))


@pytest.mark.parametrize(("name", "cls"), [("lock.json", LockOwner), ("slurm/tasks/0.json", TaskSpec)])
def test_unversioned_file_survives_round_trip(name, cls):
    instance = decode_json(cls, (FIXTURE_DIRECTORY / name).read_bytes())
    assert_contains(json.loads(encode_json(instance)), read_json(FIXTURE_DIRECTORY / name))
