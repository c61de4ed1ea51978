"""Record small graphs without ebtf, as a user would, and print the result of comparing each pair as JSON."""

import json
import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf
from absl import flags
from tensorflow.python.debug.lib import debug_utils
from tensorflow.python.tpu import tensor_tracer

from ebtf.worker.trace.comparison import compare_recordings

INPUT = np.linspace(1, 2, 12, dtype="float32").reshape(3, 4)
tf.disable_control_flow_v2()


def multiply_by_attribute(x, factor, name):
    """Return abs(`x`) * `factor`. The op `name` has the factor as an attribute, so its inputs do not reveal it."""
    return tf.negative(tf.nn.leaky_relu(tf.negative(tf.abs(x)), alpha=factor, name=name))


def build_loop(x, has_fault):
    """The fault is in the last op of the body, so it reaches an earlier op in the next iteration."""

    def run_iteration(index, value):
        return index + 1, multiply_by_attribute(tf.sqrt(value, name="early"), 1.001 if has_fault else 1.0, "late")

    return tf.exp(tf.while_loop(lambda index, _: index < 4, run_iteration, (0, x), name="loop")[1])


def build_cancellation(x, has_fault):
    rounded = multiply_by_attribute(x, 1.0000003 if has_fault else 1.0, "rounding")
    return tf.square(tf.subtract(rounded, x * 0.9999998))


def build_name_collision(x, has_fault):
    return tf.square(tf.negative(x, name="same_name") if has_fault else tf.abs(x, name="same_name"))


def build_hidden_fault(x, has_fault):
    """The op has another type, as with oneDNN, and a small fault that the next op hides."""
    return tf.sign(tf.multiply(x, 1.001, name="fault") if has_fault else tf.abs(x, name="fault"))


GRAPH_BUILDERS = {
    "name_collision": build_name_collision,
    "hidden_fault": build_hidden_fault,
    "plain": lambda x, has_fault: tf.exp(multiply_by_attribute(tf.sqrt(x), 1.001 if has_fault else 1.0, "fault")),
    "loop": build_loop,
    "nan_in_one": lambda x, has_fault: tf.exp(multiply_by_attribute(x, float("nan") if has_fault else 1.0, "fault")),
    "inf_in_both": lambda x, has_fault: tf.abs(tf.log(x - 1, name="log_of_zero")) + 1,
    "mask": lambda x, has_fault: tf.nn.softmax(tf.log(x - 1, name="mask")),
    "weights": lambda x, has_fault: x * tf.constant(INPUT * (2 if has_fault else 1), name="weights"),
    "cancellation": build_cancellation,
    "half": lambda x, has_fault: tf.cast(
        multiply_by_attribute(tf.cast(x, tf.half), 1.001 if has_fault else 1.0, "ulp"), tf.float32
    ),
}


def record_with_tfdbg(build_graph, directory, has_fault):
    with tf.Graph().as_default() as graph:
        x = tf.placeholder("float32", INPUT.shape)
        y = build_graph(tf.identity(x), has_fault)
        options = tf.RunOptions()
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        debug_utils.watch_graph(options, graph, debug_urls=["file://" + directory])
        with tf.Session(config=config) as session:
            session.run(y, {x: INPUT}, options)
    return directory, "tfdbg"


def record_with_tensor_tracer(build_graph, directory, has_fault):
    """Record two steps, with other signatures than those of `ebtf trace`."""
    flags.FLAGS.mark_as_parsed()
    os.environ["TENSOR_TRACER_FLAGS"] = (
        f"--enable=1 --trace_mode=summary --signatures=max-abs,var --trace_dir={directory}"
    )
    with tf.Graph().as_default() as graph:
        x = tf.placeholder("float32", INPUT.shape)
        step = tf.train.get_or_create_global_step()
        y = tensor_tracer.TensorTracer().trace_cpu(graph, build_graph(tf.identity(x), has_fault))
        with tf.Session() as session:
            session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            for _ in range(2):
                session.run(y, {x: INPUT})
                session.run(step.assign_add(1))
            session.run([writer.flush() for writer in graph.get_collection("tensor_tracer_summary_writers")])
    return directory, "tensor-tracer"


def record_pair(record_graph, graph_name, pair_name):
    """Record `graph_name` without its fault in `pair_name`-a, and with it in `pair_name`-b."""
    build_graph = GRAPH_BUILDERS[graph_name]
    return [
        record_graph(build_graph, f"{sys.argv[1]}/{pair_name}-a", has_fault=False),
        record_graph(build_graph, f"{sys.argv[1]}/{pair_name}-b", has_fault=True),
    ]


pairs = {name: record_pair(record_with_tfdbg, name, name) for name in GRAPH_BUILDERS}
pairs["tracer"] = record_pair(record_with_tensor_tracer, "plain", "tracer")
pairs["tracer_nan"] = record_pair(record_with_tensor_tracer, "nan_in_one", "tracer_nan")
pairs["same_loop"] = [pairs["loop"][0], record_with_tfdbg(build_loop, sys.argv[1] + "/loop-again", has_fault=False)]
print(json.dumps(compare_recordings(pairs, 1e-4), allow_nan=False))
