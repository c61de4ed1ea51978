"""Remove secrets from test results before they are saved or printed."""

from dataclasses import is_dataclass, replace
from typing import Any

from ebtf.util.redaction import redact
from ebtf.util.serialization import get_json_keys

UNREDACTED_KEYS = ("label", "log", "prefix", "location", "python", "module")  # of identifiers and paths


def redact_recursively(value: Any) -> Any:
    """Return a deep copy of `value` with secrets redacted, except in the dataclass fields of `UNREDACTED_KEYS`."""
    if type(value) is str:  # not `isinstance`: members of a StrEnum must keep their type
        return redact(value)
    if isinstance(value, (list, tuple)):
        return [redact_recursively(item) for item in value]
    if isinstance(value, dict):
        return {key: redact_recursively(item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        redacted_fields = {}
        for attribute, json_key in get_json_keys(type(value)).items():
            if json_key not in UNREDACTED_KEYS:
                redacted_fields[attribute] = redact_recursively(getattr(value, attribute))
        return replace(value, **redacted_fields)
    return value
