"""The inputs of the op checks.

A sampler takes `generate(shape, low, high)`, which returns a random array of the type under test, and returns the
calls to make. A call is a list of the op's inputs, optionally followed by a dict of its attributes.
"""

from typing import Any, Callable, List

import numpy as np

from ebtf.worker.verify.reference_ops import REFERENCE_OPS

Generator = Callable[..., Any]
Sampler = Callable[[Generator], List[list]]

# Less than one SIMD vector; a few vectors and a remainder; unrolled loops and a remainder. No SIMD width divides them.
VECTOR_SIZES = (3, 67, 4099)
MULTITHREADED_SHAPE = (257, 259)  # large enough to be split between threads
# Long, thin products have their own kernels and blocking, and 2**16 exceeds the grid size of some GPU kernels.
LONG_SIZE = 5003
VERY_LONG_SIZE = 2**16 + 3
IMAGE_SHAPE = (2, 8, 6, 19)
SAME_PADDING = {"strides": [1, 1, 1, 1], "padding": b"SAME"}


def make_elementwise_sampler(*ranges: tuple) -> Sampler:
    """Return a sampler for an elementwise op. `ranges` has a (low, high) pair for each input."""
    return lambda generate: [[generate(size, *limits) for limits in ranges] for size in VECTOR_SIZES]


def make_broadcast_sampler(left_range: tuple, right_range: tuple) -> Sampler:
    """Return a sampler for two inputs within `left_range` and `right_range`, of equal and of broadcastable shapes."""
    equal_shapes = list(zip(VECTOR_SIZES, VECTOR_SIZES))
    broadcast_shapes = [(67, ()), ((), 67), ((19, 67), 67), ((19, 1), (1, 67)), ((3, 5, 35), (5, 1))]
    return lambda generate: [
        [generate(left_shape, *left_range), generate(right_shape, *right_range)]
        for left_shape, right_shape in [*equal_shapes, *broadcast_shapes]
    ]


def make_reduction_sampler(value_range: tuple) -> Sampler:
    """Return a sampler for reductions over various axes, with values within `value_range`."""
    shapes_and_axes = [
        (67, [0]),
        (4099, [0]),
        (MULTITHREADED_SHAPE, [0]),
        (MULTITHREADED_SHAPE, [1]),
        ((5, 19, 35), [1]),
        ((5, 19, 35), [0, 2]),
    ]
    return lambda generate: [[generate(shape, *value_range), axes] for shape, axes in shapes_and_axes]


def make_axis_sampler(value_range: tuple) -> Sampler:
    """Return a sampler for an op along each axis of a matrix, with values within `value_range`."""
    return lambda generate: [[generate((37, 67), *value_range), axis] for axis in (0, 1)]


def make_shape_sampler(*shapes: Any) -> Sampler:
    """Return a sampler for an op with one input, in each of `shapes`."""
    return lambda generate: [[generate(shape)] for shape in shapes]


def make_matrix_sampler(with_rhs: bool = False, hermitian: bool = False, permuted: bool = False) -> Sampler:
    """Return a sampler of well-conditioned matrices, below and above the size at which Eigen uses blocked algorithms.

    `with_rhs` adds a right-hand side as the second input. `permuted` reorders the rows, which forces pivoting.
    """

    def create_call(generate: Generator, size: int) -> list:
        limit = 0.4 / size**0.5
        matrix = generate((size, size), -limit, limit)
        if hermitian:
            matrix = (matrix + matrix.conj().T) / 2
        matrix = matrix + np.eye(size, dtype=matrix.dtype)
        if permuted:
            matrix = np.roll(matrix, 2, axis=0)
        return [matrix, generate((size, 5))] if with_rhs else [matrix]

    return lambda generate: [create_call(generate, size) for size in (3, 17, 67)]


def get_forward_inputs(x: Any, filters: Any, _dy: Any) -> list:
    """Return the inputs of a convolution of `x` with `filters`."""
    return [x, filters]


def get_filter_gradient_inputs(x: Any, filters: Any, dy: Any) -> list:
    """Return the inputs of the op that computes the gradient for `filters` from the output gradient `dy`."""
    return [x, list(filters.shape), dy]


def get_input_gradient_inputs(x: Any, filters: Any, dy: Any) -> list:
    """Return the inputs of the op that computes the gradient for `x` from the output gradient `dy`."""
    return [list(x.shape), filters, dy]


