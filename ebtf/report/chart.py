"""Compute the SVG coordinates of the chart that plots each op's numerical error in graph order."""

import math
from dataclasses import dataclass
from typing import Any

WIDTH = 960
HEIGHT = 250
LEFT_X = 70
RIGHT_X = WIDTH - 20
# The y coordinate grows downwards. A logarithmic axis cannot show infinity or zero, so each has a separate row.
NON_FINITE_Y = 16
TOP_Y = 42
BOTTOM_Y = 196
ZERO_Y = 222
MAX_MARKERS = 400  # with more ops than this, the line is clearer without markers
MAX_TICK_INTERVALS = 6


@dataclass(kw_only=True)
class Point:
    """The position and tooltip of one op's error."""

    x: float
    y: float
    text: str
    exceeds_tolerance: bool


@dataclass
class HorizontalLine:
    """A labelled line across the chart."""

    y: float
    text: str


@dataclass(kw_only=True)
class Chart:
    """The elements that page.html draws for one trace."""

    points: list[Point]
    markers: list[Point]  # the points that are drawn as circles
    grid_lines: list[HorizontalLine]
    tolerance_line: HorizontalLine
    first_mismatch: Point | None


class _LogarithmicAxis:
    """The y axis, which spans whole powers of ten."""

    def __init__(self, values: list[float | None]) -> None:
        """Choose a range that contains all of `values`, ignoring zero and None."""
        exponents = [math.log10(value) for value in values if value] or [0]
        self._min_exponent = math.ceil(min(exponents)) - 1
        self._max_exponent = math.floor(max(exponents)) + 1
        self._exponent_span = self._max_exponent - self._min_exponent

    def get_y(self, error: float | None) -> float:
        """Return the y coordinate of `error`. None stands for infinity or NaN."""
        if error is None:
            return NON_FINITE_Y
        if error == 0:
            return ZERO_Y
        return self._get_exponent_y(math.log10(error))

    def create_grid_lines(self) -> list[HorizontalLine]:
        """Return the grid lines from bottom to top: zero, some powers of ten, and non-finite values."""
        step = math.ceil(self._exponent_span / MAX_TICK_INTERVALS)
        exponents = range(self._min_exponent, self._max_exponent + 1, step)
        lines = [HorizontalLine(self._get_exponent_y(exponent), f"1e{exponent}") for exponent in exponents]
        return [HorizontalLine(ZERO_Y, "0"), *lines, HorizontalLine(NON_FINITE_Y, "Inf, NaN")]

    def _get_exponent_y(self, exponent: float) -> float:
        """Return the y coordinate of `10 ** exponent`."""
        fraction = (exponent - self._min_exponent) / self._exponent_span
        return round(BOTTOM_Y - fraction * (BOTTOM_Y - TOP_Y), 1)


def create_chart(trace: dict[str, Any]) -> Chart:
    """Return the chart of `trace`, the value of `TestResult.details["trace"]`.

    Its keys are "ops" (in graph order), "tolerance" and "culprit" (the name of the first op that differs).
    """
    ops = trace["ops"]
    tolerance = trace["tolerance"]
    errors = [_get_finite_error(op) for op in ops]
    axis = _LogarithmicAxis([*errors, tolerance])

    points = []
    first_mismatch = None
    for index, (op, error) in enumerate(zip(ops, errors, strict=True)):
        x_fraction = (index + 0.5) / len(ops)
        error_text = "Inf or NaN" if error is None else f"{error:.2g}"
        point = Point(
            x=round(LEFT_X + x_fraction * (RIGHT_X - LEFT_X), 1),
            y=axis.get_y(error),
            text=f"{op['name']} ({op['op']}): {error_text}",
            exceeds_tolerance=error is None or error > tolerance,
        )
        points.append(point)
        if first_mismatch is None and op["name"] == trace["culprit"]:
            first_mismatch = point

    return Chart(
        points=points,
        markers=points if len(points) <= MAX_MARKERS else [],
        grid_lines=axis.create_grid_lines(),
        tolerance_line=HorizontalLine(axis.get_y(tolerance), f"tolerance {tolerance:.2g}"),
        first_mismatch=first_mismatch,
    )


def _get_finite_error(op: dict[str, Any]) -> float | None:
    """Return the error of `op`, or None if it is infinite or NaN."""
    error = op["error"]
    return error if error is not None and math.isfinite(error) else None
