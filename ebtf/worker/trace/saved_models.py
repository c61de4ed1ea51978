"""Prepare a user's SavedModel and its inputs for recording."""

from typing import Any, Callable, Dict, Optional

import numpy as np

from ebtf.worker.compat import DEVICE, create_placeholder, tf
from ebtf.worker.errors import InvalidInputError
from ebtf.worker.trace.readers import TENSOR_TRACER

DEFAULT_DIMENSION_SIZE = 2  # for a dimension that the signature leaves unspecified


def load_saved_model(
    model_directory: str, signature: str, inputs_file: Optional[str], recorder: str
) -> Callable[[], tuple]:
    """Freeze `signature` of the SavedModel in `model_directory`, in a form that `recorder` can instrument.

    Returns a function that adds it to the default graph with the arrays in `inputs_file`, and returns the fetches and
    the feeds. Raises InvalidInputError if the model or the inputs are unsuitable.
    """
    function = _freeze_signature(model_directory, signature, lower_control_flow=recorder != TENSOR_TRACER)
    if any(tensor.dtype == tf.resource for tensor in function.inputs):
        raise InvalidInputError(
            f"{model_directory} uses a lookup table or other state, so it cannot be frozen for tracing."
        )
    input_values = _get_input_values(function.inputs, inputs_file)
    graph_def = function.graph.as_graph_def()
    if recorder == TENSOR_TRACER and any(node.op == "Merge" for node in graph_def.node):
        raise InvalidInputError(
            f"Tensor Tracer does not support the TensorFlow 1 control flow in {model_directory}. Use --format tfdbg."
        )
    for node in graph_def.node:
        node.device = ""
        if "parallel_iterations" in node.attr:
            node.attr["parallel_iterations"].i = 1  # so that the dumps are in iteration order

    def build_graph() -> tuple:
        feeds: dict = {}
        output_names = [tensor.name for tensor in function.outputs]
        with tf.device(DEVICE):
            input_map = {
                name + ":0": create_placeholder(value, feeds, "ebtf_input/" + name)
                for name, value in input_values.items()
            }
            fetches = tf.import_graph_def(graph_def, input_map, output_names, name="")
        return fetches, feeds

    return build_graph


def _freeze_signature(model_directory: str, signature: str, lower_control_flow: bool) -> Any:
    """Return `signature` as a frozen function. Freezing inlines nested functions, which no recorder can instrument."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    tf.enable_eager_execution()
    model = tf.saved_model.load_v2(model_directory)
    if signature not in model.signatures:
        valid_names = ", ".join(sorted(model.signatures)) or "none"
        raise InvalidInputError(
            f"{model_directory} has no signature {signature!r}. Select one with --signature. Available: {valid_names}."
        )
    return convert_variables_to_constants_v2(model.signatures[signature], lower_control_flow=lower_control_flow)


def _get_input_values(input_tensors: list, inputs_file: Optional[str]) -> Dict[str, np.ndarray]:
    """Return a value for each of `input_tensors` by name. Those that `inputs_file` lacks are generated."""
    tensors = {tensor.op.name: tensor for tensor in input_tensors}
    arrays = _load_arrays(inputs_file) if inputs_file else {}
    for name, array in arrays.items():
        if name not in tensors:
            valid_names = ", ".join(sorted(tensors))
            raise InvalidInputError(f"{inputs_file} contains {name!r}, but the model's inputs are {valid_names}.")
        if not tensors[name].shape.is_compatible_with(array.shape):
            raise InvalidInputError(
                f"{name!r} in {inputs_file} has shape {array.shape}, but the model expects {tensors[name].shape}."
            )
    return {
        name: arrays[name].astype(tensor.dtype.as_numpy_dtype) if name in arrays else _generate_input(tensor)
        for name, tensor in tensors.items()
    }


def _load_arrays(inputs_file: str) -> Dict[str, np.ndarray]:
    try:
        return dict(np.load(inputs_file, allow_pickle=False).items())
    except Exception:
        raise InvalidInputError(
            f"{inputs_file} is not a .npz file of arrays without Python objects. Create one with numpy.savez."
        ) from None


def _generate_input(tensor: Any) -> np.ndarray:
    """Return a deterministic value for the input `tensor`. Integers are 0 or 1, which are usually valid indices."""
    dtype = tensor.dtype
    is_supported_type = dtype.is_floating or dtype.is_integer or dtype.is_bool
    if tensor.shape.ndims is None or not is_supported_type:
        raise InvalidInputError(f"Cannot generate a value for the input {tensor.op.name!r}. Provide one with --inputs.")
    shape = [DEFAULT_DIMENSION_SIZE if size is None else size for size in tensor.shape.as_list()]
    values = np.random.RandomState(0).uniform(0.1, 1, shape)
    if not dtype.is_floating:
        values = np.round(values)
    return np.asarray(values).astype(dtype.as_numpy_dtype)
