"""A damaged stored file is reported by its own path, and never causes a traceback."""

import copy
import functools
import json
import operator
import shutil

import pytest
from stored_files import FIXTURE_DIRECTORY, iter_members, read_json

from ebtf.cli import main
from ebtf.compile.cache.input_manifest import InputManifest
from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.results import RunResults
from ebtf.publish import modulefile
from ebtf.publish.manifest import Manifest
from ebtf.report import console, html, junit
from ebtf.suite.model import Suite
from ebtf.suite.runner.job_array import load_task_spec
from ebtf.trace import recordings

LOADERS = {
    "interrupted/results.json": lambda path: RunResults.load(path.parent),
    "interrupted/journal.jsonl": lambda path: RunResults.load(path.parent),
    "slurm/suite.json": lambda path: Suite.load(path.parent),
    "slurm/tasks/0.json": lambda path: load_task_spec(path, Suite.load(path.parents[1])),
    "prefix/ebtf/installation.json": lambda path: Installation.load(path.parents[1]),
    "prefix/ebtf/files.json": lambda path: Manifest.load(path.parents[1]),
    "darshan/ebtf/module.json": lambda path: modulefile.render_module_settings(path.parents[1], "Lua"),
    "trace/recording.json": lambda path: recordings.describe_recording(path.parent),
    "inputs.json": InputManifest.load,
}
CORRUPTIONS = {
    "truncated": lambda content: content[:25],
    "null bytes": lambda content: bytes(len(content)),
    "invalid UTF-8": lambda content: content.replace(b'"', b'"\xff', 1),
    "array": lambda content: b"[]",
    "null": lambda content: b"null",
    "empty object": lambda content: b"{}",
    "only format": lambda content: b'{"format": 1}',
    "unknown key": lambda content: content.replace(b"{", b'{"unknown": 1, ', 1),
    "deep nesting": lambda content: b"[" * 500_000,
    "oversized number": lambda content: b'{"format": ' + b"9" * 5000 + b"}",
}


@pytest.fixture
def fixture_copy(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "stored", ignore=shutil.ignore_patterns("output"))


def replace_member(document, location, value):
    """Return a copy of `document` with `value` at `location`."""
    result = copy.deepcopy(document)
    functools.reduce(operator.getitem, location[:-1], result)[location[-1]] = value
    return result


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", LOADERS)
def test_loading_corrupted_file_names_that_file(name, corruption, fixture_copy):
    path = fixture_copy / name
    LOADERS[name](path)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()) + b"\n")
    with pytest.raises(EbtfError) as raised:
        LOADERS[name](path)
    assert str(raised.value).startswith(f"{path} is damaged")
    assert len(str(raised.value)) < len(str(path)) + 300


@pytest.mark.parametrize("name", LOADERS)
def test_loading_string_replaced_by_array_names_that_file(name, fixture_copy):
    path = fixture_copy / name
    document = json.loads(path.read_text().splitlines()[0])
    locations = [location for location, value in iter_members(document) if isinstance(value, str)]
    assert locations
    for location in locations:
        path.write_text(json.dumps(replace_member(document, location, [])) + "\n")
        with pytest.raises(EbtfError) as raised:
            LOADERS[name](path)
        assert str(raised.value).startswith(f"{path} is damaged")


@pytest.mark.parametrize("directory", ["speed", "compare"])
@pytest.mark.parametrize("value", [None, "\0", -1, 0, 10**400, float("nan"), [], {}], ids=lambda value: f"{value!r:.5}")
def test_results_with_any_replaced_record_member_are_rejected_or_rendered(directory, value, tmp_path):
    document = read_json(FIXTURE_DIRECTORY / directory / "results.json")
    del document["records"][1:]
    document["records"][0]["status"] = "failed"  # so that reports read its log
    path = tmp_path / "results.json"
    for location, _ in iter_members(document["records"], ("records",)):
        path.write_text(json.dumps(replace_member(document, location, value)))
        try:
            run = RunResults.load(path)
        except EbtfError as error:
            assert str(error).startswith(f"{path} is damaged")
        else:
            assert "FAILED" in console.format_run(run)
            assert "<h2>Failures" in html.render_page([run])
            assert "<failure" in junit.render_document([run])


def test_report_names_line_of_damaged_journal(fixture_copy, capsys):
    journal = fixture_copy / "interrupted/journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([lines[0], lines[1][:40] + "\n", *lines[2:]]))
    assert main(["report", str(journal.parent)]) == 2
    message = capsys.readouterr().err
    assert f"{journal} is damaged" in message
    assert "on line 2" in message
    assert "results.json" not in message


def test_unterminated_last_journal_line_is_ignored(fixture_copy):
    expected_records = RunResults.load(fixture_copy / "interrupted").records
    with (fixture_copy / "interrupted/journal.jsonl").open("a") as journal:
        journal.write('{"label": "//tensorflow/python:known_test", "sta')
    assert RunResults.load(fixture_copy / "interrupted").records == expected_records


def test_suite_with_unknown_test_size_is_rejected(fixture_copy):
    path = fixture_copy / "slurm/suite.json"
    path.write_text(path.read_text().replace('"medium"', '"mediun"'))
    with pytest.raises(EbtfError, match=r"suite\.json is damaged.*tests\.0\.size"):
        Suite.load(path.parent)
