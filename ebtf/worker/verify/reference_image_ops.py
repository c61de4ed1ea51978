"""NumPy references of the ops that resample images. reference_ops.py describes the calling convention.

Each `_compute_*_weights` function returns the weight of each input pixel in each output pixel, along one axis.
"""

from typing import Any, Callable, Dict

import numpy as np

Array = Any


def _compute_bilinear_weights(input_size: int, output_size: int) -> Array:
    positions = np.arange(output_size) * input_size / output_size
    return np.array([np.interp(positions, np.arange(input_size), pixel) for pixel in np.eye(input_size)])


def _compute_nearest_weights(input_size: int, output_size: int) -> Array:
    nearest_indices = np.arange(output_size) * input_size // output_size
    return np.eye(input_size)[:, nearest_indices]


def _compute_area_weights(input_size: int, output_size: int) -> Array:
    edges = np.arange(output_size + 1) * input_size / output_size
    coverage = np.clip(edges - np.arange(input_size)[:, None], 0, 1)
    return np.diff(coverage) * output_size / input_size


def _make_resize(compute_weights: Callable) -> Callable:
    """Return the reference of the resizing op whose weights `compute_weights` returns."""

    def resize_images(x: Array, size: Array) -> Array:
        row_weights, column_weights = map(compute_weights, x.shape[1:3], size)
        return np.einsum("nhwc,hi,wj->nijc", x, row_weights, column_weights)

    return resize_images


def _compute_resize_gradient(compute_weights: Callable, dy: Array, input_size: Array) -> Array:
    row_weights, column_weights = map(compute_weights, input_size, dy.shape[1:3])
    return np.einsum("nijc,hi,wj->nhwc", dy, row_weights, column_weights)


def _apply_projective_transform(x: Array, transforms: Array, size: Array) -> Array:
    """Apply the first of `transforms` to `x`. It must map pixels exactly onto pixels, as a 90-degree rotation does."""
    row, column = np.indices(size)
    a0, a1, a2, b0, b1, b2 = transforms[0, :6].astype(int)  # named as in TensorFlow's documentation
    source_row = b0 * column + b1 * row + b2
    source_column = a0 * column + a1 * row + a2
    return x[:, source_row, source_column]


def _convert_space_to_batch(x: Array, block_shape: Array, _paddings: Array) -> Array:
    height, width = block_shape
    return np.concatenate([x[:, row::height, column::width] for row, column in np.ndindex(height, width)])


REFERENCE_OPS: Dict[str, Callable] = {
    "ImageProjectiveTransformV2": _apply_projective_transform,
    "ResizeArea": _make_resize(_compute_area_weights),
    "ResizeBilinear": _make_resize(_compute_bilinear_weights),
    "ResizeBilinearGrad": lambda dy, x: _compute_resize_gradient(_compute_bilinear_weights, dy, x.shape[1:3]),
    "ResizeNearestNeighbor": _make_resize(_compute_nearest_weights),
    "ResizeNearestNeighborGrad": lambda dy, size: _compute_resize_gradient(_compute_nearest_weights, dy, size),
    "SpaceToBatchND": _convert_space_to_batch,
}
