"""Access to the fixtures in test/stored, and comparison of JSON output with them."""

import json

from support import REPO

FIXTURE_DIRECTORY = REPO / "test/stored/0.2.0"
CHECK_LABELS = set((FIXTURE_DIRECTORY / "check-labels.txt").read_text().split())


def read_json(path):
    return json.loads(path.read_text())


def iter_members(value, location=()):
    """Yield (location, value) for each nested value. A location is a tuple of keys and indices."""
    if isinstance(value, (dict, list)):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*location, key), member
            yield from iter_members(member, (*location, key))


def get_key_paths(value):
    """Return the dotted path of each key in `value`, without array indices."""
    return {".".join(key for key in location if isinstance(key, str)) for location, _ in iter_members(value)}


def assert_has_fixture_keys(fixture_name, output):
    """Assert that the JSON text `output` has every key of output/FIXTURE_NAME.json."""
    expected_paths = get_key_paths(read_json(FIXTURE_DIRECTORY / f"output/{fixture_name}.json"))
    assert expected_paths
    missing_paths = expected_paths - get_key_paths(json.loads(output))
    assert not missing_paths, f"{fixture_name} --json lacks {sorted(missing_paths)}"


def assert_contains(actual, expected):
    """Assert that each scalar and each empty collection in `expected` is at the same location in `actual`."""
    actual_members = dict(iter_members(actual))
    leaves = {key: value for key, value in iter_members(expected) if not (value and isinstance(value, (dict, list)))}
    assert {location: actual_members.get(location, "missing") for location in leaves} == leaves
