"""The phases that ebtf/distributed requests from a worker. This module is importable even if TensorFlow is broken."""

import contextlib
import faulthandler
import os
import resource
import signal
import socket
import threading
from typing import Any, Dict, Iterator, List

from ebtf.worker.errors import CheckFailedError
from ebtf.worker.protocol import send_event

HEARTBEAT_INTERVAL = 0.5  # seconds
CONNECT_TIMEOUT = 20  # seconds
MAX_ALARM_SECONDS = 10**6


class Phases:
    """The state of this worker. Each public method is a phase."""

    def __init__(self) -> None:
        self._listener: Any = None
        self._training: Any = None

    def import_tensorflow(self, worker_count: int) -> Dict[str, Any]:
        """Import TensorFlow, reserve a port if `worker_count` is above 1, and describe this worker."""
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)  # the host sends it to log where a worker hung
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if "SLURM_JOB_ID" in os.environ:
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # any GPU on this node may belong to another job
        import tensorflow as tf

        from ebtf.worker.distributed.training import list_devices

        if worker_count > 1:
            self._listener = _open_listener()
        is_supported = hasattr(tf.distribute, "MultiWorkerMirroredStrategy") if hasattr(tf, "distribute") else False
        return {
            "version": tf.__version__,
            "location": os.path.dirname(os.path.dirname(os.path.realpath(tf.__file__))),
            "has_cuda": tf.test.is_built_with_cuda(),
            "devices": list_devices(worker_count) if is_supported else [],
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            "slurm_gpu_count": os.environ.get("SLURM_GPUS_ON_NODE", ""),
            "port": self._listener.getsockname()[1] if self._listener else 0,
        }

    def connect_to_peers(self, peers: List[Dict[str, Any]]) -> None:
        """Open a TCP connection to each of `peers`. TensorFlow would instead retry an unreachable peer forever."""
        for peer in peers:
            try:
                socket.create_connection((peer["host"], peer["port"]), CONNECT_TIMEOUT).close()
            except OSError as error:
                message = "cannot connect to {name} at {host}, port {port}: {error}".format(error=error, **peer)
                raise CheckFailedError(message) from None

    def create_model(self, addresses: List[str], worker_index: int, devices: List[str]) -> None:
        """Join the workers at `addresses` as number `worker_index`, and create the model on `devices`."""
        from ebtf.worker.distributed.training import Training

        if self._listener:
            self._listener.close()  # TensorFlow's server binds its port
        self._training = Training(addresses, worker_index, devices)

    def compute_gradients(self) -> Dict[str, Any]:
        """Run the local phase of a step."""
        return self._training.compute_gradients()

    def apply_gradients(self) -> Dict[str, Any]:
        """Run the collective phase of a step."""
        return self._training.apply_gradients()

    def measure_throughput(self, step_count: int) -> Dict[str, float]:
        """Time `step_count` whole steps."""
        return self._training.measure_throughput(step_count)

    def release_model(self) -> None:
        """Release the model. This is the last phase, after which the worker exits."""
        self._training = None


_phases = Phases()


def run_phase(phase: str, arguments: Dict[str, Any], timeout: float) -> Any:
    """Call the method `phase` of Phases with `arguments`, send heartbeats meanwhile, and return its value.

    The host enforces `timeout`. If the host has been killed, a hung worker terminates itself.
    """
    # SIGALRM's default action terminates even a process that holds the GIL.
    signal.alarm(int(min(2 * timeout + 60, MAX_ALARM_SECONDS)))
    with _send_heartbeats():
        return getattr(_phases, phase)(**arguments)


@contextlib.contextmanager
def _send_heartbeats() -> Iterator[None]:
    """Send an event now, and then periodically until the block ends. Exit if the host has closed the pipe."""
    is_finished = threading.Event()

    def send_until_finished() -> None:
        try:
            while not is_finished.wait(HEARTBEAT_INTERVAL):
                send_event("heartbeat")
        except OSError:
            os._exit(1)

    send_event("heartbeat")
    thread = threading.Thread(target=send_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()


def _open_listener() -> socket.socket:
    """Return a socket that listens on a free port, for IPv4 and, if this node supports it, for IPv6."""
    try:
        listener = socket.socket(socket.AF_INET6)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        listener = socket.socket(socket.AF_INET)
    listener.bind(("", 0))
    listener.listen(socket.SOMAXCONN)
    return listener
