"""Train the model of reference.py with tf.distribute. Importing this module imports TensorFlow."""

import json
import os
import time
from typing import Any, Dict, Iterator, List, Tuple

import tensorflow as tf

from ebtf.worker.distributed import reference
from ebtf.worker.errors import CheckFailedError
from ebtf.worker.numerics import FLOAT32_TOLERANCE, compute_relative_error, exceeds_tolerance

BENCHMARK_BATCH_SIZES = {"CPU": 256, "GPU": 16384}  # samples per replica

Comparison = Tuple[str, Any, Any]  # a description, the actual value and the expected value


def list_devices(worker_count: int) -> List[str]:
    """Return the devices on which this process, one of `worker_count`, can train: its GPUs, or else the CPU.

    This must not initialise TensorFlow's runtime, because a multi-worker strategy can only be created before that.
    """
    if tf.config.list_physical_devices("GPU"):
        return [f"GPU:{index}" for index in range(len(tf.config.get_visible_devices("GPU")))]
    logical_cpus = tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0])
    cpu_count = len(logical_cpus) if logical_cpus and worker_count == 1 else 1  # multi-worker strategies use only one
    return [f"CPU:{index}" for index in range(cpu_count)]


def create_strategy(addresses: List[str], worker_index: int, devices: List[str]) -> Any:
    """Return the strategy for the worker `worker_index` of those at `addresses`, which trains on `devices`."""
    if len(addresses) == 1:
        os.environ.pop("TF_CONFIG", None)
        return tf.distribute.MirroredStrategy(devices)
    task = {"type": "worker", "index": worker_index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


class Training:
    """This worker's part of the training, and the reference training that it is compared with.

    A step has two phases, and only the second communicates. An all-reduce spreads one replica's error, or its hang, to
    all workers, so the first phase is what identifies the defective worker.
    """

    def __init__(self, addresses: List[str], worker_index: int, devices: List[str]) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(False)  # its mantissa has only ten bits
        self._strategy = create_strategy(addresses, worker_index, devices)
        self._devices = devices
        self._first_replica_index = worker_index * len(devices)
        replica_count = len(addresses) * len(devices)
        if self._strategy.num_replicas_in_sync != replica_count:
            raise CheckFailedError(
                f"the strategy has {self._strategy.num_replicas_in_sync} replicas, expected {replica_count}"
            )
        with self._strategy.scope():
            self._weights = [tf.Variable(matrix) for matrix in reference.create_initial_weights()]
        self._reference = reference.ReferenceTraining(replica_count)
        self._batch = self._distribute_batch(reference.BATCH_SIZE)
        self._benchmark_batch_size = BENCHMARK_BATCH_SIZES[devices[0].partition(":")[0]]
        self._benchmark_batch = self._distribute_batch(self._benchmark_batch_size)
        self._gradients = None
        self._run_gradient_phase = self._compile_function(self._compute_replica_gradients)
        self._run_update_phase = self._compile_function(self._update_replica_weights)
        self._run_step = self._compile_function(self._run_replica_step)

    def compute_gradients(self) -> Dict[str, Any]:
        """Compute each local replica's gradients, and return their comparison with the reference."""
        losses, self._gradients = self._run_gradient_phase(self._batch)
        comparisons: List[Comparison] = []
        for local_index, device in enumerate(self._devices):
            replica_index = self._first_replica_index + local_index
            expected_loss, expected_gradients = self._reference.compute_replica_gradients(replica_index)
            comparisons.append((f"the loss on {device}", self._read_value(losses, local_index), expected_loss))
            comparisons += self._pair_layers("the gradient", local_index, self._gradients, expected_gradients)
        return summarize_comparisons(comparisons)

    def apply_gradients(self) -> Dict[str, Any]:
        """All-reduce the gradients and update the weights. Return the comparison of both with the reference."""
        mean_gradients = self._run_update_phase(self._gradients)
        self._reference.run_step()
        comparisons: List[Comparison] = []
        for index in range(len(self._devices)):
            expected_gradients = self._reference.mean_gradients
            comparisons += self._pair_layers("the all-reduced gradient", index, mean_gradients, expected_gradients)
            comparisons += self._pair_layers("the weight matrix", index, self._weights, self._reference.weights)
        return summarize_comparisons(comparisons)

    def measure_throughput(self, step_count: int) -> Dict[str, float]:
        """Run `step_count` steps with large batches. Return their duration, and the sample count of this worker."""
        start_time = time.perf_counter()
        for _ in range(step_count):
            self._run_step(self._benchmark_batch)
        for local_index in range(len(self._devices)):
            self._read_value(self._weights[-1], local_index)  # waits for the queued GPU kernels
        sample_count = step_count * self._benchmark_batch_size * len(self._devices)
        return {"seconds": time.perf_counter() - start_time, "sample_count": sample_count}

    def _compile_function(self, replica_function: Any) -> Any:
        """Return a tf.function that calls `replica_function` with its argument in each replica."""
        step_function = tf.autograph.experimental.do_not_convert(replica_function)
        return tf.function(lambda argument: self._strategy.run(step_function, args=(argument,)), autograph=False)

    def _compute_replica_gradients(self, batch: Any) -> Tuple[Any, List[Any]]:
        activations, targets = batch
        with tf.GradientTape() as tape:
            for matrix in self._weights[:-1]:
                activations = tf.tanh(tf.matmul(activations, matrix))
            loss = tf.reduce_mean(tf.square(tf.matmul(activations, self._weights[-1]) - targets))
        return loss, tape.gradient(loss, self._weights)

    def _update_replica_weights(self, gradients: List[Any]) -> List[Any]:
        gradients = [tf.identity(gradient) for gradient in gradients]  # a function's arguments have no device
        mean_gradients = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.MEAN, gradients)
        for matrix, gradient in zip(self._weights, mean_gradients):
            matrix.assign_sub(reference.LEARNING_RATE * gradient)
        return mean_gradients

    def _run_replica_step(self, batch: Any) -> None:
        _, gradients = self._compute_replica_gradients(batch)
        self._update_replica_weights(gradients)

    def _distribute_batch(self, batch_size: int) -> Any:
        """Return a distributed value with `batch_size` samples on each local device."""

        def create_replica_batch(context: Any) -> Tuple[Any, ...]:
            local_index = context.replica_id_in_sync_group % len(self._devices)
            arrays = reference.create_batch(self._first_replica_index + local_index, batch_size)
            with tf.device(self._strategy.extended.worker_devices[local_index]):
                return tuple(tf.identity(array) for array in arrays)

        return self._strategy.experimental_distribute_values_from_function(create_replica_batch)

    def _read_value(self, distributed_value: Any, local_index: int) -> Any:
        """Return the component of `distributed_value` on the device `local_index`, as a NumPy array."""
        return self._strategy.experimental_local_results(distributed_value)[local_index].numpy()

    def _pair_layers(self, quantity: str, local_index: int, actual: Any, expected: Any) -> Iterator[Comparison]:
        """Yield a comparison of `quantity` for each layer of `actual` and `expected`, on the device `local_index`."""
        for layer_index, expected_matrix in enumerate(expected):
            description = f"{quantity} of layer {layer_index} on {self._devices[local_index]}"
            yield description, self._read_value(actual[layer_index], local_index), expected_matrix


def summarize_comparisons(comparisons: List[Comparison]) -> Dict[str, Any]:
    """Return the largest relative error of `comparisons`, or a description of the first that exceeds the tolerance."""
    max_error = 0.0
    for description, actual, expected in comparisons:
        error = compute_relative_error(actual, expected)
        if error is None:
            return {"mismatch": f"{description} contains Inf or NaN"}
        if exceeds_tolerance(error, FLOAT32_TOLERANCE):
            return {
                "mismatch": f"{description} differs from NumPy's by {error:.1e} (tolerance {FLOAT32_TOLERANCE:.0e})"
            }
        max_error = max(max_error, error)
    return {"mismatch": "", "max_error": max_error}
