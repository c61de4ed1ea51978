"""Conversion between dataclasses and JSON, with keys that do not depend on attribute names.

A dataclass declares the key of each attribute::

    @json_keys(output_directory="folder", cache=None)
    @dataclass
    class Example:
        output_directory: Path
        cache: dict[str, str] = field(default_factory=dict)

To rename an attribute, change the field and the keyword. The string is the stored format, and must not change.
"""

import contextlib
import dataclasses
import json
import math
import reprlib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import NoneType
from typing import Any

from ebtf.core.errors import EbtfError

type Decoder = Callable[[Any], Any]

_KEYS_BY_CLASS: dict[type, dict[str, str]] = {}
_JSON_TYPE_NAMES = {str: "a string", int: "an integer", list: "an array", dict: "an object"}


class SchemaError(ValueError):
    """A JSON value that does not match the expected type. `location` lists the keys and indices that lead to it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.location: list[str | int] = []

    def __str__(self) -> str:
        prefix = ".".join(map(str, self.location))
        return f"{prefix}: {self.args[0]}" if prefix else self.args[0]


def json_keys[T](**keys: str | None) -> Callable[[type[T]], type[T]]:
    """Return a dataclass decorator that registers `attribute="key"` pairs. A key of None means "not serialized".

    The decorator raises TypeError unless `keys` names exactly the fields of the class, each with a distinct key.
    """

    def register_class(cls: Any) -> Any:
        attributes = {field.name for field in dataclasses.fields(cls)}
        if mismatched := sorted(attributes ^ keys.keys()):
            raise TypeError(f"@json_keys and the fields of {cls.__name__} differ in: {', '.join(mismatched)}")
        serialized = {attribute: key for attribute, key in keys.items() if key is not None}
        if len(set(serialized.values())) != len(serialized):
            raise TypeError(f"@json_keys maps two fields of {cls.__name__} to the same key")
        _KEYS_BY_CLASS[cls] = serialized
        return cls

    return register_class


def get_json_keys(cls: type) -> Mapping[str, str]:
    """Return `{attribute: key}` for the serialized fields of `cls`. Raise TypeError if `cls` has no mapping."""
    if cls not in _KEYS_BY_CLASS:
        raise TypeError(f"{cls.__name__} has no JSON key mapping. Declare one with @json_keys.")
    return _KEYS_BY_CLASS[cls]


def to_json_object(instance: object) -> dict[str, Any]:
    """Return `{key: value}` for the serialized fields of `instance`. Nested values are left to `encode_json`."""
    return {key: getattr(instance, attribute) for attribute, key in get_json_keys(type(instance)).items()}


def encode_json(value: object) -> str:
    """Return `value` as one line of JSON. It may contain paths, and instances of classes with `@json_keys`."""
    return json.dumps(value, default=lambda item: str(item) if isinstance(item, Path) else to_json_object(item))


def from_json_value[T](expected_type: type[T], value: object) -> T:
    """Convert the parsed JSON `value` to `expected_type`, or raise SchemaError.

    A missing key takes the default of its field. An unknown key is an error. The metadata of an `Annotated` type
    are validators: functions that take the converted value and may raise SchemaError.
    """
    return _create_decoder(typing.cast(Any, expected_type))(value)


def decode_json[T](expected_type: type[T], text: str | bytes) -> T:
    """Parse the JSON `text` as `expected_type`, or raise ValueError."""
    return from_json_value(expected_type, json.loads(text))


def validate_path(path: str) -> None:
    """Raise SchemaError if the operating system would reject `path`. For use as `Annotated[str, validate_path]`."""
    if "\0" in path:
        raise SchemaError("expected a path without null characters")


@contextlib.contextmanager
def report_damaged_file(path: Path, description: str) -> Iterator[None]:
    """Convert a decoding failure into an Error that names `path` and its expected content, `description`."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise EbtfError(f"{path} is damaged, or does not contain {description}: {error}") from None


