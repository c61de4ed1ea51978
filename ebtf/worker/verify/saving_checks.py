"""Check that a model computes the same output after it has been saved and loaded, or frozen."""

import os
import tempfile
from typing import Any, Callable, Dict

import numpy as np
import tensorflow

from ebtf.worker.compat import create_session, require_version, tf
from ebtf.worker.numerics import FLOAT32_TOLERANCE, compute_relative_error
from ebtf.worker.verify.evaluation import Result, evaluate_case
from ebtf.worker.verify.reference_models import (
    add_model,
    evaluate_in_numpy,
    get_arrays,
    get_float64_arrays,
    get_weight_names,
)

MODEL_NAME = "dense"
ARRAYS = get_arrays(MODEL_NAME)
WEIGHT_NAMES = get_weight_names(MODEL_NAME)
FREEZE_ATTEMPTS = 5  # freezing fails only intermittently in some broken builds


def _evaluate_outputs(check_name: str, *outputs: Any) -> Result:
    """Return the result of `check_name`, which compares each of `outputs` with the model's output in NumPy."""
    expected, _ = evaluate_in_numpy(MODEL_NAME, get_float64_arrays(MODEL_NAME))
    errors = [compute_relative_error(output, expected) for output in outputs]
    return {"cases": [evaluate_case(check_name + ".outputs", errors, FLOAT32_TOLERANCE)]}


def _apply_model(x: Any, variables: dict) -> Any:
    """Return the model's output tensor for the input `x` and the weights `variables`."""
    weights = {name: tf.identity(variable) for name, variable in variables.items()}
    output, _ = add_model(MODEL_NAME, {"x": x, "y": ARRAYS["y"], **weights})
    return output


def _build_graph_model() -> tuple:
    """Add the model to the default graph, and return its input and output tensors."""
    x = tf.placeholder("float32", ARRAYS["x"].shape)
    variables = {name: tf.get_variable(name, initializer=ARRAYS[name]) for name in WEIGHT_NAMES}
    return x, _apply_model(x, variables)


def _create_module() -> Any:
    """Return the model as a tf.Module with a `predict` function."""
    module = tensorflow.Module()
    module.layers = {name: tensorflow.Variable(ARRAYS[name]) for name in WEIGHT_NAMES}
    signature = [tensorflow.TensorSpec(ARRAYS["x"].shape, "float32")]
    module.predict = tensorflow.function(lambda x: _apply_model(x, module.layers), signature, autograph=False)
    return module


def check_checkpoint() -> Result:
    """Check the model after restoring it from a checkpoint in a new session."""
    with tf.Graph().as_default(), tempfile.TemporaryDirectory() as directory:
        x, output = _build_graph_model()
        saver = tf.train.Saver()
        with create_session() as session:
            session.run(tf.global_variables_initializer())
            checkpoint_path = saver.save(session, os.path.join(directory, "model"))
        with create_session() as session:
            saver.restore(session, checkpoint_path)
            return _evaluate_outputs("checkpoint", session.run(output, {x: ARRAYS["x"]}))


def check_saved_model() -> Result:
    """Check the model after saving and loading it as a SavedModel."""
    with tempfile.TemporaryDirectory() as parent_directory:
        model_directory = os.path.join(parent_directory, "model")
        if tensorflow.executing_eagerly():
            tensorflow.saved_model.save(_create_module(), model_directory)
            loaded_module = tensorflow.saved_model.load(model_directory)
            return _evaluate_outputs("saved_model", loaded_module.predict(ARRAYS["x"]).numpy())
        with tf.Graph().as_default(), create_session() as session:
            x, output = _build_graph_model()
            session.run(tf.global_variables_initializer())
            tf.saved_model.simple_save(session, model_directory, {"x": x}, {"output": output})
        with tf.Graph().as_default(), create_session() as session:
            tf.saved_model.loader.load(session, ["serve"], model_directory)
            return _evaluate_outputs("saved_model", session.run(output.name, {x.name: ARRAYS["x"]}))


def check_frozen_graph() -> Result:
    """Check the model after converting the variables of its graph to constants."""
    with tf.Graph().as_default() as graph, create_session() as session:
        x, output = _build_graph_model()
        session.run(tf.global_variables_initializer())
        frozen_graph = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), [output.op.name])
    with tf.Graph().as_default(), create_session() as session:
        tf.import_graph_def(frozen_graph, name="")
        return _evaluate_outputs("freeze_graph", session.run(output.name, {x.name: ARRAYS["x"]}))


def check_frozen_function() -> Result:
    """Check the model after freezing it as a tf.function, FREEZE_ATTEMPTS times."""
    require_version((2, 0), "Freezing a tf.function")
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    outputs = []
    for _ in range(FREEZE_ATTEMPTS):
        module = _create_module()
        frozen_function = convert_variables_to_constants_v2(module.predict.get_concrete_function())
        output = frozen_function(tensorflow.constant(ARRAYS["x"]))
        outputs.append(np.reshape(output, ARRAYS["y"].shape))
    return _evaluate_outputs("freeze_function", *outputs)


# Each key is part of a check label, //verify/saving:KEY, and must not change.
CHECKS: Dict[str, Callable] = {
    "checkpoint": check_checkpoint,
    "saved_model": check_saved_model,
    "freeze_graph": check_frozen_graph,
    "freeze_function": check_frozen_function,
}
