"""The TensorFlow workloads, as graphs that every version can run.

Each `_build_*` function adds a workload to the default graph, and returns the op that runs one step.
"""

import functools
import os
from typing import Any, Callable, Dict

import numpy as np
import tensorflow

from ebtf.worker.speed.numpy_workloads import (
    FILTER_SHAPE,
    IMAGE_BATCH_SHAPE,
    MATRIX_SHAPE,
    VECTOR_SHAPE,
    Step,
    generate_values,
)

# Not imported from ebtf.worker.compat, which disables TensorFloat-32 and would change the timings on a GPU.
tf = getattr(getattr(tensorflow, "compat", None), "v1", tensorflow)
MAX_DECODER_THREADS = 32

_initial_values: dict = {}  # the feeds that initialise the variables of the graph under construction


def _create_variable(shape: tuple, trainable: bool = False) -> Any:
    """Return a variable of `shape`. A constant would let Grappler compute the result once, before the steps."""
    initial_value = tf.placeholder("float32", shape)
    _initial_values[initial_value] = generate_values(shape)
    return tf.Variable(initial_value, trainable=trainable)


def _create_training_op(output: Any) -> Any:
    """Return the op for one step of gradient descent on a model's `output`."""
    loss = tf.reduce_mean(tf.square(output - 1))
    return tf.train.GradientDescentOptimizer(1e-4).minimize(loss)


def _apply_convolution(images: Any, filters: Any, stride: int = 1) -> Any:
    return tf.nn.conv2d(images, filters, [1, stride, stride, 1], "SAME")


def _build_matmul() -> Any:
    return tf.matmul(_create_variable(MATRIX_SHAPE), _create_variable(MATRIX_SHAPE)).op


def _build_convolution() -> Any:
    return _apply_convolution(_create_variable(IMAGE_BATCH_SHAPE), _create_variable(FILTER_SHAPE)).op


def _build_elementwise() -> Any:
    return tf.assign_add(_create_variable(VECTOR_SHAPE), _create_variable(VECTOR_SHAPE)).op


def _build_reduction() -> Any:
    return tf.reduce_sum(_create_variable(VECTOR_SHAPE)).op


def _build_small_step() -> Any:
    x = _create_variable((32, 64))
    for _ in range(4):
        product = tf.matmul(x, _create_variable((64, 64), trainable=True))
        bias = _create_variable((64,), trainable=True)
        x = tf.nn.relu(tf.nn.bias_add(product, bias))
    return _create_training_op(x)


def _build_large_step() -> Any:
    x = _create_variable((32, 32, 32, 16))
    for input_channels, output_channels, stride in [(16, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)]:
        filters = _create_variable((3, 3, input_channels, output_channels), trainable=True)
        x = tf.nn.relu(_apply_convolution(x, filters, stride))
    features = tf.reshape(x, (32, -1))
    weights = _create_variable((8 * 8 * 128, 10), trainable=True)
    return _create_training_op(tf.matmul(features, weights))


def _build_recurrent() -> Any:
    weights = _create_variable((192, 256), trainable=True)

    def update_state(state: Any, x: Any) -> Any:
        product = tf.matmul(tf.concat([state, x], 1), weights)
        gate, candidate = tf.split(product, 2, 1)
        return state + tf.sigmoid(gate) * (tf.tanh(candidate) - state)

    sequence = _create_variable((40, 32, 64))
    states = tf.scan(update_state, sequence, tf.zeros((32, 128)))
    return _create_training_op(states)


def _build_input_pipeline() -> Any:
    def decode_image(jpeg: Any) -> Any:
        return tf.image.resize_images(tf.image.decode_jpeg(jpeg, 3), (128, 128))

    pixels = (np.indices((256, 256, 3)).prod(0) % 251).astype("uint8")
    with tf.Session() as session:
        jpeg = session.run(tf.image.encode_jpeg(pixels))
    thread_count = min(MAX_DECODER_THREADS, len(os.sched_getaffinity(0)))
    images = tf.data.Dataset.from_tensors(jpeg).repeat()
    batches = images.map(decode_image, num_parallel_calls=thread_count).batch(32)
    make_iterator = getattr(tf.data, "make_one_shot_iterator", None) or type(batches).make_one_shot_iterator
    return make_iterator(batches).get_next().op


def _prepare_workload(build_graph: Callable[[], Any]) -> Step:
    """Call `build_graph` in a new graph, and return the function that runs one step."""
    with tf.Graph().as_default():
        step_op = build_graph()
        session = tf.Session()
        session.run(tf.global_variables_initializer(), _initial_values)
        _initial_values.clear()
    is_gpu_requested = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if is_gpu_requested and not any(device.device_type == "GPU" for device in session.list_devices()):
        raise RuntimeError("TensorFlow does not see the GPU")
    return session.make_callable(step_op)


# Each key is part of a check label, //verify/speed:KEY, and must not change.
_GRAPH_BUILDERS = {
    "matmul": _build_matmul,
    "convolution": _build_convolution,
    "elementwise": _build_elementwise,
    "reduction": _build_reduction,
    "small_step": _build_small_step,
    "large_step": _build_large_step,
    "recurrent": _build_recurrent,
    "input_pipeline": _build_input_pipeline,
}
WORKLOADS: Dict[str, Callable[[], Step]] = {
    name: functools.partial(_prepare_workload, build_graph) for name, build_graph in _GRAPH_BUILDERS.items()
}