def make_conv2d_sampler(get_inputs: Callable) -> Sampler:
    """Return a sampler for 2D convolutions. `get_inputs(x, filters, dy)` returns the op's inputs."""

    def create_call(generate: Generator, filter_size: int, stride: int, padding: bytes, output_size: int) -> list:
        x = generate((2, 9, 9, 19))
        filters = generate((filter_size, filter_size, 19, 17))
        dy = generate((2, output_size, output_size, 17))
        return [*get_inputs(x, filters, dy), {"strides": [1, stride, stride, 1], "padding": padding}]

    return lambda generate: [
        create_call(generate, filter_size=3, stride=1, padding=b"SAME", output_size=9),
        create_call(generate, filter_size=3, stride=2, padding=b"VALID", output_size=4),
        create_call(generate, filter_size=1, stride=1, padding=b"VALID", output_size=9),
    ]


def make_conv3d_sampler(get_inputs: Callable) -> Sampler:
    """Return a sampler for 3D convolutions. `get_inputs(x, filters, dy)` returns the op's inputs."""

    def create_call(generate: Generator, stride: int, padding: bytes, output_size: int) -> list:
        x = generate((2, 5, 5, 5, 19))
        filters = generate((3, 3, 3, 19, 17))
        dy = generate((2, output_size, output_size, output_size, 17))
        return [*get_inputs(x, filters, dy), {"strides": [1, stride, stride, stride, 1], "padding": padding}]

    return lambda generate: [
        create_call(generate, stride=1, padding=b"SAME", output_size=5),
        create_call(generate, stride=2, padding=b"VALID", output_size=2),
    ]


def make_depthwise_sampler(get_inputs: Callable) -> Sampler:
    """Return a sampler for depthwise convolutions. `get_inputs(x, filters, dy)` returns the op's inputs."""

    def sample_calls(generate: Generator) -> List[list]:
        x = generate(IMAGE_SHAPE)
        filters = generate((3, 3, 19, 2))
        dy = generate((*IMAGE_SHAPE[:3], 38))
        return [[*get_inputs(x, filters, dy), SAME_PADDING]]

    return sample_calls


def make_max_pool_gradient_sampler(shape: tuple, attributes: dict) -> Sampler:
    """Return a sampler for the gradient of max pooling with `attributes`, on an input of `shape`."""

    def sample_calls(generate: Generator) -> List[list]:
        x = generate(shape)
        y = REFERENCE_OPS["MaxPool"](x, **attributes)  # the op also takes the correct forward output
        return [[x, y, generate(y.shape), attributes]]

    return sample_calls


def sample_ties(generate: Generator) -> List[list]:
    """Return pairs of vectors in which every third element is equal."""
    calls = [[generate(size), generate(size)] for size in VECTOR_SIZES]
    for x, y in calls:
        y[::3] = x[::3]
    return calls


def sample_non_finite_values(generate: Generator) -> List[list]:
    """Return vectors that contain NaN, Inf and -Inf."""
    vectors = [generate(size) for size in VECTOR_SIZES]
    for vector in vectors:
        vector[0::5] = np.nan
        vector[1::7] = np.inf
        vector[2::11] = -np.inf
    return [[vector] for vector in vectors]


def sample_complex_to_real(generate: Generator) -> List[list]:
    """Return complex vectors, each with the matching real type as the output type."""
    return [[vector, {"Tout": vector.real.dtype}] for vector in map(generate, VECTOR_SIZES)]


def sample_selections(generate: Generator) -> List[list]:
    """Return boolean conditions, each with the two vectors to select from."""
    return [[generate(size) > 0, generate(size), generate(size)] for size in VECTOR_SIZES]


