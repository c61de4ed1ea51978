"""Locate the faulty op in a reference model, without a second installation to compare with."""

import functools
import os
import tempfile

from ebtf.worker.compat import create_session, tf
from ebtf.worker.numerics import FLOAT32_TOLERANCE, exceeds_tolerance
from ebtf.worker.verify.evaluation import Result
from ebtf.worker.verify.op_checks import compute_output_errors
from ebtf.worker.verify.reference_models import build_graph
from ebtf.worker.verify.reference_ops import REFERENCE_OPS


def locate_fault(model_name: str) -> Result:
    """Return the "message" and "details" that identify the first op of `model_name` with an incorrect result.

    Each op is recomputed in NumPy from its actual inputs, so that an error does not propagate to later ops.
    """
    with tf.Graph().as_default() as graph:
        _, feeds = build_graph(model_name)
        ops = [op for op in graph.get_operations() if op.type in REFERENCE_OPS and not op.outputs[0].dtype.is_integer]
        with create_session(optimise=False) as session:
            inputs_and_outputs = session.run([(list(op.inputs), op.outputs[:3]) for op in ops], feeds)
    rows = []
    for op, (inputs, outputs) in zip(ops, inputs_and_outputs):
        errors = compute_output_errors(op, inputs, outputs)
        max_error = None if None in errors else max(error or 0.0 for error in errors)
        rows.append({"name": op.name, "op": op.type, "error": max_error})

    faulty_row = next((row for row in rows if exceeds_tolerance(row["error"], FLOAT32_TOLERANCE)), None)
    if faulty_row is None:
        return _locate_fault_in_optimised_graph(model_name)
    trace = {"ops": rows, "culprit": faulty_row["name"], "tolerance": FLOAT32_TOLERANCE}
    message = "{op} computes an incorrect result, first at {name}".format(**faulty_row)
    return {"message": message, "details": {"trace": trace}}


def _locate_fault_in_optimised_graph(model_name: str) -> Result:
    """Compare recordings of `model_name` with and without Grappler, which reveals a fault in a fused kernel."""
    # The recorders import TensorFlow's debugger, which a passing run does not need.
    from ebtf.worker.trace.comparison import Comparison
    from ebtf.worker.trace.readers import TFDBG, read_recording
    from ebtf.worker.trace.recorders import record_with_tfdbg

    build_model_graph = functools.partial(build_graph, model_name)
    with tempfile.TemporaryDirectory() as parent_directory:
        optimised_directory = os.path.join(parent_directory, "optimised")
        original_directory = os.path.join(parent_directory, "original")
        record_with_tfdbg(build_model_graph, optimised_directory, optimise=True)
        record_with_tfdbg(build_model_graph, original_directory, optimise=False)
        optimised = read_recording(optimised_directory, TFDBG)
        original = read_recording(original_directory, TFDBG)
        result = Comparison(optimised, original, FLOAT32_TOLERANCE).get_result()
    if result["status"] == "passed":
        return {"details": result["details"]}
    return {"message": "only in the optimised graph: " + result["message"], "details": result["details"]}
