"""A miniature in the shape of TensorFlow."""

import ctypes
import os
import types

__version__ = "2.4.0"
kernels = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "core", "libkernels.so"))
test = types.SimpleNamespace(is_built_with_cuda=lambda: False)