def _generate_small_integers(generate: Generator, *shapes: tuple) -> list:
    """Return an array of small integers for each of `shapes`. Their products have no rounding error at any length."""
    arrays = [generate(shape) for shape in shapes]
    return [array // 50 if array.dtype.kind == "i" else np.rint(array) for array in arrays]


def _sample_long_products(generate: Generator) -> List[list]:
    """Return matrix products in which one dimension is long, including products with a vector."""
    dimensions = [(1, VERY_LONG_SIZE, 1), (VERY_LONG_SIZE, 2, 2), (2, 2, VERY_LONG_SIZE)]
    for first, second in [(1, 1), (1, 7), (7, 1), (3, 5)]:
        dimensions += [(LONG_SIZE, first, second), (first, LONG_SIZE, second), (first, second, LONG_SIZE)]
    calls = [_generate_small_integers(generate, (rows, inner), (inner, columns)) for rows, inner, columns in dimensions]
    for size in (1, 5):
        calls.append([*_generate_small_integers(generate, (LONG_SIZE, 3), (LONG_SIZE, size)), {"transpose_a": True}])
        calls.append([*_generate_small_integers(generate, (3, LONG_SIZE), (size, LONG_SIZE)), {"transpose_b": True}])
    return calls


def sample_products(generate: Generator) -> List[list]:
    """Return matrix products of various shapes, and with each combination of transposed inputs."""
    dimensions = [(1, 67, 35), (35, 67, 1), (2, 3, 5), (16, 16, 16), (7, 33, 13), (67, 131, 71)]
    calls = [[generate((rows, inner)), generate((inner, columns))] for rows, inner, columns in dimensions]
    for transpose_a, transpose_b in [(True, False), (False, True), (True, True)]:
        attributes = {"transpose_a": transpose_a, "transpose_b": transpose_b}
        calls.append([generate((35, 35)), generate((35, 35)), attributes])
    return calls + _sample_long_products(generate)


def sample_batch_products(generate: Generator) -> List[list]:
    """Return batches of matrix products: without and with an adjoint, and with one long dimension."""
    return [
        [generate((9, 3, 5)), generate((9, 5, 2))],
        [generate((3, 35, 67)), generate((3, 19, 67)), {"adj_y": True}],
        _generate_small_integers(generate, (2, 3, LONG_SIZE), (2, LONG_SIZE, 5)),
        _generate_small_integers(generate, (2, 1, LONG_SIZE), (2, LONG_SIZE, 1)),
        _generate_small_integers(generate, (2, LONG_SIZE, 3), (2, 3, 1)),
        _generate_small_integers(generate, (VERY_LONG_SIZE, 1, 2), (VERY_LONG_SIZE, 2, 1)),
    ]


def sample_contractions(generate: Generator) -> List[list]:
    """Return inputs of Einsum with a short and with a long contracted dimension."""
    attributes = {"equation": b"bij,jk->bki"}
    return [
        [generate((3, 19, 35)), generate((35, 17)), attributes],
        [*_generate_small_integers(generate, (2, 3, LONG_SIZE), (LONG_SIZE, 5)), attributes],
    ]


def sample_typed_batch_product(generate: Generator) -> List[list]:
    """Return batches of matrix products with an explicit output type."""
    left = generate((3, 35, 67))
    right = generate((3, 67, 19))
    long_inputs = _generate_small_integers(generate, (2, 3, LONG_SIZE), (2, LONG_SIZE, 5))
    return [[*inputs, {"Tout": left.dtype}] for inputs in ([left, right], long_inputs)]


def sample_sparse_products(generate: Generator) -> List[list]:
    """Return matrix products in which one input is mostly zeros."""
    sparse_matrix = generate((67, 131))
    sparse_matrix[np.abs(sparse_matrix) < 1.5] = 0
    return [
        [sparse_matrix, generate((131, 71)), {"a_is_sparse": True}],
        [generate((35, 67)), sparse_matrix, {"b_is_sparse": True}],
    ]


def sample_sparse_tensor_products(generate: Generator) -> List[list]:
    """Return products of a sparse tensor and a dense matrix."""
    indices = np.argwhere(generate((35, 67)) > 1.5)
    return [[indices, generate(len(indices)), [35, 67], generate((67, column_count))] for column_count in (3, 35)]


def sample_real_spectra(generate: Generator) -> List[list]:
    """Return the spectra of real signals, each with the signal's length."""
    calls = []
    for length in (64, 70):
        signals = generate((3, length)).real
        calls.append([np.fft.rfft(signals).astype("complex64"), [length]])
    return calls


def sample_resized_images(generate: Generator) -> List[list]:
    """Return images, each with a larger or a smaller target size."""
    return [[generate((2, 8, 6, channels)), size] for channels in (3, 19) for size in ([13, 11], [5, 4])]


def sample_rotated_images(generate: Generator) -> List[list]:
    """Return images with a transform that rotates them by 90 degrees."""
    rotation = np.array([[0, -1, 7, 1, 0, 0, 0, 0]], np.float32)
    return [[generate((2, 8, 8, 3)), rotation, [8, 8], {"interpolation": mode}] for mode in ("NEAREST", "BILINEAR")]
