"""Compare TensorFlow's results with expected values, and turn the errors into check results."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional

import numpy as np

from ebtf.worker.compat import create_session
from ebtf.worker.errors import CheckFailedError
from ebtf.worker.numerics import compute_relative_error

# The JSON keys of a TestResult or CaseResult. A check passes unless its "status" or that of a case says otherwise.
Result = Dict[str, Any]
# Relative errors, in which None stands for Inf or NaN.
Errors = List[Optional[float]]


class OpCheck(NamedTuple):
    """The check of one op."""

    name: str  # part of the check label, //verify/ops:NAME
    dtypes: List[str]  # each is one case
    measure_errors: Callable[[str], Errors]  # takes a type, and builds its ops in the default graph


def run_on_device(fetches: list, feeds: dict) -> list:
    """Return the values of `fetches` for `feeds`, without graph optimisation or a fallback to another device."""
    with create_session(optimise=False, allow_soft_placement=False) as session:
        return session.run(fetches, feeds)


def measure_tensor_errors(pairs: List[tuple], feeds: dict) -> Errors:
    """Run each (tensor, expected value) in `pairs` with `feeds`, and return the relative error of each."""
    actual_values = run_on_device([tensor for tensor, _ in pairs], feeds)
    errors = []
    for actual, (_, expected) in zip(actual_values, pairs):
        if actual.dtype.names:  # a quantised type is a structured type with one field
            actual = actual[actual.dtype.names[0]]
        errors.append(compute_relative_error(actual, expected))
    return errors


def evaluate_case(name: str, errors: list, tolerance: float) -> Result:
    """Return the result of the case `name`, which passes if none of `errors` exceeds `tolerance`."""
    if None in errors:
        return {"name": name, "status": "failed", "message": "the result contains Inf or NaN"}
    max_error = max(errors)
    if max_error > tolerance:
        message = f"incorrect result: relative error {max_error:.1e} exceeds the tolerance {tolerance:.0e}"
        return {"name": name, "status": "failed", "message": message}
    return {"name": name, "status": "passed", "message": f"relative error {max_error:.1e}"}


def assert_equal(operation: str, actual: Any, expected: Any) -> None:
    """Raise CheckFailedError unless `actual`, the result of `operation`, equals `expected` exactly."""
    if not np.array_equal(actual, expected):
        raise CheckFailedError(f"{operation} returned {actual!r:.200}, expected {expected!r:.200}")
