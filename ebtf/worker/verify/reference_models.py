"""The reference models. Each is defined once in terms of op types, and runs in TensorFlow and in float64 NumPy.

A model function takes `op(op_type, *inputs, **attributes)` and its arrays by name, and returns its output and loss.
Arrays whose names start with "w" are weights.

The array names and the order of the ops determine the tensor names in recordings, which users compare across versions.
"""

import collections
import functools
from typing import Any, Callable, Dict, List, NamedTuple

import numpy as np

from ebtf.worker.compat import DEVICE, add_op, create_placeholder, get_first_output, tf
from ebtf.worker.verify.reference_ops import REFERENCE_OPS

Arrays = Dict[str, Any]  # NumPy arrays or TensorFlow tensors


class Model(NamedTuple):
    """A reference model."""

    function: Callable[[Callable, Arrays], tuple]
    shapes: Dict[str, Any]  # of each input and weight


def _run_dense_model(op: Callable, arrays: Arrays) -> tuple:
    """Run three dense layers, with mean squared error as the loss."""

    def apply_layer(activation: str, x: Any, weights: Any, bias: Any) -> Any:
        return op(activation, op("BiasAdd", op("MatMul", x, weights), bias))

    hidden = apply_layer("Relu", arrays["x"], arrays["w1"], arrays["wb1"])
    hidden = apply_layer("Tanh", hidden, arrays["w2"], arrays["wb2"])
    hidden = op("Softplus", op("MatMul", hidden, arrays["w3"]))
    shifted = op("Add", hidden, 2.5)
    output = op("Add", op("Lgamma", shifted), op("Atan", shifted))  # Eigen calls libm for these two
    loss = op("Mean", op("SquaredDifference", output, arrays["y"]), [0, 1])
    return output, loss


def _run_convolutional_model(op: Callable, arrays: Arrays) -> tuple:
    """Run two convolutions with pooling and batch norm, with cross entropy as the loss."""
    conv_attributes = {"strides": [1, 1, 1, 1], "padding": b"SAME"}
    pool_attributes = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": b"VALID"}
    hidden = op("Conv2D", arrays["x"], arrays["w1"], **conv_attributes)
    hidden = op("Elu", op("BiasAdd", hidden, arrays["wb1"]))
    hidden = op("MaxPool", hidden, **pool_attributes)
    hidden = op("Conv2D", hidden, arrays["w2"], **conv_attributes)
    normalized = op("FusedBatchNorm", hidden, arrays["wscale"], arrays["woffset"], [], [], epsilon=0.001)
    residual = op("Add", normalized, hidden)  # batch norm alone would hide an incorrect scale of its input
    features = op("Reshape", op("AvgPool", residual, **pool_attributes), [3, 12])
    logits = op("MatMul", features, arrays["w3"])
    labels = op("Softmax", arrays["y"])
    loss = op("Mean", op("SoftmaxCrossEntropyWithLogits", logits, labels), [0])
    return logits, loss


def _run_recurrent_model(op: Callable, arrays: Arrays) -> tuple:
    """Run a GRU and self-attention over its states, with mean squared error as the loss."""

    def compute_gate(gate_name: str, x: Any, state: Any) -> Any:
        input_term = op("MatMul", x, arrays["wx" + gate_name])
        state_term = op("MatMul", state, arrays["wh" + gate_name])
        return op("Add", input_term, state_term)

    state = arrays["h"]
    states = []
    for x in (arrays["x1"], arrays["x2"], arrays["x3"]):
        update_gate = op("Sigmoid", compute_gate("z", x, state))
        reset_gate = op("Sigmoid", compute_gate("r", x, state))
        candidate = op("Tanh", compute_gate("n", x, op("Mul", reset_gate, state)))
        change = op("Mul", update_gate, op("Sub", candidate, state))
        state = op("Add", state, change)
        states.append(state)
    memory = op("Pack", *states, axis=1)
    scores = op("Reshape", op("BatchMatMul", memory, memory, adj_y=True), [15, 3])
    attention = op("Reshape", op("Softmax", scores), [5, 3, 3])
    output = op("BatchMatMul", attention, memory)
    loss = op("Mean", op("Square", op("Sub", output, arrays["y"])), [0, 1, 2])
    return output, loss


