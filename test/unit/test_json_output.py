"""Each command's --json output has the keys of release 0.2.0. The integration tests cover the other commands."""

import json
import os
import shutil

import pytest
from stored_files import FIXTURE_DIRECTORY, assert_contains, assert_has_fixture_keys, read_json

from ebtf.cli import main

LABEL = "//tensorflow/python:known_test"
ADD_ARGUMENTS = [LABEL, "--case=T.test_bad", "--reason=Off by one.", "--tensorflow=2.4", "--id=known"]


@pytest.fixture
def run_json_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs `ebtf ARGUMENTS --json` in `tmp_path`, with empty site exclusions.

    The function asserts `expected_exit_code`, and returns the standard output.
    """
    (tmp_path / "exclusions").mkdir()
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(tmp_path / "exclusions"))
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, expected_exit_code=0):
        assert main([*map(str, arguments), "--json"]) == expected_exit_code
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def local_run_directory(tmp_path):
    """The results of the run that output/test.json shows, without the keys that only the output has."""
    results = read_json(FIXTURE_DIRECTORY / "output/test.json")
    stored_keys = read_json(FIXTURE_DIRECTORY / "slurm/results.json").keys()
    for record in results["records"]:
        del record["outcome"]
    (tmp_path / "local").mkdir()
    (tmp_path / "local/results.json").write_text(json.dumps({key: results[key] for key in stored_keys}))
    return tmp_path / "local"


def test_report_json_has_released_keys_and_values(run_json_command, local_run_directory):
    output = run_json_command("report", FIXTURE_DIRECTORY / "slurm", local_run_directory, expected_exit_code=1)
    expected = read_json(FIXTURE_DIRECTORY / "output/report.json")
    expected["runs"][0]["folder"] = str(FIXTURE_DIRECTORY / "slurm")
    expected["runs"][1]["folder"] = str(local_run_directory)
    assert_contains(json.loads(output), expected)


def test_triage_json_has_released_keys(run_json_command, local_run_directory):
    run_json_command("exclusions", "add", "//tensorflow/python:healed_test", "--expect=fail", "--reason=Old drivers.")
    options = ["--tries=0", "--accept", "--reason=Known."]
    output = run_json_command("triage", local_run_directory, *options, expected_exit_code=1)
    assert_has_fixture_keys("triage", output)


def test_test_list_json_has_released_keys(run_json_command, tmp_path):
    prefix = shutil.copytree(FIXTURE_DIRECTORY / "prefix", tmp_path / "prefix")
    assert_has_fixture_keys("test-list", run_json_command("test", prefix, "--list"))


def test_exclusions_add_json_has_released_keys(run_json_command):
    assert_has_fixture_keys("exclusions-add", run_json_command("exclusions", "add", *ADD_ARGUMENTS))


@pytest.mark.parametrize(
    ("action", "arguments", "expected_exit_code"),
    [
        ("list", ["--tensorflow=2.4.0"], 0),
        ("explain", [LABEL, "--tensorflow=2.4.0"], 0),
        ("export", [], 0),
        ("remove", ["known"], 0),
        ("lint", ["--suite", FIXTURE_DIRECTORY / "prefix"], 1),
    ],
)
def test_exclusions_action_json_has_released_keys(action, arguments, expected_exit_code, run_json_command):
    run_json_command("exclusions", "add", *ADD_ARGUMENTS)
    output = run_json_command("exclusions", action, *arguments, expected_exit_code=expected_exit_code)
    assert_has_fixture_keys(f"exclusions-{action}", output)


def test_exclusions_import_json_has_released_keys(run_json_command, tmp_path):
    (tmp_path / "common.toml").write_text(f'format = 1\n[[test]]\ntargets = ["{LABEL}"]\nreason = "Too slow."\n')
    assert_has_fixture_keys("exclusions-import", run_json_command("exclusions", "import", "common.toml"))


def test_diagnose_json_has_released_keys(run_json_command, tmp_path):
    (tmp_path / "build.log").write_text("a.cc:3:1: error: 'uint32_t' does not name a type\n")
    assert_has_fixture_keys("diagnose", run_json_command("diagnose", "build.log", expected_exit_code=1))


def test_io_log_json_has_released_keys(run_json_command, tmp_path, monkeypatch):
    parser = tmp_path / "darshan-parser"
    parser.write_text("#!/bin/sh\ncat job.darshan\n")
    parser.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    paths = [*(f"/sw/lib/python3.8/site-packages/m{index}.pyc" for index in range(1024)), "/data/train.tfrecord"]
    rows = "".join(f"POSIX\t0\t1\tPOSIX_BYTES_READ\t9\t{path}\n" for path in paths)
    (tmp_path / "job.darshan").write_text("# *WARNING*: The POSIX module contains incomplete data!\n" + rows)
    assert_has_fixture_keys("io-log", run_json_command("io", "--log", "job.darshan", expected_exit_code=1))
