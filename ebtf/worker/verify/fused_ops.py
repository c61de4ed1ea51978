"""Checks of kernels that no single op reaches: those that Grappler fuses from several ops, and paired kernels."""

from functools import partial
from typing import Any, List

import numpy as np

from ebtf.worker.compat import DEVICE, add_op, create_placeholder, create_session, tf
from ebtf.worker.errors import CheckSkipped
from ebtf.worker.numerics import compute_relative_error, increase_precision
from ebtf.worker.verify.evaluation import Errors, OpCheck, measure_tensor_errors
from ebtf.worker.verify.op_table import FLOAT32_ONLY
from ebtf.worker.verify.reference_ops import REFERENCE_OPS
from ebtf.worker.verify.samplers import IMAGE_SHAPE, SAME_PADDING

ACTIVATIONS = ("Identity", "Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid")
ACTIVATION_ATTRIBUTES = {"LeakyRelu": {"alpha": 0.25}}
BATCH_NORM_EPSILON = 0.125


def _generate_arrays(*shapes: Any) -> List[np.ndarray]:
    random = np.random.RandomState(0)
    return [random.uniform(-1, 1, shape).astype("float32") for shape in shapes]


def _apply_activation(tensor: Any, expected: np.ndarray, activation: str) -> tuple:
    """Apply `activation` to `tensor` and to its `expected` value, and return both."""
    if activation != "Identity":
        attributes = ACTIVATION_ATTRIBUTES.get(activation, {})
        tensor = add_op(activation, tensor, **attributes)
        expected = REFERENCE_OPS[activation](expected, **attributes)
    return tf.identity(tensor), expected  # Grappler never fuses an op that is fetched directly


def _measure_optimised_graph(pairs: List[tuple], feeds: dict) -> Errors:
    """Return the error of each (tensor, expected value) in `pairs`. Raises CheckSkipped if no op was fused."""
    metadata = tf.RunMetadata()
    options = tf.RunOptions(output_partition_graphs=True)
    with create_session() as session:
        actual_values = session.run([tensor for tensor, _ in pairs], feeds, options, metadata)
    op_types = (node.op for graph in metadata.partition_graphs for node in graph.node)
    if not any(op_type.startswith("_") and "Fused" in op_type for op_type in op_types):
        raise CheckSkipped("this build does not fuse these ops")
    return [compute_relative_error(actual, expected) for actual, (_, expected) in zip(actual_values, pairs)]


def _measure_fused_bias(op_type: str, shapes: list, attributes: dict, _dtype: str) -> Errors:
    """Return the errors of `op_type` fused with a bias and each activation. `shapes` are of input, weights and bias."""
    arrays = _generate_arrays(*shapes)
    x, weights, bias = arrays
    expected = REFERENCE_OPS[op_type](increase_precision(x), increase_precision(weights), **attributes) + bias
    feeds: dict = {}
    pairs = []
    for activation in ACTIVATIONS:
        # With shared inputs, Grappler would merge the products of all activations.
        x_tensor, weights_tensor, bias_tensor = [create_placeholder(array, feeds) for array in arrays]
        with tf.device(DEVICE):
            product = add_op(op_type, x_tensor, weights_tensor, **attributes)
            biased_product = add_op("BiasAdd", product, bias_tensor)
            pairs.append(_apply_activation(biased_product, expected, activation))
    return _measure_optimised_graph(pairs, feeds)


def _measure_batch_norm_gradient(op_type: str, _dtype: str) -> Errors:
    """Return the errors of the batch norm gradient `op_type`, run together with its forward op.

    The gradient op takes the statistics that the forward op saves, whose format depends on the kernel.
    """
    channel_count = IMAGE_SHAPE[-1]
    arrays = _generate_arrays(IMAGE_SHAPE, IMAGE_SHAPE, channel_count, channel_count)
    x, dy, scale, _ = map(increase_precision, arrays)
    expected_gradients = REFERENCE_OPS["FusedBatchNormGrad"](dy, x, scale, epsilon=BATCH_NORM_EPSILON)

    feeds: dict = {}
    x_tensor, dy_tensor, scale_tensor, offset_tensor = [create_placeholder(array, feeds) for array in arrays]
    forward_type = op_type.replace("Grad", "")
    with tf.device(DEVICE):
        outputs = add_op(forward_type, x_tensor, scale_tensor, offset_tensor, [], [], epsilon=BATCH_NORM_EPSILON)
        saved_statistics = outputs[3:]
        gradients = add_op(op_type, dy_tensor, x_tensor, scale_tensor, *saved_statistics, epsilon=BATCH_NORM_EPSILON)
    return measure_tensor_errors(list(zip(gradients, expected_gradients)), feeds)


_MATMUL_SHAPES = [(35, 67), (67, 19), 19]
_CONV2D_SHAPES = [IMAGE_SHAPE, (3, 3, 19, 17), 17]
OP_CHECKS = [
    OpCheck("_FusedMatMul", FLOAT32_ONLY, partial(_measure_fused_bias, "MatMul", _MATMUL_SHAPES, {})),
    OpCheck("_FusedConv2D", FLOAT32_ONLY, partial(_measure_fused_bias, "Conv2D", _CONV2D_SHAPES, SAME_PADDING)),
    OpCheck("FusedBatchNormGrad", FLOAT32_ONLY, partial(_measure_batch_norm_gradient, "FusedBatchNormGrad")),
    OpCheck("FusedBatchNormGradV3", FLOAT32_ONLY, partial(_measure_batch_norm_gradient, "FusedBatchNormGradV3")),
]
