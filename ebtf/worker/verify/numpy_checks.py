"""Check the BLAS and LAPACK of NumPy, which computes the expected values of other checks.

NumPy multiplies integers and extended-precision numbers with its own loops, so those products are independent of BLAS.
"""

import os
import re
from typing import Any, Callable, Dict, Iterator, Tuple

import numpy as np

from ebtf.worker.memory_maps import list_loaded_libraries
from ebtf.worker.numerics import compute_relative_error, exceeds_tolerance, get_tolerance, increase_precision

DTYPES = ("float32", "float64", "complex64", "complex128")
# (rows, inner, columns). BLAS libraries have separate kernels for vectors, small matrices and multithreaded products.
PRODUCT_DIMENSIONS = (
    *((1, 5003, 1), (1, 67, 35), (35, 67, 1), (2, 3, 5), (16, 16, 16), (7, 33, 13)),
    *((67, 131, 71), (3, 5003, 5), (1031, 19, 17), (200, 200, 200)),
)
MATRIX_SIZES = (3, 17, 67)
_BLAS_FILENAME = re.compile(r"lib(?!cu).*(blas|blis|mkl_rt|armpl)")


def check_blas() -> Dict[str, Any]:
    """Multiply matrices of small integers, whose product is exact in every type and order of summation."""
    random = np.random.RandomState(0)
    messages: Dict[str, str] = {}
    for rows, inner, columns in PRODUCT_DIMENSIONS:
        left = random.randint(-8, 9, (rows, inner))
        right = random.randint(-8, 9, (inner, columns))
        exact_product = np.matmul(left, right)
        for dtype in DTYPES:
            left_factor, right_factor = (1 + 2j, 3 - 1j) if dtype.startswith("complex") else (1, 1)
            expected = exact_product * (left_factor * right_factor)
            for actual in _multiply_in_each_layout(left * left_factor, right * right_factor, dtype):
                if not np.array_equal(actual, expected):
                    messages.setdefault(dtype, f"an incorrect {dtype} product of {left.shape} and {right.shape}")
    return _create_result("BLAS", messages)


def check_lapack() -> Dict[str, Any]:
    """Factorise well-conditioned matrices, and compare the product of the factors with the input."""
    random = np.random.RandomState(0)
    messages: Dict[str, str] = {}
    for size in MATRIX_SIZES:
        real_part, imaginary_part = random.uniform(-0.4, 0.4, (2, size, size)) / size**0.5
        for dtype in ("float64", "complex128"):  # numpy.linalg always computes in double precision
            matrix = np.eye(size) + (real_part + 1j * imaginary_part if dtype == "complex128" else real_part)
            for function_name, actual, expected in _compute_identities(matrix):
                if exceeds_tolerance(compute_relative_error(actual, expected), get_tolerance(dtype)):
                    messages.setdefault(dtype, f"an incorrect {dtype} result in {function_name}, at size {size}")
    return _create_result("LAPACK", messages)


def _multiply_in_each_layout(left: np.ndarray, right: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """Yield the product of `left` and `right` in `dtype`, for each combination of row-major and column-major order."""
    for left_order in (np.ascontiguousarray, np.asfortranarray):
        for right_order in (np.ascontiguousarray, np.asfortranarray):
            yield np.dot(left_order(left, dtype), right_order(right, dtype))


def _multiply_without_blas(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,jk", increase_precision(left, np.longdouble), increase_precision(right, np.longdouble))


def _compute_identities(matrix: np.ndarray) -> Iterator[Tuple[str, np.ndarray, np.ndarray]]:
    """Yield (function name, actual, expected) for an identity that each result of numpy.linalg for `matrix` obeys."""
    yield "numpy.linalg.inv", _multiply_without_blas(matrix, np.linalg.inv(matrix)) + 1, np.eye(len(matrix)) + 1
    yield "numpy.linalg.qr", _multiply_without_blas(*np.linalg.qr(matrix)), matrix
    left_vectors, singular_values, right_vectors = np.linalg.svd(matrix)
    yield "numpy.linalg.svd", _multiply_without_blas(left_vectors * singular_values, right_vectors), matrix
    hermitian = (matrix + matrix.conj().T) / 2
    lower = np.linalg.cholesky(hermitian)
    yield "numpy.linalg.cholesky", _multiply_without_blas(lower, lower.conj().T), hermitian
    eigenvalues, eigenvectors = np.linalg.eigh(hermitian)
    yield "numpy.linalg.eigh", _multiply_without_blas(eigenvectors * eigenvalues, eigenvectors.conj().T), hermitian


def _create_result(interface_name: str, messages: Dict[str, str]) -> Dict[str, Any]:
    """Return the result for `interface_name`, BLAS or LAPACK. `messages` describes the first error in each type."""
    if not messages:
        return {}
    blas_filenames = sorted(filter(_BLAS_FILENAME.match, map(os.path.basename, list_loaded_libraries())))
    return {
        "message": (
            f"The {interface_name} of NumPy {np.__version__} computes {next(iter(messages.values()))}. "
            f"Update or replace its BLAS library (loaded: {', '.join(blas_filenames) or 'unknown'})"
        ),
        "cases": [{"name": dtype, "status": "failed", "message": message} for dtype, message in messages.items()],
    }


# Each key is part of a check label, //verify/numpy:KEY, and must not change.
CHECKS: Dict[str, Callable] = {"blas": check_blas, "lapack": check_lapack}
