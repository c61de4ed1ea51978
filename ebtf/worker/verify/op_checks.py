"""The op checks: run each op in isolation, in each common type, and compare it with its NumPy reference."""

import re
from functools import partial
from typing import Any, Callable, Dict, List

import numpy as np

from ebtf.worker.compat import DEVICE, ON_GPU, VERSION, add_op, create_placeholder, get_first_output, tf
from ebtf.worker.errors import CheckSkipped
from ebtf.worker.numerics import compute_relative_error, get_tolerance, increase_precision
from ebtf.worker.verify import fused_ops, optimiser_ops, quantised_ops
from ebtf.worker.verify.evaluation import Errors, OpCheck, Result, evaluate_case, measure_tensor_errors, run_on_device
from ebtf.worker.verify.op_table import OP_TABLE, REAL_TYPES
from ebtf.worker.verify.reference_ops import compute_reference_outputs
from ebtf.worker.verify.samplers import VECTOR_SIZES, Generator, Sampler

_OPTIONAL_TYPES = ("float16", "bfloat16")  # on a CPU, a missing kernel for any other type means a broken build
_MISSING_KERNEL = re.compile(
    r"No OpKernel was registered|No registered '|no supported kernel|not in list of allowed values"
)
_CAST_TYPES = ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64"]
# Each key is part of a check label, //verify/ops:KEY, and must not change.
_NEGATIVE_INPUT_CHECKS = {"Log_of_negative": "Log", "Rsqrt_of_negative": "Rsqrt", "Sqrt_of_negative": "Sqrt"}


def create_checks() -> Dict[str, Callable[[], Result]]:
    """Return the function that runs each op check, by name."""
    return {op_check.name: partial(run_op_check, op_check) for op_check in list_op_checks()}


def list_op_checks() -> List[OpCheck]:
    """Return all op checks, sorted by name."""
    op_checks = [OpCheck("Cast", _CAST_TYPES, _measure_cast)]
    for op_types, dtypes, sampler in OP_TABLE:
        for op_type in op_types.split():
            op_checks.append(OpCheck(op_type, dtypes, partial(_measure_op, op_type, sampler)))
    for name, op_type in _NEGATIVE_INPUT_CHECKS.items():
        op_checks.append(OpCheck(name, REAL_TYPES, partial(_measure_negative_input, op_type)))
    op_checks += fused_ops.OP_CHECKS + optimiser_ops.OP_CHECKS + quantised_ops.OP_CHECKS
    return sorted(op_checks, key=lambda op_check: op_check.name)


def run_op_check(op_check: OpCheck) -> Result:
    """Return a result with a case for each type of `op_check`. Raises CheckSkipped if no type has a kernel."""
    cases = [_run_case(op_check, dtype) for dtype in op_check.dtypes]
    if all(case["status"] == "skipped" for case in cases):
        raise CheckSkipped(f"{op_check.name} has no kernel for this device")
    return {"cases": cases}


def compute_output_errors(op: Any, inputs: list, outputs: list) -> Errors:
    """Return the relative error of each of the `outputs` that `op` computed from `inputs`."""
    # With extended precision, the reference avoids BLAS and the libm functions that TensorFlow calls.
    precise_inputs = [increase_precision(value, np.longdouble) for value in inputs]
    expected_outputs = compute_reference_outputs(op.type, precise_inputs, op.get_attr)
    if op.type == "Qr":  # the sign of each column depends on the implementation
        outputs = list(map(np.abs, outputs))
        expected_outputs = tuple(map(np.abs, expected_outputs))
    return [compute_relative_error(actual, expected) for actual, expected in zip(outputs, expected_outputs)]


