"""NumPy references of the neural-network ops, with channels last. reference_ops.py describes the calling convention.

`x` is an op's input and `y` its output. `dx` and `dy` are the gradients of the loss with respect to them.
"""

from typing import Any, Callable, Dict, Iterator

import numpy as np

Array = Any

_PIXEL_AXES = (0, 1, 2)  # batch, height and width
_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772


class _SlidingWindow:
    """A window that slides over a padded copy of an image.

    Iteration yields each offset within the window, with a writable view of the pixels that the offset visits.
    """

    def __init__(self, image: Array, window_shape: Any, strides: Any, padding: bytes) -> None:
        image_sizes = image.shape[1:-1]
        self.window_shape = window_shape[: len(image_sizes)]
        self.strides = strides[1:-1]
        self.output_sizes = []
        pad_widths = []
        for image_size, window_size, stride in zip(image_sizes, self.window_shape, self.strides):
            required_size = 1 if padding == b"SAME" else window_size
            output_size = (image_size - required_size) // stride + 1
            total_padding = max((output_size - 1) * stride + window_size - image_size, 0)
            self.output_sizes.append(output_size)
            pad_widths.append((total_padding // 2, total_padding - total_padding // 2))
        self.padded_image = np.pad(image, [(0, 0), *pad_widths, (0, 0)], "constant")
        interior = [slice(start, start + size) for (start, _), size in zip(pad_widths, image_sizes)]
        self.image = self.padded_image[(slice(None), *interior)]

    def __iter__(self) -> Iterator[tuple]:
        for offset in np.ndindex(*self.window_shape):
            slices = [
                slice(start, start + output_size * stride, stride)
                for start, output_size, stride in zip(offset, self.output_sizes, self.strides)
            ]
            yield offset, self.padded_image[(slice(None), *slices)]


def _compute_conv(x: Array, filters: Array, *, strides: list, padding: bytes) -> Array:
    window = _SlidingWindow(x, filters.shape, strides, padding)
    return sum(view.dot(filters[offset]) for offset, view in window)


def _compute_conv_filter_gradient(x: Array, filter_shape: Array, dy: Array, *, strides: list, padding: bytes) -> Array:
    window = _SlidingWindow(x, filter_shape, strides, padding)
    pixel_axes = list(range(x.ndim - 1))
    gradients = [np.tensordot(view, dy, (pixel_axes, pixel_axes)) for _, view in window]
    return np.reshape(gradients, filter_shape)


def _compute_conv_input_gradient(x_shape: Array, filters: Array, dy: Array, *, strides: list, padding: bytes) -> Array:
    dx_window = _SlidingWindow(np.zeros(x_shape, dy.dtype), filters.shape, strides, padding)
    for offset, dx_view in dx_window:
        dx_view += dy.dot(filters[offset].T)
    return dx_window.image


def _compute_depthwise(x: Array, filters: Array, *, strides: list, padding: bytes) -> Array:
    window = _SlidingWindow(x, filters.shape, strides, padding)
    y = sum(view[..., None] * filters[offset] for offset, view in window)
    return np.reshape(y, (*np.shape(y)[:3], -1))


def _compute_depthwise_filter_gradient(
    x: Array, filter_shape: Array, dy: Array, *, strides: list, padding: bytes
) -> Array:
    window = _SlidingWindow(x, filter_shape, strides, padding)
    dy = dy.reshape(*dy.shape[:3], *filter_shape[2:])
    gradients = [(view[..., None] * dy).sum(_PIXEL_AXES) for _, view in window]
    return np.reshape(gradients, filter_shape)


def _compute_depthwise_input_gradient(
    x_shape: Array, filters: Array, dy: Array, *, strides: list, padding: bytes
) -> Array:
    dx_window = _SlidingWindow(np.zeros(x_shape, dy.dtype), filters.shape, strides, padding)
    dy = dy.reshape(*dy.shape[:3], *filters.shape[2:])
    for offset, dx_view in dx_window:
        dx_view += (dy * filters[offset]).sum(-1)
    return dx_window.image


def _make_pooling(numpy_function: Callable) -> Callable:
    """Return the reference of the pooling op that reduces each window with `numpy_function`."""

    def compute_pooling(x: Array, *, ksize: list, strides: list, padding: bytes) -> Array:
        views = [view for _, view in _SlidingWindow(x, ksize[1:], strides, padding)]
        return numpy_function(views, 0)

    return compute_pooling


def _compute_max_pool_gradient(x: Array, y: Array, dy: Array, *, ksize: list, strides: list, padding: bytes) -> Array:
    x_window = _SlidingWindow(x, ksize[1:], strides, padding)
    dx_window = _SlidingWindow(np.zeros_like(x), ksize[1:], strides, padding)
    for (_, x_view), (_, dx_view) in zip(x_window, dx_window):
        dx_view += dy * (x_view == y)
    return dx_window.image


def _compute_average_pool_gradient(x_shape: Array, dy: Array, *, ksize: list, strides: list, padding: bytes) -> Array:
    dx_window = _SlidingWindow(np.zeros(x_shape, dy.dtype), ksize[1:], strides, padding)
    for _, dx_view in dx_window:
        dx_view += dy / np.prod(ksize)
    return dx_window.image


def _compute_batch_norm(x: Array, scale: Array, offset: Array, *_: Array, epsilon: float) -> Array:
    deviation = np.sqrt(x.var(_PIXEL_AXES) + epsilon)
    return (x - x.mean(_PIXEL_AXES)) / deviation * scale + offset


def _compute_batch_norm_gradient(dy: Array, x: Array, scale: Array, *_: Array, epsilon: float) -> tuple:
    """Return the gradients for `x`, `scale` and the offset."""
    deviation = np.sqrt(x.var(_PIXEL_AXES) + epsilon)
    normalized = _compute_batch_norm(x, 1, 0, epsilon=epsilon)
    weighted_dy = dy * normalized
    dx = (dy - dy.mean(_PIXEL_AXES) - normalized * weighted_dy.mean(_PIXEL_AXES)) * scale / deviation
    return dx, weighted_dy.sum(_PIXEL_AXES), dy.sum(_PIXEL_AXES)


def _compute_log_softmax(x: Array) -> Array:
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _compute_cross_entropy(logits: Array, labels: Array) -> tuple:
    """Return the loss and its gradient for `logits`."""
    log_probabilities = _compute_log_softmax(logits)
    loss = -(labels * log_probabilities).sum(-1)
    return loss, np.exp(log_probabilities) - labels


def _compute_local_norm(x: Array, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Array:
    channels = np.arange(x.shape[-1])
    is_within_radius = np.abs(channels[:, None] - channels) <= depth_radius
    sum_of_squares = (x * x).dot(is_within_radius)
    return x / (bias + alpha * sum_of_squares) ** beta


def _compute_sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


REFERENCE_OPS: Dict[str, Callable] = {
    "AvgPool": _make_pooling(np.mean),
    "AvgPool3D": _make_pooling(np.mean),
    "AvgPool3DGrad": _compute_average_pool_gradient,
    "AvgPoolGrad": _compute_average_pool_gradient,
    "BiasAdd": np.add,
    "BiasAddGrad": lambda dy: dy.reshape(-1, dy.shape[-1]).sum(0),
    "Conv2D": _compute_conv,
    "Conv2DBackpropFilter": _compute_conv_filter_gradient,
    "Conv2DBackpropInput": _compute_conv_input_gradient,
    "Conv3D": _compute_conv,
    "Conv3DBackpropFilterV2": _compute_conv_filter_gradient,
    "Conv3DBackpropInputV2": _compute_conv_input_gradient,
    "DepthwiseConv2dNative": _compute_depthwise,
    "DepthwiseConv2dNativeBackpropFilter": _compute_depthwise_filter_gradient,
    "DepthwiseConv2dNativeBackpropInput": _compute_depthwise_input_gradient,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "EluGrad": lambda dy, y: np.where(y > 0, dy, dy * (y + 1)),
    "FusedBatchNorm": _compute_batch_norm,
    "FusedBatchNormGrad": _compute_batch_norm_gradient,
    "FusedBatchNormV3": _compute_batch_norm,
    "L2Loss": lambda x: (x * x).sum() / 2,
    "LRN": _compute_local_norm,
    "LeakyRelu": lambda x, *, alpha: np.where(x > 0, x, alpha * x),
    "LeakyReluGrad": lambda dy, x, *, alpha: np.where(x > 0, dy, alpha * dy),
    "LogSoftmax": _compute_log_softmax,
    "MaxPool": _make_pooling(np.max),
    "MaxPool3D": _make_pooling(np.max),
    "MaxPool3DGrad": _compute_max_pool_gradient,
    "MaxPoolGrad": _compute_max_pool_gradient,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Relu6Grad": lambda dy, x: dy * ((x > 0) & (x < 6)),
    "ReluGrad": lambda dy, x: dy * (x > 0),
    "Selu": lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)),
    "SeluGrad": lambda dy, y: dy * np.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    "Sigmoid": _compute_sigmoid,
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "Softmax": lambda x: np.exp(_compute_log_softmax(x)),
    "SoftmaxCrossEntropyWithLogits": _compute_cross_entropy,
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "SoftplusGrad": lambda dy, x: dy * _compute_sigmoid(x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "SoftsignGrad": lambda dy, x: dy / (1 + np.abs(x)) ** 2,
    "SparseSoftmaxCrossEntropyWithLogits": lambda x, ids: _compute_cross_entropy(x, np.eye(x.shape[-1])[ids]),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
}
