"""The schemas of the entries in `TestResult.details` that reports interpret. Other entries are only displayed."""

from typing import Annotated, Any, TypedDict

from ebtf.util.serialization import SchemaError, from_json_value


def _require_positive(value: float) -> None:
    if value <= 0:
        raise SchemaError(f"expected a positive number, found {value}")


def _require_non_empty(items: list) -> None:
    if not items:
        raise SchemaError("expected a non-empty array")


def _require_relative_error(value: object) -> None:
    """Accept null or a non-negative number. Unlike other stored numbers, it may be Infinity or NaN."""
    if value is None:
        return
    number = value if type(value) is float else from_json_value(float, value)
    if number < 0:
        raise SchemaError(f"expected a non-negative number, found {number}")


PositiveFloat = Annotated[float, _require_positive]


class RatioDetails(TypedDict):
    """A `Ratio` with its verdict."""

    against: str
    median: PositiveFloat
    low: PositiveFloat
    high: PositiveFloat
    limit: PositiveFloat
    busy: bool
    verdict: str


class SpeedDetails(TypedDict):
    """The timings of one workload, in seconds."""

    wall: Annotated[list[PositiveFloat], _require_non_empty]
    cpu: float
    busy: bool
    ratios: list[RatioDetails]


class OpDetails(TypedDict):
    """The relative error of one op in a graph."""

    name: str
    op: str
    error: Annotated[Any, _require_relative_error]


class TraceDetails(TypedDict):
    """The errors of a graph's ops, in graph order."""

    ops: list[OpDetails]
    culprit: str | None
    tolerance: PositiveFloat


_SCHEMAS: dict[str, type] = {"speed": SpeedDetails, "trace": TraceDetails, "coverage": str, "node": str}


def validate_details(details: dict[str, Any]) -> None:
    """Raise SchemaError if an entry of `details` does not match its schema."""
    for key, schema in _SCHEMAS.items():
        if key in details:
            try:
                from_json_value(schema, details[key])
            except SchemaError as error:
                error.location.insert(0, key)
                raise
