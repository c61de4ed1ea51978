"""NumPy reference implementations of TensorFlow's ops.

A reference takes the op's inputs as positional arguments, and computes in their precision. It returns the first
output, or a tuple of the leading outputs.

Keyword-only parameters are filled from the op's attributes by name, so they must keep TensorFlow's attribute names.
"""

import math
from typing import Any, Callable, Dict

import numpy as np

from ebtf.worker.verify import reference_image_ops, reference_nn_ops

Array = Any


def _compute_erf(x: Array) -> Array:
    """Return erf(`x`) from a series of positive terms. math.erf is the libm function that TensorFlow may call too."""
    term = total = x
    for n in range(1, 60):
        term = term * 2 * x * x / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) * 2 / math.sqrt(math.pi)


def _compute_betainc(a: Array, b: Array, x: Array) -> Array:
    """Return the regularized incomplete beta function I_`x`(`a`, `b`) for `x` <= 0.9, from its power series."""
    term = total = np.ones_like(x)
    for n in range(500):
        term = term * x * (a + b + n) / (a + 1 + n)
        total = total + term
    lgamma = np.vectorize(math.lgamma)
    return total * x**a * (1 - x) ** b * np.exp(lgamma(a + b) - lgamma(a) - lgamma(b)) / a


def _compute_digamma(x: Array) -> Array:
    """Return digamma(`x`) from the asymptotic series at a shifted argument, and the recurrence relation."""
    shift = 30
    y = x + shift
    series = np.log(y) - 1 / (2 * y) - 1 / (12 * y**2) + 1 / (120 * y**4) - 1 / (252 * y**6)
    return series - sum(1 / (x + n) for n in range(shift))


def _apply_transpose(matrix: Array, is_enabled: bool) -> Array:
    return np.swapaxes(matrix, -1, -2) if is_enabled else matrix


def _apply_adjoint(matrix: Array, is_enabled: bool) -> Array:
    return np.swapaxes(np.conj(matrix), -1, -2) if is_enabled else matrix


def _compute_matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    return np.matmul(_apply_transpose(a, transpose_a), _apply_transpose(b, transpose_b))


