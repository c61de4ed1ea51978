"""Compare the outputs, gradients and training of the reference models with float64 NumPy, with and without XLA."""

import functools
from typing import Any, Callable, Dict, List, NamedTuple

import numpy as np

from ebtf.worker.compat import DEVICE, create_placeholder, create_session, require_version, tf
from ebtf.worker.errors import CheckFailedError, CheckSkipped
from ebtf.worker.numerics import FLOAT32_TOLERANCE, compute_relative_error
from ebtf.worker.verify.evaluation import Result, evaluate_case
from ebtf.worker.verify.fault_location import locate_fault
from ebtf.worker.verify.reference_models import (
    MODELS,
    Arrays,
    add_model,
    add_model_with_gradients,
    build_graph,
    evaluate_in_numpy,
    get_arrays,
    get_float64_arrays,
    get_weight_names,
)

TRAINING_STEPS = 3
MOMENTUM = 0.5
FINITE_DIFFERENCE_STEP = 1e-7


class _ExpectedValues(NamedTuple):
    """What a model must compute from its initial weights."""

    output: np.ndarray
    loss: np.ndarray
    gradients: List[np.ndarray]


def _compute_gradients(model_name: str, arrays: Arrays) -> List[np.ndarray]:
    """Return the gradient for each weight of `model_name` at `arrays`.

    Finite differences are independent of TensorFlow's gradient formulas, and accurate to seven digits.
    """
    _, loss = evaluate_in_numpy(model_name, arrays)
    gradients = []
    for name in get_weight_names(model_name):
        gradient = np.empty_like(arrays[name])
        for index in np.ndindex(*gradient.shape):
            perturbed_weights = arrays[name].copy()
            perturbed_weights[index] += FINITE_DIFFERENCE_STEP
            _, perturbed_loss = evaluate_in_numpy(model_name, {**arrays, name: perturbed_weights})
            gradient[index] = (perturbed_loss - loss) / FINITE_DIFFERENCE_STEP
        gradients.append(gradient)
    return gradients


@functools.lru_cache(maxsize=None)
def _get_expected_values(model_name: str) -> _ExpectedValues:
    arrays = get_float64_arrays(model_name)
    output, loss = evaluate_in_numpy(model_name, arrays)
    return _ExpectedValues(output, loss, _compute_gradients(model_name, arrays))


def _evaluate_fetches(model_name: str, actual_values: list) -> List[Result]:
    """Return the output case and the gradient case for `actual_values`: the output, the loss and the gradients."""
    output, loss, *gradients = actual_values
    expected = _get_expected_values(model_name)
    output_errors = [compute_relative_error(output, expected.output), compute_relative_error(loss, expected.loss)]
    gradient_errors = list(map(compute_relative_error, gradients, expected.gradients))
    return [
        evaluate_case(model_name + ".outputs", output_errors, FLOAT32_TOLERANCE),
        evaluate_case(model_name + ".gradients", gradient_errors, FLOAT32_TOLERANCE),
    ]


def _get_learning_rate(model_name: str) -> float:
    """Return a rate whose updates are far above the rounding error of the weights, but small enough to be stable."""
    gradients = _get_expected_values(model_name).gradients
    mean_magnitude = np.mean([np.abs(gradient).mean() for gradient in gradients]).item()
    return 0.01 / mean_magnitude


def _train_in_numpy(model_name: str) -> list:
    """Return the expected weights of `model_name` after TRAINING_STEPS steps with momentum."""
    arrays = get_float64_arrays(model_name)
    weight_names = get_weight_names(model_name)
    learning_rate = _get_learning_rate(model_name)
    velocities: Dict[str, Any] = dict.fromkeys(weight_names, 0)
    for step in range(TRAINING_STEPS):
        gradients = _compute_gradients(model_name, arrays) if step else _get_expected_values(model_name).gradients
        for name, gradient in zip(weight_names, gradients):
            velocities[name] = MOMENTUM * velocities[name] + gradient
            arrays[name] = arrays[name] - learning_rate * velocities[name]
    return [arrays[name] for name in weight_names]


