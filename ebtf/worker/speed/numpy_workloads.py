"""Baseline workloads without TensorFlow: the same computations in NumPy's BLAS, or on one core at memory bandwidth.

Stored results are compared by workload name. Give a workload a new name if you change its size.
"""

from typing import Any, Callable, Dict

import numpy as np

MATRIX_SHAPE = (2048, 2048)
VECTOR_SHAPE = (1 << 24,)  # 64 MB, larger than the caches of one core
IMAGE_BATCH_SHAPE = (16, 56, 56, 64)
FILTER_SHAPE = (3, 3, 64, 64)

Step = Callable[[], Any]


def generate_values(shape: tuple) -> np.ndarray:
    """Return a float32 array of `shape` with values near zero.

    The values repeat, because generating millions of random numbers would take longer than the workload.
    """
    values = np.random.RandomState(0).uniform(-0.1, 0.1, 10007).astype("float32")
    return np.resize(values, shape)


def _prepare_matmul(left_shape: tuple = MATRIX_SHAPE, right_shape: tuple = MATRIX_SHAPE) -> Step:
    left = generate_values(left_shape)
    right = generate_values(right_shape)
    return lambda: left.dot(right)


def _prepare_convolution() -> Step:
    """Return the convolution as one matrix product, with a row for the window of each pixel."""
    pixel_count = np.prod(IMAGE_BATCH_SHAPE[:3])
    window_size = np.prod(FILTER_SHAPE[:3])
    output_channels = FILTER_SHAPE[3]
    return _prepare_matmul((pixel_count, window_size), (window_size, output_channels))


def _prepare_elementwise() -> Step:
    x = generate_values(VECTOR_SHAPE)
    y = generate_values(VECTOR_SHAPE)
    return lambda: np.add(x, y, out=x)  # in place, because a new array would measure the kernel's page faults


def _prepare_reduction() -> Step:
    return generate_values(VECTOR_SHAPE).sum


# Each key is part of a check label, //verify/speed:KEY, and must not change.
WORKLOADS: Dict[str, Callable[[], Step]] = {
    "matmul": _prepare_matmul,
    "convolution": _prepare_convolution,
    "elementwise": _prepare_elementwise,
    "reduction": _prepare_reduction,
}
