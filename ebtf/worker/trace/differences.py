"""Measure the difference between two recorded values of a tensor."""

from typing import Any, Dict, List, NamedTuple, Optional

import numpy as np

from ebtf.worker.numerics import exceeds_tolerance
from ebtf.worker.trace.readers import RecordedValue

MAX_PARALLEL_ITERATIONS = 32  # loop iterations whose dumps may be written in any order


class Difference(NamedTuple):
    """The difference between two values of one tensor."""

    error: Optional[float]  # relative to `magnitude`; None if only one value has Inf or NaN
    magnitude: float = 0.0  # of the largest element
    is_finite: bool = True
    timestamp: int = 0


def compare_values(first: List[RecordedValue], second: List[RecordedValue], tolerance: float) -> List[Difference]:
    """Return the difference of each execution in `first` and `second`, up to the first one above `tolerance`."""
    differences = []
    for index, (first_value, second_value) in enumerate(zip(first, second)):
        value = first_value.load()
        difference = _compute_difference(value, second_value.load())
        if difference is None:
            continue
        if exceeds_tolerance(difference.error, tolerance) and not isinstance(value, dict):
            nearby_values = second[max(index - MAX_PARALLEL_ITERATIONS, 0) : index + MAX_PARALLEL_ITERATIONS]
            candidates = [candidate for candidate in nearby_values if candidate is not second_value]
            difference = _find_match(value, candidates, tolerance) or difference
        differences.append(difference._replace(timestamp=first_value.timestamp))
        if exceeds_tolerance(difference.error, tolerance):
            break
    return differences


def get_largest_difference(differences: List[Difference]) -> Difference:
    """Return the element of `differences` with the largest error. It is finite only if all elements are."""
    largest = max(differences, key=lambda difference: float("inf") if difference.error is None else difference.error)
    return largest._replace(is_finite=all(difference.is_finite for difference in differences))


def _find_match(value: Any, candidates: List[RecordedValue], tolerance: float) -> Optional[Difference]:
    """Return the difference between `value` and the first of `candidates` within `tolerance`, or None."""
    for candidate in candidates:
        difference = _compute_difference(value, candidate.load())
        if difference and not exceeds_tolerance(difference.error, tolerance):
            return difference
    return None


def _compute_difference(first: Any, second: Any) -> Optional[Difference]:
    """Return the difference between `first` and `second`, each an array or a dict of statistics.

    Returns None if there is nothing to compare, as for a resource or an uninitialised variable.
    """
    if not all(isinstance(value, (dict, np.ndarray)) for value in (first, second)):
        return None
    with np.errstate(all="ignore"):
        if isinstance(first, dict) or isinstance(second, dict):
            return _compare_statistics(_compute_statistics(first), _compute_statistics(second))
        return _compare_arrays(first, second)


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSU" and not array.dtype.names


def _compare_arrays(first: np.ndarray, second: np.ndarray) -> Difference:
    """Return the difference between `first` and `second`. Shapes, integers and strings must be equal."""
    if first.shape != second.shape:
        return Difference(1.0)
    is_integer = first.dtype.kind in "biu"
    if is_integer or not (_is_numeric(first) and _is_numeric(second)):
        return Difference(0.0 if np.array_equal(first, second) else 1.0)

    first = first.astype(complex if np.iscomplexobj(first) else float)
    second = second.astype(complex if np.iscomplexobj(second) else float)
    is_finite = np.isfinite(first) & np.isfinite(second)
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    if not is_equal[~is_finite].all():
        return Difference(None, is_finite=False)
    first = first[is_finite]
    second = second[is_finite]
    magnitude = float(max(np.abs(first).max(), np.abs(second).max())) if first.size else 0.0
    error = float(np.abs(first - second).max() / magnitude) if magnitude else 0.0
    return Difference(error, magnitude, bool(is_finite.all()))


def _compute_statistics(value: Any) -> Dict[str, float]:
    """Return Tensor Tracer's statistics for `value`, so that a tfdbg dump can be compared with a report."""
    if isinstance(value, dict):
        # The extremes of an empty tensor are Inf, and its mean is NaN.
        is_empty = value.get("size") == 0 or value.get("norm") == 0
        return {name: float(number) if np.isfinite(number) or not is_empty else 0.0 for name, number in value.items()}
    elements = np.real(value).astype(float).ravel()
    element_count = elements.size
    if not element_count:
        elements = np.zeros(1)
    return {
        "size": element_count,
        "norm": np.sqrt(np.sum(elements * elements)),
        "max": elements.max(),
        "min": elements.min(),
        "max-abs": np.abs(elements).max(),
        "mean": elements.mean(),
        "var": elements.var(),
    }


def _compare_statistics(first: dict, second: dict) -> Optional[Difference]:
    """Return the largest difference among the statistics in both `first` and `second`, or None if they share none."""
    names = [name for name in first if name in second and name != "sparsity"]  # rounding can change a count of zeros
    if not names:
        return None
    differences = {name: _compare_arrays(np.array(first[name]), np.array(second[name])) for name in names}
    if any(difference.error is None for difference in differences.values()):
        return Difference(None, is_finite=False)

    magnitudes = [differences[name].magnitude for name in ("max", "min", "max-abs") if name in differences]
    if not magnitudes:
        magnitudes = [differences[name].magnitude for name in ("norm", "mean") if name in differences]
    magnitude = max(magnitudes, default=0.0)
    # A statistic such as the mean may be zero apart from rounding, so its own magnitude is not a usable scale.
    min_scales = {"max": magnitude, "min": magnitude, "mean": magnitude, "var": magnitude**2}
    errors = []
    for name, difference in differences.items():
        if difference.magnitude:
            absolute_error = (difference.error or 0) * difference.magnitude
            errors.append(absolute_error / max(difference.magnitude, min_scales.get(name, 0)))
    is_finite = all(difference.is_finite for difference in differences.values())
    return Difference(max(errors, default=0.0), magnitude, is_finite)
