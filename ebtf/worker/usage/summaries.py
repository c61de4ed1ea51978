"""Check that TensorFlow writes a summary and a profile, and that TensorBoard serves them."""

import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, Callable

import tensorflow as tf

from ebtf.worker.errors import CheckFailedError, CheckSkipped
from ebtf.worker.usage.cases import Result, run_case

TENSORFLOW_VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
LOG_DIRECTORY = "logs"
RUN_NAME = "train"
RUN_DIRECTORY = os.path.join(LOG_DIRECTORY, RUN_NAME)
LOSSES = [4.0, 2.5, 0.125]  # exact in float32
PROFILED_OP = "Cumsum"
LOAD_TIMEOUT = 60.0  # seconds for TensorBoard's background thread to read the log directory
POLL_INTERVAL = 0.1


def check_summaries(has_tensorboard: bool, has_profile_plugin: bool) -> Result:
    """Write a profile. If `has_tensorboard`, also write a summary, and request both from a TensorBoard server."""
    cases = [run_case("write_profile", _write_profile)]
    if not has_tensorboard:  # which also implements tf.summary.scalar
        message = "TensorBoard is neither required nor installed"
        return {"cases": [*cases, {"name": "read_summary", "status": "skipped", "message": message}]}
    url = None

    def start_server() -> None:
        nonlocal url
        url = _start_tensorboard()

    cases += [run_case("write_summary", _write_summary), run_case("start", start_server)]
    if url and cases[1]["status"] == "passed":
        cases.append(run_case("read_summary", _read_summary, url))
    if url and cases[0]["status"] == "passed":
        cases.append(run_case("read_profile", _read_profile, url, has_profile_plugin))
    return {"cases": cases}


def _write_profile() -> None:
    if TENSORFLOW_VERSION < (2, 0):
        raise CheckSkipped("TensorFlow 1 has no profiler API")
    if TENSORFLOW_VERSION < (2, 2):
        tf.summary.trace_on(graph=False, profiler=True)
        tf.cumsum([1.0, 2.0])
        tf.summary.trace_export("profile", step=0, profiler_outdir=RUN_DIRECTORY)
    else:
        tf.profiler.experimental.start(RUN_DIRECTORY)
        tf.cumsum([1.0, 2.0])
        tf.profiler.experimental.stop()
    profile_paths = Path(RUN_DIRECTORY).glob("plugins/profile/*/*")
    if not any(PROFILED_OP.encode() in path.read_bytes() for path in profile_paths):
        raise CheckFailedError(f"the profiler wrote no file that records the {PROFILED_OP} op")


def _write_summary() -> None:
    import tensorboard  # noqa: F401 (without it, tf.summary.scalar fails with an error that does not name it)

    if TENSORFLOW_VERSION < (2, 0):
        with tf.summary.FileWriter(RUN_DIRECTORY) as writer:
            for step, loss in enumerate(LOSSES):
                writer.add_summary(tf.Summary(value=[tf.Summary.Value(tag="loss", simple_value=loss)]), step)
        return
    writer = tf.summary.create_file_writer(RUN_DIRECTORY)
    with writer.as_default():
        for step, loss in enumerate(LOSSES):
            tf.summary.scalar("loss", loss, step=step)
    writer.close()


def _start_tensorboard() -> str:
    """Start TensorBoard with its default plugins on the loopback interface, and return its URL."""
    from tensorboard import program

    server = program.TensorBoard()
    server.configure(["tensorboard", "--logdir", LOG_DIRECTORY, "--host", "127.0.0.1", "--port", "0"])
    return server.launch()


def _wait_for_response(url: str, is_complete: Callable[[Any], bool], description: str) -> Any:
    """Request the JSON value at `url` until it satisfies `is_complete`, and return it. `description` names the data."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + LOAD_TIMEOUT
    while True:
        try:
            with opener.open(url, timeout=LOAD_TIMEOUT) as response:
                value = json.loads(response.read().decode())
            if is_complete(value):
                return value
            last_response = str(value)
        except urllib.error.HTTPError as error:  # a run that is not loaded yet is unknown
            last_response = str(error)
        if time.monotonic() > deadline:
            print(f"The last response to {url} is {last_response}")
            raise CheckFailedError(f"TensorBoard has not found the {description} after {LOAD_TIMEOUT:g} s")
        time.sleep(POLL_INTERVAL)


def _read_summary(url: str) -> None:
    scalars_url = f"{url}data/plugin/scalars/scalars?run={RUN_NAME}&tag=loss"
    points = _wait_for_response(scalars_url, lambda points: len(points) >= len(LOSSES), "summary")
    losses = [value for _time, _step, value in points]
    if losses != LOSSES:
        raise CheckFailedError(f"TensorBoard reads the values {losses}, expected {LOSSES}")


def _read_profile(url: str, has_profile_plugin: bool) -> None:
    """Wait until the profile plugin is enabled, which it is once it has found a profile. Its own routes vary."""
    if not has_profile_plugin:
        raise CheckSkipped("TensorBoard's profile plugin is neither required nor installed")
    plugins = _wait_for_response(
        f"{url}data/plugins_listing",
        lambda plugins: "profile" not in plugins or plugins["profile"]["enabled"],
        "profile",
    )
    if "profile" not in plugins:
        raise CheckFailedError("TensorBoard cannot load its profile plugin")