def _compute_batch_matmul(a: Array, b: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    return np.matmul(_apply_adjoint(a, adj_x), _apply_adjoint(b, adj_y))


def _make_reduction(numpy_function: Callable) -> Callable:
    """Return the reference of the op that reduces axes with `numpy_function`."""

    def reduce_axes(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
        return numpy_function(x, axis=tuple(np.ravel(axes).astype(int)), keepdims=keep_dims)

    return reduce_axes


def _make_segment_reduction(numpy_function: Callable) -> Callable:
    """Return the reference of the op that reduces the rows with equal segment IDs with `numpy_function`."""

    def reduce_segments(x: Array, segment_ids: Array, segment_count: Any = None) -> Array:
        if segment_count is None:
            segment_count = max(segment_ids) + 1
        segments = [x[np.equal(segment_ids, segment_id)] for segment_id in range(segment_count)]
        return np.stack([numpy_function(segment, 0) for segment in segments])

    return reduce_segments


def _convert_to_double(array: Array) -> Array:
    return array.astype(complex if np.iscomplexobj(array) else float)


def _use_double_precision(function: Callable) -> Callable:
    """Wrap `function` to receive double-precision arrays. LAPACK and NumPy's FFT have no extended precision."""
    return lambda *arrays: function(*map(_convert_to_double, arrays))


def _invert_matrix(matrix: Array, *, adjoint: bool = False) -> Array:
    return np.linalg.inv(_convert_to_double(_apply_adjoint(matrix, adjoint)))


def _solve_linear_system(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    matrix = _apply_adjoint(matrix, adjoint)
    return np.linalg.solve(_convert_to_double(matrix), _convert_to_double(rhs))


def _solve_triangular_system(matrix: Array, rhs: Array, *, lower: bool = True, adjoint: bool = False) -> Array:
    triangle = np.tril(matrix) if lower else np.triu(matrix)
    return _solve_linear_system(triangle, rhs, adjoint=adjoint)


def _compute_lu(matrix: Array) -> tuple:
    """Return both LU factors of `matrix` in one matrix, and the row permutation from partial pivoting."""
    factors = matrix.copy()
    permutation = np.arange(len(matrix))
    for k in range(len(factors)):
        pivot = k + int(np.argmax(np.abs(factors[k:, k])))
        factors[[k, pivot]] = factors[[pivot, k]]
        permutation[[k, pivot]] = permutation[[pivot, k]]
        factors[k + 1 :, k] /= factors[k, k]
        factors[k + 1 :, k + 1 :] -= np.outer(factors[k + 1 :, k], factors[k, k + 1 :])
    return factors, permutation


def _compute_sparse_product(indices: Array, values: Array, shape: Array, right: Array) -> Array:
    left = np.zeros(shape, values.dtype)
    left[tuple(indices.T)] = values
    return left.dot(right)


_SAME_NAME_IN_NUMPY = """Abs Add Ceil Conj Cos Cosh Equal Exp Expm1 Floor Greater Less Log Log1p Maximum Minimum
    Reshape Rint Round Sign Sin Sinh Sqrt Square Tan Tanh Tile Transpose"""

REFERENCE_OPS: Dict[str, Callable] = {
    **{name: getattr(np, name.lower()) for name in _SAME_NAME_IN_NUMPY.split()},
    **{name: getattr(np, "arc" + name[1:]) for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atan2", "Atanh")},
    **{name: _make_reduction(getattr(np, name.lower())) for name in ("Max", "Mean", "Min", "Prod", "Sum")},
    "AddN": lambda *terms: sum(terms),
    "AddV2": np.add,
    "Angle": lambda z: np.arctan2(z.imag, z.real),
    "ArgMax": lambda x, axis: np.argmax(x, int(axis)),
    "ArgMin": lambda x, axis: np.argmin(x, int(axis)),
    "BatchMatMul": _compute_batch_matmul,
    "BatchMatMulV2": _compute_batch_matmul,
    "BatchMatMulV3": _compute_batch_matmul,
    "Betainc": _compute_betainc,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cholesky": _use_double_precision(np.linalg.cholesky),
    "ClipByValue": np.clip,
    "ComplexAbs": np.abs,
    "Cumprod": lambda x, axis: np.cumprod(x, int(axis)),
    "Cumsum": lambda x, axis: np.cumsum(x, int(axis)),
    "Digamma": _compute_digamma,
    "DivNoNan": lambda x, y: np.where(y == 0, 0, x / np.where(y == 0, 1, y)),
    "Einsum": lambda *arrays, equation: np.einsum(equation.decode(), *arrays),
    "Erf": _compute_erf,
    "Erfc": lambda x: 1 - _compute_erf(x),
    "EuclideanNorm": _make_reduction(lambda x, **options: np.sqrt(np.sum(x * x, **options))),
    "FFT": _use_double_precision(np.fft.fft),
    "FFT2D": _use_double_precision(np.fft.fft2),
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "GreaterEqual": np.greater_equal,
    "IFFT": _use_double_precision(np.fft.ifft),
    "IFFT2D": _use_double_precision(np.fft.ifft2),
    "IRFFT": lambda z, length: np.fft.irfft(z.astype(complex), length[0]),
    "IsFinite": np.isfinite,
    "IsInf": np.isinf,
    "IsNan": np.isnan,
    "LessEqual": np.less_equal,
    "Lgamma": np.vectorize(math.lgamma),  # Python implements it without libm
    "LogMatrixDeterminant": _use_double_precision(lambda a: tuple(np.linalg.slogdet(a))),
    "Lu": _compute_lu,
    "MatMul": _compute_matmul,
    "MatrixDeterminant": _use_double_precision(np.linalg.det),
    "MatrixInverse": _invert_matrix,
    "MatrixSolve": _solve_linear_system,
    "MatrixTriangularSolve": _solve_triangular_system,
    "Mul": np.multiply,
    "MulNoNan": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pack": lambda *arrays, axis=0: np.stack(arrays, axis),
    "Pow": np.power,
    "Qr": _use_double_precision(lambda a: tuple(np.linalg.qr(a))),
    "RFFT": lambda x, length: np.fft.rfft(x.astype(float), length[0]),
    "RealDiv": np.true_divide,
    "Reciprocal": lambda x: 1 / x,
    "ReciprocalGrad": lambda y, dy: -dy * y * y,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "RsqrtGrad": lambda y, dy: -dy * y**3 / 2,
    "ScatterNd": lambda indices, rows, shape: _make_segment_reduction(np.sum)(rows, indices[:, 0], shape[0]),
    "SegmentMean": _make_segment_reduction(np.mean),
    "SegmentSum": _make_segment_reduction(np.sum),
    "Select": np.where,
    "SelectV2": np.where,
    "SelfAdjointEigV2": _use_double_precision(np.linalg.eigvalsh),
    "SparseMatMul": _compute_matmul,
    "SparseSegmentMean": lambda x, rows, ids: _make_segment_reduction(np.mean)(x[rows], ids),
    "SparseSegmentSum": lambda x, rows, ids: _make_segment_reduction(np.sum)(x[rows], ids),
    "SparseTensorDenseMatMul": _compute_sparse_product,
    "SqrtGrad": lambda y, dy: dy / (2 * y),
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "Sub": np.subtract,
    "Svd": _use_double_precision(lambda a: np.linalg.svd(a, compute_uv=False)),
    "TopKV2": lambda x, k: -np.sort(-x)[..., :k],
    "UnsortedSegmentMax": _make_segment_reduction(np.max),
    "UnsortedSegmentSum": _make_segment_reduction(np.sum),
    "Xdivy": np.true_divide,
    "Xlog1py": lambda x, y: x * np.log1p(y),
    "Xlogy": lambda x, y: x * np.log(y),
    **reference_image_ops.REFERENCE_OPS,
    **reference_nn_ops.REFERENCE_OPS,
}


def compute_reference_outputs(op_type: str, inputs: list, get_attribute: Callable[[str], Any]) -> tuple:
    """Return the expected leading outputs of an op of `op_type` for `inputs`.

    `get_attribute(name)` returns the value of one of the op's attributes.
    """
    reference = REFERENCE_OPS[op_type]
    code = getattr(reference, "__code__", None)  # NumPy's own functions have none, and take no attributes
    attribute_names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount] if code else ()
    attributes = {name: get_attribute(name) for name in attribute_names}
    outputs = reference(*inputs, **attributes)
    return outputs if isinstance(outputs, tuple) else (outputs,)
