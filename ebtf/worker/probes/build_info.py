"""Identify the TensorFlow that this Python imports. This module also runs on Python 2.7."""

import os
import sys


def identify_tensorflow():  # type: () -> dict
    """Import TensorFlow, and return its version, location, CUDA version and GPU count, and the Python version."""
    import tensorflow as tf

    # From 1.15 to 2.1, __file__ is in tensorflow_core, a sibling of the tensorflow directory.
    package_directory = os.path.dirname(os.path.realpath(tf.__file__))
    has_cuda = tf.test.is_built_with_cuda()
    return {
        "version": tf.__version__,
        "python_version": "%d.%d" % sys.version_info[:2],
        "location": os.path.dirname(package_directory),
        "cuda": _get_cuda_version() if has_cuda else "",
        "gpus": _count_gpus() if has_cuda else 0,
    }


def _get_cuda_version():  # type: () -> str
    from tensorflow.python.platform import build_info

    version = getattr(build_info, "build_info", {}).get("cuda_version")
    legacy_version = getattr(build_info, "cuda_version_number", "")
    return str(version or legacy_version or "unknown")


def _count_gpus():  # type: () -> int
    from tensorflow.python.client import device_lib

    return sum(device.device_type == "GPU" for device in device_lib.list_local_devices())