def _train_in_tensorflow(model_name: str) -> list:
    """Return the actual weights of `model_name` after TRAINING_STEPS steps with momentum."""
    arrays = get_arrays(model_name)
    weight_names = get_weight_names(model_name)
    feeds: dict = {}
    with tf.Graph().as_default(), tf.device(DEVICE):
        variables = {name: tf.get_variable(name, initializer=arrays[name], use_resource=True) for name in weight_names}
        tensors = {
            name: tf.identity(variables[name]) if name in variables else create_placeholder(array, feeds)
            for name, array in arrays.items()
        }
        _, loss = add_model(model_name, tensors)
        optimiser = tf.train.MomentumOptimizer(_get_learning_rate(model_name), MOMENTUM)
        training_op = optimiser.minimize(loss)
        with create_session() as session:
            session.run(tf.global_variables_initializer())
            for _ in range(TRAINING_STEPS):
                session.run(training_op, feeds)
            return session.run(list(variables.values()))


def _compute_weight_changes(model_name: str, trained_weights: list) -> np.ndarray:
    """Return the differences between `trained_weights` and the initial weights of `model_name`, as one vector."""
    initial_weights = [get_arrays(model_name)[name] for name in get_weight_names(model_name)]
    changes = [trained.astype(float) - initial for trained, initial in zip(trained_weights, initial_weights)]
    return np.concatenate([change.ravel() for change in changes])


def _evaluate_training(model_name: str) -> Result:
    """Return the training case. It compares weight changes, since the weights would hide an incorrect update."""
    actual_changes = _compute_weight_changes(model_name, _train_in_tensorflow(model_name))
    expected_changes = _compute_weight_changes(model_name, _train_in_numpy(model_name))
    error = compute_relative_error(actual_changes, expected_changes)
    return evaluate_case(model_name + ".training", [error], FLOAT32_TOLERANCE)


def check_model(model_name: str) -> Result:
    """Check the outputs, gradients and training of `model_name`. If one of the first two fails, locate the fault."""
    with tf.Graph().as_default():
        fetches, feeds = build_graph(model_name)
        with create_session() as session:
            cases = _evaluate_fetches(model_name, session.run(fetches, feeds))
    result = {"cases": [*cases, _evaluate_training(model_name)]}
    if any(case["status"] == "failed" for case in cases):
        result.update(locate_fault(model_name))
    return result


def check_model_with_xla(model_name: str) -> Result:
    """Check the outputs and gradients of `model_name` when XLA compiles it."""
    require_version((1, 15), "The XLA check")
    from tensorflow.python.framework import kernels

    if not kernels.get_registered_kernels_for_op("XlaLaunch").kernel:
        raise CheckSkipped("XLA is not built in")
    arrays = get_arrays(model_name)

    def add_computation(*tensors: Any) -> list:
        return add_model_with_gradients(model_name, dict(zip(arrays, tensors)))

    feeds: dict = {}
    metadata = tf.RunMetadata()
    with tf.Graph().as_default(), tf.device(DEVICE):
        inputs = [create_placeholder(array, feeds) for array in arrays.values()]
        fetches = tf.xla.experimental.compile(add_computation, inputs)
        with create_session(optimise=False) as session:  # in 2.0, Grappler creates fused ops that XLA does not support
            actual_values = session.run(fetches, feeds, tf.RunOptions(output_partition_graphs=True), metadata)
    op_types = {node.op for graph in metadata.partition_graphs for node in graph.node}
    if not op_types & {"XlaLaunch", "_XlaRun"}:
        raise CheckFailedError("XLA is built in, but did not compile the model")
    return {"cases": _evaluate_fetches(model_name, actual_values)}


CHECKS: Dict[str, Callable] = {name: functools.partial(check_model, name) for name in MODELS}
XLA_CHECKS: Dict[str, Callable] = {
    name: functools.partial(check_model_with_xla, name) for name in ("dense", "convolutional")
}
