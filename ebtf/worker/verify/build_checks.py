"""The optional features of the imported TensorFlow, and the checks of the state that its import leaves."""

import os
from typing import Any, Dict, Set

import numpy as np
import tensorflow

from ebtf.worker.affinity import describe_pinning
from ebtf.worker.compat import VERSION, create_placeholder, create_session, tf
from ebtf.worker.errors import CheckFailedError


def get_location() -> str:
    """Return the directory that contains the imported `tensorflow` package."""
    return os.path.dirname(os.path.dirname(os.path.realpath(tensorflow.__file__)))


def detect_features() -> Dict[str, bool]:
    """Return whether each optional feature is built in. A feature is omitted if this version cannot show it."""
    features = {"cuda": bool(tf.test.is_built_with_cuda())}
    if VERSION < (1, 15):  # older versions load some kernels only on demand
        return features
    from tensorflow.python.framework import kernels
    from tensorflow.python.platform import build_info

    def has_kernel(op_type: str) -> bool:
        return bool(kernels.get_registered_kernels_for_op(op_type).kernel)

    build_flags: Dict[str, Any] = getattr(build_info, "build_info", {})
    return {
        **features,
        "xla": has_kernel("XlaLaunch"),
        "mkl": any(map(has_kernel, ("_MklConv2D", "_MklNativeConv2D", "_MklMatMul"))),
        "cudnn": has_kernel("CudnnRNN"),
        "nccl": has_kernel("NcclAllReduce"),
        "tensorrt": has_kernel("TRTEngineOp") or bool(build_flags.get("is_tensorrt_build")),
    }


def check_affinity(earlier_threads: Set[int]) -> None:
    """Raise CheckFailedError if TensorFlow's threads, those not in `earlier_threads`, are pinned to one core."""
    feeds: dict = {}
    with tf.Graph().as_default(), create_session() as session:
        matrix = create_placeholder(np.ones((512, 512), "float32"), feeds)
        session.run(tf.matmul(matrix, matrix), feeds)  # a build with OpenMP starts more threads for this
        message = describe_pinning(earlier_threads)
    if message:
        raise CheckFailedError(message)
