"""Keep a defect of NumPy's BLAS or LAPACK from being reported as a defect of TensorFlow."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ebtf.core.records import EXCLUDABLE_STATUSES, Status, TestResult

_LAPACK_CHECKS = "ops:(Cholesky|(Log)?Matrix(Determinant|Inverse|.*Solve)|Qr|SelfAdjointEigV2|Svd)|models:spectral"
# The checks whose expected values depend on each check of NumPy. The other op checks avoid BLAS and LAPACK.
DEPENDENT_CHECKS = {
    "//verify/numpy:blas": re.compile(f"//verify/({_LAPACK_CHECKS}|ops:_Fused.*|(models|saving|xla):.*)"),
    "//verify/numpy:lapack": re.compile(f"//verify/({_LAPACK_CHECKS})"),
}


def skip_unreliable_failures(records: Sequence[TestResult]) -> list[TestResult]:
    """Return `records`, with each failure skipped whose expected values come from a part of NumPy that failed."""
    failed_labels = {record.label for record in records if record.status in EXCLUDABLE_STATUSES}

    def skip_if_unreliable(record: TestResult) -> TestResult:
        for numpy_label, pattern in DEPENDENT_CHECKS.items():
            if {numpy_label, record.label} <= failed_labels and pattern.fullmatch(record.label):
                message = f"the expected values come from NumPy, and {numpy_label} failed"
                return replace(record, status=Status.SKIPPED, message=message, cases=[], crashed=False, details={})
        return record

    return list(map(skip_if_unreliable, records))
