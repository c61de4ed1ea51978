"""The model of the distributed training, its data and its known answer, in NumPy.

The model is a tanh network with a mean squared error, which stochastic gradient descent trains.
"""

from typing import List, Tuple

import numpy as np

LAYER_SIZES = (256, 512, 512, 16)
LEARNING_RATE = 0.02  # small, because the relative rounding error of the gradients grows as the loss falls
BATCH_SIZE = 8  # samples per replica

Arrays = List[np.ndarray]  # one array for each layer


def create_initial_weights() -> Arrays:
    """Return the float32 weights before the first step."""
    generator = np.random.RandomState(0)  # unlike default_rng, its stream is the same in every NumPy version
    shapes = zip(LAYER_SIZES, LAYER_SIZES[1:])
    return [generator.normal(scale=shape[0] ** -0.5, size=shape).astype(np.float32) for shape in shapes]


def create_batch(replica_index: int, batch_size: int = BATCH_SIZE) -> Tuple[np.ndarray, np.ndarray]:
    """Return the inputs and targets of `batch_size` samples. They differ for each `replica_index`."""
    generator = np.random.RandomState(1 + replica_index)
    inputs = generator.normal(size=(batch_size, LAYER_SIZES[0])).astype(np.float32)
    return inputs, np.sin(inputs[:, : LAYER_SIZES[-1]])


def compute_gradients(weights: Arrays, inputs: np.ndarray, targets: np.ndarray) -> Tuple[float, Arrays]:
    """Return the loss of `weights` for `inputs` and `targets`, and its gradients, in float64.

    einsum does not call BLAS, so a defective BLAS library cannot change the known answer.
    """
    activations = [inputs.astype(np.float64)]
    for matrix in weights[:-1]:
        activations.append(np.tanh(np.einsum("bi,io->bo", activations[-1], matrix)))
    residuals = np.einsum("bi,io->bo", activations[-1], weights[-1]) - targets

    gradients: Arrays = []
    output_gradient = 2 * residuals / residuals.size
    for matrix, layer_input in zip(reversed(weights), reversed(activations)):
        gradients.insert(0, np.einsum("bi,bo->io", layer_input, output_gradient))
        output_gradient = np.einsum("bo,io->bi", output_gradient, matrix) * (1 - layer_input**2)
    return float(np.mean(residuals**2)), gradients


class ReferenceTraining:
    """The training of `replica_count` replicas, computed sequentially in one process."""

    def __init__(self, replica_count: int) -> None:
        self.weights = [matrix.astype(np.float64) for matrix in create_initial_weights()]
        self.mean_gradients: Arrays = []  # of the last step
        self._batches = [create_batch(replica_index) for replica_index in range(replica_count)]

    def compute_replica_gradients(self, replica_index: int) -> Tuple[float, Arrays]:
        """Return the loss and the gradients of the replica `replica_index` for the current weights."""
        return compute_gradients(self.weights, *self._batches[replica_index])

    def run_step(self) -> None:
        """Update the weights. The batches have equal sizes, so the mean gradient is that of their concatenation."""
        inputs, targets = map(np.concatenate, zip(*self._batches))
        _, self.mean_gradients = compute_gradients(self.weights, inputs, targets)
        self.weights = [
            matrix - LEARNING_RATE * gradient for matrix, gradient in zip(self.weights, self.mean_gradients)
        ]
