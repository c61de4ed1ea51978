"""Checks of the ops that update variables."""

import inspect
from functools import partial
from typing import Any, Dict, List

import numpy as np

from ebtf.worker.compat import DEVICE, VERSION, add_op, create_placeholder, tf
from ebtf.worker.errors import CheckSkipped
from ebtf.worker.numerics import FLOAT32_TOLERANCE, exceeds_tolerance, increase_precision
from ebtf.worker.verify.evaluation import Errors, OpCheck, measure_tensor_errors
from ebtf.worker.verify.op_table import REAL_TYPES
from ebtf.worker.verify.reference_optimisers import HYPERPARAMETERS, UPDATE_RULES, VARIABLE_RANGES
from ebtf.worker.verify.samplers import VECTOR_SIZES

ROW_COUNT = 5  # of each variable
SPARSE_INDICES = np.array([4, 0, 2], np.int32)  # the rows that a sparse op updates

Variables = Dict[str, np.ndarray]


def _get_input_names(op_type: str) -> List[str]:
    """Return the parameter names of the update rule for `op_type`."""
    return list(inspect.signature(UPDATE_RULES[op_type]).parameters)


def _get_updated_rows(op_type: str) -> Any:
    """Return the NumPy index of the rows that `op_type` updates."""
    is_sparse = "Sparse" in op_type or "indices" in _get_input_names(op_type)
    return SPARSE_INDICES if is_sparse else slice(None)


def _generate_inputs(op_type: str, dtype: str, column_count: int) -> tuple:
    """Return the initial values of the variables of `op_type` by name, and a gradient for the updated rows."""
    random = np.random.RandomState(0)
    shape = (ROW_COUNT, column_count)
    variable_names = [name for name in _get_input_names(op_type) if name in VARIABLE_RANGES]
    variables = {name: random.uniform(*VARIABLE_RANGES[name], shape).astype(dtype) for name in variable_names}
    gradient = random.uniform(-2, 2, shape).astype(dtype)
    return variables, gradient[_get_updated_rows(op_type)]


def _add_update(op_type: str, variables: Variables, gradient: np.ndarray, feeds: dict, attributes: dict) -> list:
    """Add ops that initialise `variables` and update them once with `op_type`. Return a tensor for each new value."""
    dtype = gradient.dtype.name
    input_names = _get_input_names(op_type)
    inputs = {"indices": SPARSE_INDICES, "grad": create_placeholder(gradient, feeds)}
    for name in input_names:
        if name in HYPERPARAMETERS:
            inputs[name] = create_placeholder(np.asarray(HYPERPARAMETERS[name], dtype), feeds)
    initial_values = {name: create_placeholder(value, feeds) for name, value in variables.items()}
    if "Sparse" in op_type:
        input_names.insert(input_names.index("grad") + 1, "indices")

    with tf.device(DEVICE):
        assignments = []
        for name, value in variables.items():
            inputs[name] = add_op("VarHandleOp", dtype, value.shape, shared_name=f"{name}{value.shape[1]}")
            assignments.append(add_op("AssignVariableOp", inputs[name], initial_values[name]))
        with tf.control_dependencies(assignments):
            update = add_op(op_type, *[inputs[name] for name in input_names], **attributes)
        with tf.control_dependencies([update]):
            return [add_op("ReadVariableOp", inputs[name], dtype) for name in variables]


def _compute_expected_values(op_type: str, variables: Variables, gradient: np.ndarray) -> List[np.ndarray]:
    """Return the value of each of `variables` after one update with `op_type`, computed in extended precision."""
    rows = _get_updated_rows(op_type)
    expected_values = {name: value.astype(np.longdouble) for name, value in variables.items()}
    inputs = {
        **HYPERPARAMETERS,
        **{name: value[rows] for name, value in expected_values.items()},
        "grad": increase_precision(gradient, np.longdouble),
        "indices": SPARSE_INDICES,
    }
    updated_values = UPDATE_RULES[op_type](*[inputs[name] for name in _get_input_names(op_type)])
    for expected, updated in zip(expected_values.values(), updated_values):
        expected[rows] = updated
    return list(expected_values.values())


def _measure_update(op_type: str, dtype: str, **attributes: Any) -> Errors:
    """Return the errors of one update with `op_type` and `attributes`, for variables of `dtype` in each size."""
    feeds: dict = {}
    pairs: List[tuple] = []
    for column_count in VECTOR_SIZES:
        variables, gradient = _generate_inputs(op_type, dtype, column_count)
        tensors = _add_update(op_type, variables, gradient, feeds, attributes)
        pairs += zip(tensors, _compute_expected_values(op_type, variables, gradient))
    return measure_tensor_errors(pairs, feeds)


def _measure_optimiser(op_type: str, dtype: str) -> Errors:
    """Return the errors of `op_type` for `dtype`. Raises CheckSkipped for a bug in every build of this version."""
    errors = _measure_update(op_type, dtype)
    may_have_known_bug = op_type == "ResourceApplyFtrlV2" and (2, 3) <= VERSION < (2, 6)
    if may_have_known_bug and not _is_within_tolerance(errors):
        inverted_errors = _measure_update(op_type, dtype, multiply_linear_by_lr=True)
        if _is_within_tolerance(inverted_errors):
            raise CheckSkipped(
                "every build of this TensorFlow version inverts the attribute multiply_linear_by_lr, "
                "so FTRL with L2 shrinkage trains incorrectly"
            )
    return errors


def _is_within_tolerance(errors: Errors) -> bool:
    return not any(exceeds_tolerance(error, FLOAT32_TOLERANCE) for error in errors)


OP_CHECKS = [OpCheck(op_type, REAL_TYPES, partial(_measure_optimiser, op_type)) for op_type in UPDATE_RULES]
