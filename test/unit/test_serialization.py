import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from stored_files import FIXTURE_DIRECTORY, read_json

from ebtf.core.records import Status
from ebtf.report.redaction import redact_recursively
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import SchemaError, decode_json, encode_json, json_keys


@json_keys(status="state", duration="seconds")
@dataclass
class Attempt:
    status: Status
    duration: float = 0.0


@json_keys(output_directory="folder", attempts="tries", job_count="jobs", use_fork="fork", cache=None)
@dataclass
class Job:
    output_directory: Path
    attempts: list[Attempt] = field(default_factory=list)
    job_count: int | None = None
    use_fork: bool = False
    cache: dict[str, str] = field(default_factory=dict)


def test_encode_json_uses_declared_keys_and_omits_unserialized_fields():
    job = Job(Path("/a"), [Attempt(Status.TIMED_OUT, 1.5)], 2, cache={"a": "b"})
    expected = {"folder": "/a", "tries": [{"state": "timed out", "seconds": 1.5}], "jobs": 2, "fork": False}
    assert json.loads(encode_json(job)) == expected
    assert decode_json(Job, encode_json(job)) == dataclasses.replace(job, cache={})


def test_class_with_renamed_attributes_reads_and_writes_released_file(tmp_path):
    @json_keys(checksums="digests", previous_signature="replaces")
    @dataclass
    class RenamedManifest:
        checksums: dict[str, str]
        previous_signature: str

    fixture = FIXTURE_DIRECTORY / "prefix/ebtf/files.json"
    manifest = load_json(fixture, 1, "a manifest", RenamedManifest)
    assert manifest.checksums["lib64"] == "-> lib"
    save_json(tmp_path / "files.json", 1, manifest)
    assert read_json(tmp_path / "files.json") == read_json(fixture)


def test_redaction_exempts_renamed_attribute_by_its_key():
    @json_keys(log_path="log", error_line="message")
    @dataclass
    class RenamedRecord:
        log_path: str
        error_line: str

    url = "http://user:s3cret@proxy"
    record = redact_recursively(RenamedRecord(url, url))
    assert record.log_path == url
    assert "s3cret" not in record.error_line


def test_class_without_mapping_is_rejected():
    @dataclass
    class Unmapped:
        name: str

    with pytest.raises(TypeError, match="Unmapped has no JSON key mapping"):
        encode_json({"nested": [Unmapped("a")]})
    with pytest.raises(TypeError, match="Unmapped has no JSON key mapping"):
        decode_json(Unmapped, '{"name": "a"}')


def test_subclass_does_not_inherit_mapping():
    @dataclass
    class TimedAttempt(Attempt):
        start_time: float = 0.0

    with pytest.raises(TypeError, match="TimedAttempt has no JSON key mapping"):
        encode_json(TimedAttempt(Status.PASSED))


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"first": "a"}, "differ in: second"),
        ({"first": "a", "second": "b", "third": "c"}, "differ in: third"),
        ({"first": "a", "second": "a"}, "to the same key"),
    ],
)
def test_mapping_that_does_not_match_fields_is_rejected(keys, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        json_keys(**keys)(dataclasses.make_dataclass("Pair", ["first", "second"]))


@pytest.mark.parametrize(
    ("members", "expected_message"),
    [
        ({"tries": [{}]}, "tries.0: missing key 'state'"),
        ({"tries": [{"state": "fine"}]}, "tries.0.state: unknown value 'fine'"),
        ({"tries": [{"state": "passed", "seconds": "1"}]}, "tries.0.seconds: expected a finite number, found '1'"),
        ({"tries": {}}, "tries: expected an array"),
        ({"jobs": True}, "jobs: expected an integer"),
        ({"fork": "no"}, "fork: expected a boolean"),
        ({"cache": {}}, "unknown key 'cache'"),
    ],
)
def test_decode_json_reports_location_of_invalid_value(members, expected_message):
    with pytest.raises(SchemaError, match=re.escape(expected_message)):
        decode_json(Job, json.dumps({"folder": "/a", **members}))


def test_decode_json_accepts_integer_as_boolean():
    """0.2.0 stores `test_fork = 1` of an easyconfig unchanged."""
    assert decode_json(Job, '{"folder": "/a", "fork": 1}').use_fork is True