def _run_spectral_model(op: Callable, arrays: Arrays) -> tuple:
    """Run linear algebra and an FFT, with mean squared error as the loss."""
    gram = op("MatMul", arrays["w1"], arrays["w1"], transpose_b=True)
    gram = op("Add", gram, op("Mul", 2.0, np.eye(7).tolist()))
    whitened = op("MatrixTriangularSolve", op("Cholesky", gram), arrays["x"])
    solution = op("MatrixSolve", gram, whitened)
    offset = op("MatMul", op("MatrixInverse", gram), arrays["w2"])
    spectrum = op("RFFT", op("Add", solution, offset), [16])
    output = op("Log1p", op("ComplexAbs", spectrum))
    loss = op("Mean", op("SquaredDifference", output, arrays["y"]), [0, 1])
    return output, loss


_DENSE_SHAPES = {"x": (19, 9), "w1": (9, 11), "wb1": 11, "w2": (11, 7), "wb2": 7, "w3": (7, 3), "y": (19, 3)}
_CONVOLUTIONAL_SHAPES = {
    "x": (3, 8, 8, 2),
    "w1": (3, 3, 2, 3),
    "wb1": 3,
    "w2": (3, 3, 3, 3),
    "wscale": 3,
    "woffset": 3,
    "w3": (12, 4),
    "y": (3, 4),
}
_RECURRENT_SHAPES = {
    **dict.fromkeys(["x1", "x2", "x3"], (5, 3)),
    **dict.fromkeys(["wxz", "wxr", "wxn"], (3, 5)),
    **dict.fromkeys(["whz", "whr", "whn"], (5, 5)),
    "h": (5, 5),
    "y": (5, 3, 5),
}
_SPECTRAL_SHAPES = {"x": (7, 16), "w1": (7, 7), "w2": (7, 16), "y": (7, 9)}

# Each key is part of check labels, such as //verify/models:KEY, and names a directory in a recording.
MODELS: Dict[str, Model] = {
    "dense": Model(_run_dense_model, _DENSE_SHAPES),
    "convolutional": Model(_run_convolutional_model, _CONVOLUTIONAL_SHAPES),
    "recurrent": Model(_run_recurrent_model, _RECURRENT_SHAPES),
    "spectral": Model(_run_spectral_model, _SPECTRAL_SHAPES),
}


@functools.lru_cache(maxsize=None)
def get_arrays(model_name: str) -> Arrays:
    """Return the float32 inputs and weights of `model_name`, which are the same in every run."""
    random = np.random.RandomState(1)
    shapes = sorted(MODELS[model_name].shapes.items())
    return {name: random.uniform(-0.7, 0.7, shape).astype("float32") for name, shape in shapes}


def get_float64_arrays(model_name: str) -> Arrays:
    """Return a float64 copy of the inputs and weights of `model_name`."""
    return {name: array.astype(float) for name, array in get_arrays(model_name).items()}


def get_weight_names(model_name: str) -> List[str]:
    """Return the names of the weights of `model_name`."""
    return [name for name in get_arrays(model_name) if name.startswith("w")]


def evaluate_in_numpy(model_name: str, arrays: Arrays) -> tuple:
    """Return the output and the loss of `model_name` for `arrays`, computed with the NumPy references."""

    def run_op(op_type: str, *inputs: Any, **attributes: Any) -> Any:
        return get_first_output(REFERENCE_OPS[op_type](*inputs, **attributes))

    return MODELS[model_name].function(run_op, arrays)


def add_model(model_name: str, tensors: Arrays) -> tuple:
    """Add `model_name` with the inputs `tensors` to the default graph, and return its output and its loss.

    Each op gets an explicit name, because the names that TensorFlow generates differ between versions.
    """
    op_counts: Dict[str, int] = collections.Counter()

    def add_named_op(op_type: str, *inputs: Any, **attributes: Any) -> Any:
        op_counts[op_type] += 1
        name = f"{op_type}_{op_counts[op_type]}"
        return get_first_output(add_op(op_type, *inputs, name=name, **attributes))

    return MODELS[model_name].function(add_named_op, tensors)


def add_model_with_gradients(model_name: str, tensors: Arrays) -> list:
    """Like `add_model`, but return the output, the loss and the gradient for each weight."""
    output, loss = add_model(model_name, tensors)
    weights = [tensors[name] for name in get_weight_names(model_name)]
    return [output, loss, *tf.gradients(loss, weights)]


def build_graph(model_name: str) -> tuple:
    """Add `model_name` with its inputs and gradients to the default graph, and return the fetches and the feeds."""
    feeds: dict = {}
    with tf.device(DEVICE):
        tensors = {name: create_placeholder(array, feeds, name) for name, array in get_arrays(model_name).items()}
        return add_model_with_gradients(model_name, tensors), feeds
