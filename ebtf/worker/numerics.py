"""The measure of numerical error, and its tolerance for each type."""

from typing import Any, Optional

import numpy as np

from ebtf.worker.errors import CheckFailedError

# A tenth of the smallest fault that the checks are documented to detect, and far above rounding error.
FLOAT32_TOLERANCE = 1e-4
_TOLERANCES = {"float64": 1e-10, "complex128": 1e-10, "float16": 1e-2, "bfloat16": 5e-2}


def get_tolerance(dtype: str) -> float:
    """Return the largest acceptable relative error for the type named `dtype`."""
    if dtype.startswith(("int", "uint", "qint32")):
        return 0.0
    return _TOLERANCES.get(dtype, FLOAT32_TOLERANCE)


def exceeds_tolerance(error: Optional[float], tolerance: float) -> bool:
    """Return whether `error` is above `tolerance`. None, which stands for Inf or NaN, always is."""
    return error is None or error > tolerance


def increase_precision(value: Any, real_type: Any = np.float64) -> np.ndarray:
    """Return `value` as an array with the precision of `real_type`. Integers and booleans keep their type."""
    array = np.asarray(value)
    if array.dtype.kind in "biu":
        return array
    if array.dtype.kind == "c":
        return array.astype(np.result_type(real_type, np.complex128))
    return array.astype(np.float64).astype(real_type)


def compute_relative_error(actual: Any, expected: Any) -> Optional[float]:
    """Return the largest relative error of any element of `actual`, or None if it contains Inf or NaN.

    The error of an element below the mean magnitude is relative to that mean, because the element may result from
    cancellation. Raises CheckFailedError if the shapes of `actual` and `expected` differ.
    """
    actual = increase_precision(actual) * 1.0
    expected = increase_precision(expected) * 1.0
    if actual.shape != expected.shape:
        raise CheckFailedError(f"the result has shape {actual.shape}, expected {expected.shape}")
    if not np.isfinite(actual).all():
        return None
    if not actual.size:
        return 0.0
    magnitudes = np.abs(expected)
    scales = np.maximum(magnitudes, magnitudes.mean() or 1.0)
    return float(np.max(np.abs(actual - expected) / scales))