def list_float_ops() -> List[str]:
    """Return the op types that have a float32 kernel for the CPU, or [] if this version cannot list its kernels."""
    if VERSION < (1, 12):
        return []
    from tensorflow.python.framework import kernels

    float32 = tf.float32.as_datatype_enum
    op_types = set()
    for kernel in kernels.get_all_registered_kernels().kernel:
        accepts_float32 = any(float32 in constraint.allowed_values.list.type for constraint in kernel.constraint)
        is_onednn_variant = kernel.op.startswith("_Mkl")  # it replaces an op that is already counted
        if kernel.device_type == "CPU" and accepts_float32 and not is_onednn_variant:
            op_types.add(kernel.op)
    return sorted(op_types)


def _run_case(op_check: OpCheck, dtype: str) -> Result:
    """Run `op_check` for `dtype`. The case is skipped if an optional kernel is missing."""
    name = f"{op_check.name}.{dtype}"
    try:
        with tf.Graph().as_default():
            return evaluate_case(name, op_check.measure_errors(dtype), get_tolerance(dtype))
    except (tf.errors.OpError, TypeError) as error:
        is_kernel_optional = ON_GPU or dtype in _OPTIONAL_TYPES or VERSION < (1, 15)
        if is_kernel_optional and _MISSING_KERNEL.search(str(error)):
            return {"name": name, "status": "skipped", "message": "no kernel for this type and device"}
        raise


def _create_generator(dtype: str) -> Generator:
    """Return the function that generates random arrays of `dtype` for a sampler."""
    random = np.random.RandomState(0)  # its sequence is the same in every NumPy version

    def generate_array(shape: Any, low: float = -2, high: float = 2) -> np.ndarray:
        values = np.asarray(random.uniform(low, high, shape))
        if dtype.startswith("complex"):
            values = values + 1j * random.uniform(low, high, shape)
        elif dtype.startswith("int"):
            values = values * 100
        return np.asarray(values).astype(tf.as_dtype(dtype).as_numpy_dtype)

    return generate_array


def _measure_op(op_type: str, sampler: Sampler, dtype: str) -> Errors:
    """Run an op of `op_type` for each call that `sampler` returns for `dtype`, and return the errors of the outputs."""
    feeds: dict = {}
    ops = []
    inputs_by_call = []
    for call in sampler(_create_generator(dtype)):
        inputs = list(call)
        attributes = inputs.pop() if isinstance(inputs[-1], dict) else {}
        tensors = [create_placeholder(value, feeds) if isinstance(value, np.ndarray) else value for value in inputs]
        with tf.device(DEVICE):
            output_tensors = add_op(op_type, *tensors, **attributes)
        ops.append(get_first_output(output_tensors).op)
        inputs_by_call.append(inputs)

    outputs_by_call = run_on_device([op.outputs[:2] for op in ops], feeds)
    errors = []
    for op, inputs, outputs in zip(ops, inputs_by_call, outputs_by_call):
        errors += compute_output_errors(op, inputs, outputs)
    return errors


def _measure_cast(dtype: str) -> Errors:
    """Return the errors of casting from float32 to `dtype` and back."""
    feeds: dict = {}
    pairs = []
    for size in VECTOR_SIZES:
        integers = np.random.RandomState(0).randint(0, 128, size)  # exact in every type
        source = create_placeholder(integers.astype("float32"), feeds)
        with tf.device(DEVICE):
            converted = tf.cast(source, dtype)
            restored = tf.cast(converted, "float32")
        pairs += [(converted, integers), (restored, integers)]
    return measure_tensor_errors(pairs, feeds)


def _measure_negative_input(op_type: str, dtype: str) -> Errors:
    """Return the errors of `op_type` on negative inputs of `dtype`, for which it must return NaN.

    Vectorised code that returns a number for the root or the logarithm of a negative value hides a bug in a model.
    """
    feeds: dict = {}
    pairs = []
    for size in VECTOR_SIZES:
        negative_values = create_placeholder(_create_generator(dtype)(size, -3, -0.5), feeds)
        with tf.device(DEVICE):
            is_nan = add_op("IsNan", add_op(op_type, negative_values))
        pairs.append((is_nan, np.ones(size)))
    return measure_tensor_errors(pairs, feeds)
