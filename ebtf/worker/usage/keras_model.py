"""Check that tf.keras fits a model to a known loss, and saves and loads it in each format of its release."""

import importlib
import os
from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import tensorflow as tf

from ebtf.worker.errors import CheckFailedError
from ebtf.worker.usage.cases import Result, run_case

TENSORFLOW_VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
EPOCH_COUNT = 10
LEARNING_RATE = 0.1
TOLERANCE = 1e-4
INPUTS = np.sin(np.arange(48.0) ** 2).reshape(16, 3).astype("float32")
TARGETS = (INPUTS * [2, -1, 0.5] + 0.25).sum(axis=1, keepdims=True).astype("float32")


def check_keras() -> Result:
    """Fit the model with the package that tf.keras selects, then run a case for each file format."""
    model = _create_model()
    package: Any = importlib.import_module(type(model).__module__.partition(".")[0])
    cases = [run_case("fit", _fit_model, model)]
    if cases[0]["status"] == "passed":
        cases += [run_case(name, _check_round_trip, model, *entry) for name, entry in _get_formats(model).items()]
    return {"cases": cases, "details": {"package": os.path.dirname(package.__file__)}}


def _create_model() -> Any:
    """Return a linear model whose weights are zero."""
    inputs = tf.keras.Input(INPUTS.shape[1:])
    return tf.keras.Model(inputs, tf.keras.layers.Dense(1, kernel_initializer="zeros")(inputs))


def _train_in_numpy() -> Tuple[List[float], np.ndarray]:
    """Return the loss before each step of gradient descent, and the final predictions. This does not use BLAS."""
    features = np.column_stack([INPUTS, np.ones(len(INPUTS))])
    weights = np.zeros(features.shape[1])
    losses = []
    for _ in range(EPOCH_COUNT):
        residuals = (features * weights).sum(axis=1, keepdims=True) - TARGETS
        losses.append(np.mean(residuals**2))
        weights -= LEARNING_RATE * 2 * (features * residuals).mean(axis=0)
    return losses, (features * weights).sum(axis=1, keepdims=True)


def _require_close(description: str, actual: Any, expected: Any) -> None:
    if np.shape(actual) != np.shape(expected) or not np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE):
        raise CheckFailedError(f"{description} end with {np.ravel(actual)[-2:]}, expected {np.ravel(expected)[-2:]}")


def _fit_model(model: Any) -> None:
    model.compile(optimizer=tf.keras.optimizers.SGD(LEARNING_RATE), loss="mean_squared_error")
    history = model.fit(INPUTS, TARGETS, batch_size=len(INPUTS), epochs=EPOCH_COUNT, verbose=0)
    expected_losses, _ = _train_in_numpy()
    _require_close("the losses", history.history["loss"], expected_losses)


def _get_formats(model: Any) -> Dict[str, Tuple[Callable, str]]:
    """Return the function and the file name for each format that the Keras release of `model` supports."""
    is_keras_3 = hasattr(model, "dtype_policy") and not isinstance(model, tf.Module)
    formats = {"h5": (_reload_model, "model.h5"), "weights_h5": (_reload_weights, "model.weights.h5")}
    if TENSORFLOW_VERSION >= (2, 13):
        formats["keras"] = (_reload_model, "model.keras")
    if is_keras_3:
        formats["saved_model"] = (_reload_export, "exported")
    elif TENSORFLOW_VERSION >= (2, 0):
        formats["saved_model"] = (_reload_model, "saved_model")
        formats["checkpoint"] = (_reload_weights, "checkpoint_prefix")
    return formats


def _check_round_trip(model: Any, reload_and_predict: Callable, path: str) -> None:
    _, expected_predictions = _train_in_numpy()
    _require_close("the loaded model's predictions", reload_and_predict(model, path), expected_predictions)


def _reload_model(model: Any, path: str) -> Any:
    model.save(path)
    return tf.keras.models.load_model(path).predict_on_batch(INPUTS)


def _reload_weights(model: Any, path: str) -> Any:
    model.save_weights(path)
    new_model = _create_model()
    new_model.load_weights(path)
    return new_model.predict_on_batch(INPUTS)


def _reload_export(model: Any, path: str) -> Any:
    model.export(path)
    loaded_model = tf.saved_model.load(path)
    return loaded_model.serve(INPUTS)