@cache
def _create_decoder(annotation: Any) -> Decoder:
    """Return a function that validates a parsed JSON value and converts it to the type `annotation`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation in _SCALAR_DECODERS:
        return _SCALAR_DECODERS[annotation]
    if origin is typing.Annotated:
        return partial(_decode_validated, _create_decoder(arguments[0]), arguments[1:])
    if origin is typing.Union and arguments[1:] == (NoneType,):
        decode_value = _create_decoder(arguments[0])
        return lambda value: None if value is None else decode_value(value)
    if origin is list:
        return partial(_decode_list, _create_decoder(arguments[0]))
    if origin is tuple:
        return partial(_decode_tuple, [_create_decoder(argument) for argument in arguments])
    if origin is dict:
        return partial(_decode_dict, _create_decoder(arguments[1]))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return partial(_decode_enum, annotation)
    if typing.is_typeddict(annotation):
        annotations = typing.get_type_hints(annotation, include_extras=True)
        decoders = {key: _create_decoder(member) for key, member in annotations.items()}
        return partial(_decode_object, decoders, annotation.__required_keys__)
    return _create_dataclass_decoder(annotation)


def _create_dataclass_decoder(cls: Any) -> Decoder:
    """Return a function that converts a JSON object to an instance of `cls`."""
    keys = get_json_keys(cls)
    annotations = typing.get_type_hints(cls, include_extras=True)
    attributes = {key: attribute for attribute, key in keys.items()}
    decoders = {key: _create_decoder(annotations[attribute]) for attribute, key in keys.items()}
    required_keys = {
        keys[field.name]
        for field in dataclasses.fields(cls)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }

    def decode_instance(value: Any) -> Any:
        members = _decode_object(decoders, required_keys, value)
        return cls(**{attributes[key]: member for key, member in members.items()})

    return decode_instance


def _decode_object(decoders: Mapping[str, Decoder], required_keys: Set[str], value: Any) -> dict[str, Any]:
    """Decode a JSON object that has all of `required_keys`, and only keys that are in `decoders`."""
    _require_type(dict, value)
    if missing_keys := required_keys - value.keys():
        raise SchemaError(f"missing key {min(missing_keys)!r}")
    if unknown_keys := value.keys() - decoders.keys():
        raise SchemaError(f"unknown key {reprlib.repr(min(unknown_keys))}")
    return {key: _decode_member(decoders[key], member, key) for key, member in value.items()}


def _decode_validated(decode_value: Decoder, validators: Iterable[Callable[[Any], None]], value: Any) -> Any:
    decoded = decode_value(value)
    for validate in validators:
        validate(decoded)
    return decoded


def _decode_member(decode_value: Decoder, value: Any, key_or_index: str | int) -> Any:
    """Decode one member of an object or array, and add `key_or_index` to the location of any SchemaError."""
    try:
        return decode_value(value)
    except SchemaError as error:
        error.location.insert(0, key_or_index)
        raise


def _require_type(json_type: type, value: Any) -> Any:
    if type(value) is not json_type:
        raise SchemaError(f"expected {_JSON_TYPE_NAMES[json_type]}, found {reprlib.repr(value)}")
    return value


def _decode_bool(value: Any) -> bool:
    if value not in (True, False):  # includes 1 and 0, which an easyconfig may give for a boolean parameter
        raise SchemaError(f"expected a boolean, found {reprlib.repr(value)}")
    return bool(value)


def _decode_int(value: Any) -> int:
    if _require_type(int, value).bit_length() > 64:
        raise SchemaError(f"expected an integer of at most 64 bits, found {reprlib.repr(value)}")
    return value


def _decode_float(value: Any) -> float:
    with contextlib.suppress(OverflowError):  # an integer beyond the range of a float
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    raise SchemaError(f"expected a finite number, found {reprlib.repr(value)}")


def _decode_enum(cls: type[Enum], value: Any) -> Enum:
    try:
        return cls(value)
    except ValueError:
        raise SchemaError(f"unknown value {reprlib.repr(value)}") from None


def _decode_list(decode_item: Decoder, value: Any) -> list:
    return [_decode_member(decode_item, item, index) for index, item in enumerate(_require_type(list, value))]


def _decode_tuple(decoders: list[Decoder], value: Any) -> tuple:
    if len(_require_type(list, value)) != len(decoders):
        raise SchemaError(f"expected {len(decoders)} items, found {len(value)}")
    return tuple(_decode_member(decoders[index], item, index) for index, item in enumerate(value))


def _decode_dict(decode_item: Decoder, value: Any) -> dict:
    return {key: _decode_member(decode_item, item, key) for key, item in _require_type(dict, value).items()}


_SCALAR_DECODERS: dict[Any, Decoder] = {
    Any: lambda value: value,
    str: partial(_require_type, str),
    bool: _decode_bool,
    int: _decode_int,
    float: _decode_float,
    Path: lambda value: Path(_require_type(str, value)),
}
