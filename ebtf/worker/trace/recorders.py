"""Record the intermediate tensors of the reference models or of a SavedModel."""

import functools
import os
from typing import Any, Callable, Dict, Optional

import tensorflow
from tensorflow.python.debug.lib import debug_utils

from ebtf.worker.compat import VERSION, create_session, require_device, tf
from ebtf.worker.errors import InvalidInputError
from ebtf.worker.trace.readers import REPORT_PATTERN, TENSOR_TRACER, find_files, read_report
from ebtf.worker.trace.saved_models import load_saved_model
from ebtf.worker.verify import reference_models

GraphBuilder = Callable[[], tuple]  # adds a model to the default graph, and returns the fetches and the feeds


def record_models(
    output_directory: str, recorder: str, model_directory: Optional[str], signature: str, inputs_file: Optional[str]
) -> Dict[str, Any]:
    """Record each model with `recorder` into a subdirectory of `output_directory`.

    If `model_directory` is set, the model is that SavedModel's `signature`, with the arrays in `inputs_file`.
    Otherwise the reference models are recorded. Returns the TensorFlow version and the names of the models.
    """
    version = tensorflow.__version__
    if recorder == TENSOR_TRACER and VERSION < (2, 4):
        raise InvalidInputError(f"Tensor Tracer requires TensorFlow 2.4 or later, not {version}. Use --format tfdbg.")
    if model_directory and VERSION < (1, 15):
        raise InvalidInputError(f"--model requires TensorFlow 1.15 or later, not {version}.")

    if model_directory:
        builders = {"model": load_saved_model(model_directory, signature, inputs_file, recorder)}
    else:
        builders = {name: functools.partial(reference_models.build_graph, name) for name in reference_models.MODELS}
    require_device()
    for name, build_graph in builders.items():
        directory = os.path.join(output_directory, name)
        if recorder == TENSOR_TRACER:
            record_with_tensor_tracer(build_graph, directory)
        else:
            record_with_tfdbg(build_graph, directory, optimise=False)
            # A fault may be only in a kernel that Grappler fuses.
            record_with_tfdbg(build_graph, directory + "-optimised", optimise=True)
    return {"tensorflow_version": version, "models": list(builders)}


def record_with_tfdbg(build_graph: GraphBuilder, directory: str, optimise: bool) -> None:
    """Run the graph of `build_graph` once, and dump every tensor into `directory`. `optimise` enables Grappler."""
    with tf.Graph().as_default() as graph:
        fetches, feeds = build_graph()
        options = tf.RunOptions()
        debug_utils.watch_graph(options, graph, debug_urls=["file://" + directory])
        with create_session(optimise) as session:
            session.run(fetches, feeds, options)


def record_with_tensor_tracer(build_graph: GraphBuilder, directory: str) -> None:
    """Run the graph of `build_graph` once, and write statistics of every tensor into `directory`."""
    from absl import flags
    from tensorflow.python.tpu import tensor_tracer

    flags.FLAGS.mark_as_parsed()
    os.chdir(os.path.dirname(directory))  # TENSOR_TRACER_FLAGS cannot quote arbitrary paths
    os.environ["TENSOR_TRACER_FLAGS"] = (
        "--enable=1 --trace_mode=summary --trace_level=7 --signatures=norm,max,min,mean "
        f"--trace_dir={os.path.basename(directory)}"
    )
    with tf.Graph().as_default() as graph:
        fetches, feeds = build_graph()
        tf.train.get_or_create_global_step()
        numeric_fetches = [tensor for tensor in fetches if tensor.dtype != tf.string]
        traced_fetches = tensor_tracer.TensorTracer().trace_cpu(graph, numeric_fetches)
        with create_session(optimise=False) as session:
            session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            session.run(traced_fetches, feeds)
            session.run([writer.flush() for writer in graph.get_collection("tensor_tracer_summary_writers")])
    for report_path in find_files(directory, REPORT_PATTERN):
        _remove_constant_values(report_path)


def _remove_constant_values(report_path: str) -> None:
    """Remove the values of the constants from the report at `report_path`.

    A report contains the graph, and a frozen graph contains the weights, which are large and may be confidential.
    """
    report = read_report(report_path)
    nodes = list(report.graphdef.node)
    for function in report.graphdef.library.function:
        nodes.extend(function.node_def)
    for node in nodes:
        if node.op == "Const":
            del node.attr["value"]
    with open(report_path, "wb") as stream:
        stream.write(report.SerializeToString())
