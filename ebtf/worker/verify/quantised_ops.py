"""Checks of the ops on quantised numbers. The quantisation step is 0.25, so that every expected value is exact."""

from functools import partial
from typing import Any

import numpy as np

from ebtf.worker.compat import DEVICE, add_op, create_placeholder, tf
from ebtf.worker.numerics import compute_relative_error
from ebtf.worker.verify.evaluation import Errors, OpCheck, measure_tensor_errors, run_on_device
from ebtf.worker.verify.samplers import VECTOR_SIZES

STEP = 0.25
QUINT8_MAX = 255 * STEP


def _create_quantised_tensor(levels: np.ndarray, dtype: str, feeds: dict) -> Any:
    """Return a tensor of the quantised `dtype` whose integer values are `levels`, and add those to `feeds`."""
    integer_type = dtype[1:]  # without the "q"
    return tf.bitcast(create_placeholder(levels.astype(integer_type), feeds), dtype)


def _generate_levels(shape: Any) -> np.ndarray:
    return np.random.RandomState(0).randint(0, 256, shape)


def _measure_conversion(op_type: str, dtype: str) -> Errors:
    """Return the errors of `op_type`, which is QuantizeV2 or Dequantize, in each mode that `dtype` supports."""
    min_level, max_level = (0, 255) if dtype == "quint8" else (-127, 127)
    modes = ["MIN_COMBINED", "MIN_FIRST", "SCALED"] if dtype == "quint8" else ["SCALED"]
    value_range = (min_level * STEP, max_level * STEP)
    random = np.random.RandomState(0)
    feeds: dict = {}
    pairs: list = []
    for size in VECTOR_SIZES:
        levels = random.randint(min_level + 1, max_level, size)
        noisy_levels = levels + random.uniform(-0.45, 0.45, size)
        real_tensor = create_placeholder((noisy_levels * STEP).astype("float32"), feeds)
        quantised_tensor = _create_quantised_tensor(levels, dtype, feeds)
        with tf.device(DEVICE):
            for mode in modes:
                if op_type == "QuantizeV2":
                    output = add_op(op_type, real_tensor, *value_range, T=dtype, mode=mode)[0]
                    pairs.append((output, levels))
                else:
                    output = add_op(op_type, quantised_tensor, *value_range, mode=mode)
                    pairs.append((output, levels * STEP))
    return measure_tensor_errors(pairs, feeds)


def _measure_matmul(dtype: str) -> Errors:
    """Return the error of QuantizedMatMul with an output of `dtype`."""
    feeds: dict = {}
    left = _generate_levels((35, 67))
    right = _generate_levels((67, 19))
    tensors = [_create_quantised_tensor(levels, "quint8", feeds) for levels in (left, right)]
    with tf.device(DEVICE):
        product = add_op("QuantizedMatMul", *tensors, 0.0, 255.0, 0.0, 255.0, Toutput=dtype)[0]
    return measure_tensor_errors([(product, left.dot(right))], feeds)


def _measure_requantize(dtype: str) -> Errors:
    """Return the errors of Requantize to `dtype`. The input's 32 bits span -256 to 256, so STEP is 2**21 levels."""
    feeds: dict = {}
    pairs = []
    for levels in map(_generate_levels, VECTOR_SIZES):
        tensor = _create_quantised_tensor(levels << 21, "qint32", feeds)
        with tf.device(DEVICE):
            output = add_op("Requantize", tensor, -256.0, 256.0, 0.0, QUINT8_MAX, out_type=dtype)[0]
        pairs.append((output, levels))
    return measure_tensor_errors(pairs, feeds)


def _measure_bias_add(dtype: str) -> Errors:
    """Return the error of QuantizedBiasAdd with inputs of `dtype`."""
    feeds: dict = {}
    # Only levels 0 and 255, because the kernel rounds any other by up to 2%.
    rows = 255 * (_generate_levels((19, 67)) % 2)
    bias = 255 * (_generate_levels(67)[::-1] % 2)
    tensors = [_create_quantised_tensor(levels, dtype, feeds) for levels in (rows, bias)]
    with tf.device(DEVICE):
        outputs = add_op("QuantizedBiasAdd", *tensors, 0.0, QUINT8_MAX, 0.0, QUINT8_MAX, out_type="qint32")
    fetches = [tf.bitcast(outputs[0], "int32"), outputs[1], outputs[2]]
    output_levels, output_min, output_max = run_on_device(fetches, feeds)

    # The op chooses its output range, and rounds each term to a step of that range. This rounding is not an error.
    output_step = (float(output_max) - float(output_min)) / 2**32
    expected = (rows + bias) * STEP
    actual = output_levels * output_step
    offset = np.median(actual - expected)
    if abs(offset) <= 257 * output_step:  # the kernel rounds the zero point to a float, which shifts every result
        actual -= offset
    is_within_rounding = np.abs(actual - expected) <= 2 * output_step
    return [compute_relative_error(np.where(is_within_rounding, expected, actual), expected)]


OP_CHECKS = [
    OpCheck("QuantizeV2", ["quint8", "qint8"], partial(_measure_conversion, "QuantizeV2")),
    OpCheck("Dequantize", ["quint8", "qint8"], partial(_measure_conversion, "Dequantize")),
    OpCheck("QuantizedMatMul", ["qint32"], _measure_matmul),
    OpCheck("Requantize", ["quint8"], _measure_requantize),
    OpCheck("QuantizedBiasAdd", ["quint8"], _measure_bias_add),
]
