"""One graph-mode interface to every supported TensorFlow version. Importing this module imports TensorFlow."""

import importlib
import inspect
import os
from typing import Any, Callable, Dict, Optional

import numpy as np
import tensorflow

from ebtf.worker.errors import CheckFailedError, CheckSkipped

tf = getattr(getattr(tensorflow, "compat", None), "v1", tensorflow)
VERSION = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
ON_GPU = os.environ.get("EBTF_VERIFY_DEVICE") == "gpu"
DEVICE = "/device:GPU:0" if ON_GPU else "/device:CPU:0"

_OP_FAMILIES = ("array", "bitwise", "image", "linalg", "math", "nn", "resource_variable", "sparse", "spectral")
_OPS_WITH_LIST_INPUT = ("AddN", "Einsum", "Pack")

if VERSION >= (2, 4):
    tensorflow.config.experimental.enable_tensor_float_32_execution(False)  # its mantissa has only ten bits


def _find_op_wrappers() -> Dict[str, Callable]:
    """Return TensorFlow's generated function for each op type, by lower-case name. Old versions lack tf.raw_ops."""
    module_names = [f"tensorflow.python.ops.gen_{family}_ops" for family in _OP_FAMILIES]
    training_package = "ops" if VERSION >= (2, 4) else "training"
    module_names.append(f"tensorflow.python.{training_package}.gen_training_ops")
    wrappers: Dict[str, Callable] = {}
    for module in map(importlib.import_module, module_names):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if name.islower():
                wrappers[name.replace("_", "")] = function
    return wrappers


_OP_WRAPPERS = _find_op_wrappers()


def require_version(min_version: tuple, feature: str) -> None:
    """Raise CheckSkipped if TensorFlow is older than `min_version`, which `feature` needs."""
    if min_version > VERSION:
        raise CheckSkipped("{} requires TensorFlow {}.{} or later".format(feature, *min_version))


def require_device() -> None:
    """Raise CheckFailedError if a GPU is requested but not visible, since TensorFlow would silently use the CPU."""
    with tf.Graph().as_default(), create_session() as session:
        if ON_GPU and not any(device.device_type == "GPU" for device in session.list_devices()):
            raise CheckFailedError(
                "TensorFlow does not see the GPU: CUDA support, a CUDA library or the driver is missing"
            )


def add_op(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """Add exactly one op of `op_type` to the default graph, and return its outputs.

    The public API might select other ops. Raises CheckSkipped if this TensorFlow lacks the op.
    """
    wrapper = _OP_WRAPPERS.get(op_type.lower())
    if wrapper is None:
        raise CheckSkipped(f"TensorFlow {tensorflow.__version__} has no {op_type} op")
    if op_type in _OPS_WITH_LIST_INPUT:
        return wrapper(list(inputs), **attributes)
    return wrapper(*inputs, **attributes)


def get_first_output(outputs: Any) -> Any:
    """Return the first of an op's `outputs`, which may be a sequence or a single value."""
    return outputs[0] if isinstance(outputs, (list, tuple)) else outputs


def create_session(optimise: bool = True, allow_soft_placement: bool = True) -> Any:
    """Return a session for the default graph.

    `optimise` enables Grappler. `allow_soft_placement` lets TensorFlow move an op to another device.
    """
    config = tf.ConfigProto(allow_soft_placement=allow_soft_placement)
    config.gpu_options.allow_growth = True
    if not optimise:
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        rewrite_options = config.graph_options.rewrite_options
        rewrite_options.min_graph_nodes = 2**31 - 1  # in every version, Grappler skips smaller graphs
    return tf.Session(config=config)


def create_placeholder(value: np.ndarray, feeds: dict, name: Optional[str] = None) -> Any:
    """Return a placeholder tensor, and add its `value` to `feeds`. A tensor with a `name` appears in recordings.

    A constant would test constant folding instead of the kernel.
    """
    placeholder = tf.placeholder(tf.as_dtype(value.dtype), value.shape, name=name and name + "_feed")
    feeds[placeholder] = value
    if name:
        return tf.identity(placeholder, name=name)  # recorders omit placeholders
    return placeholder


def get_first_element(dataset: Any) -> Any:
    """Return the tensor for the first element of `dataset`."""
    iterator = tf.data.make_one_shot_iterator(dataset) if VERSION >= (1, 13) else dataset.make_one_shot_iterator()
    return iterator.get_next()
