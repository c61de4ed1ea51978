"""Inject faults into the results of a real TensorFlow, and print the results of the checks as JSON."""

import contextlib
import json
from unittest import mock

import numpy as np

from ebtf.worker.compat import tf
from ebtf.worker.errors import CheckSkipped
from ebtf.worker.verify.model_checks import check_model
from ebtf.worker.verify.op_checks import list_op_checks, run_op_check

OP_CHECKS = {op_check.name: op_check for op_check in list_op_checks()}
original_run = tf.Session.run


def corrupt_value(value):
    """Return `value` with an error of 0.1%, or of 1 for an integer. A boolean is inverted."""
    if isinstance(value, list):
        return [corrupt_value(element) for element in value]
    if value.dtype.names:  # a quantised type
        value = value[value.dtype.names[0]]
    if value.dtype.kind == "b":
        return ~value
    if value.dtype.kind in "iu":
        return value + 1
    return value * 1.001


def run_first_case(op_check):
    """Run `op_check` for its first type only, and return the status."""
    result = run_op_check(op_check._replace(dtypes=op_check.dtypes[:1]))
    return result["cases"][0]["status"]


def corrupt_all_outputs():
    """Return the status of each op check when every output is incorrect."""
    statuses = {}
    with mock.patch.object(tf.Session, "run", lambda *arguments: corrupt_value(original_run(*arguments))):
        for name, op_check in OP_CHECKS.items():
            with contextlib.suppress(CheckSkipped):
                statuses[name] = run_first_case(op_check)
    return statuses


def corrupt_last_element():
    """Return the status of the Sqrt check when only the last element of its longest vector is incorrect."""

    def run_session(*arguments):
        outputs_by_call = original_run(*arguments)
        outputs_by_call[-1][0][-1] *= np.float32(1.001)
        return outputs_by_call

    with mock.patch.object(tf.Session, "run", run_session):
        return run_first_case(OP_CHECKS["Sqrt"])


def corrupt_long_products():
    """Return the status of each product check when one term is lost from every sum of 5,000 terms or more."""

    def run_session(session, fetches, feeds):
        changed_feeds = {tensor: value.copy() for tensor, value in feeds.items()}
        for outputs in fetches:
            left = changed_feeds[outputs[0].op.inputs[0]]
            if left.shape[-1] >= 5000:
                left[..., 4999] = 0
        return original_run(session, fetches, changed_feeds)

    with mock.patch.object(tf.Session, "run", run_session):
        return {name: run_first_case(OP_CHECKS[name]) for name in ("MatMul", "BatchMatMulV2", "Einsum")}


def corrupt_epsilon(op_name, only_if_optimised):
    """Check the convolutional model while `op_name` runs with another epsilon than the one that it reports."""

    def run_session(session, *arguments):
        op = next((op for op in session.graph.get_operations() if op.name == op_name), None)
        is_optimised = not session._config.graph_options.rewrite_options.min_graph_nodes
        is_affected = op is not None and (is_optimised or not only_if_optimised)
        if is_affected and not hasattr(op, "original_epsilon"):
            op.original_epsilon = op.get_attr("epsilon")
            op._set_attr("epsilon", tf.AttrValue(f=0.01))
            op.get_attr = lambda name: op.original_epsilon if name == "epsilon" else type(op).get_attr(op, name)
        return original_run(session, *arguments)

    with mock.patch.object(tf.Session, "run", run_session):
        result = check_model("convolutional")
    return {"message": result["message"], "faulty_op": result["details"]["trace"]["culprit"]}


GRADIENT_OP = "gradients/FusedBatchNorm_1_grad/FusedBatchNormGrad"
results = {
    "all_outputs": corrupt_all_outputs(),
    "last_element": corrupt_last_element(),
    "long_products": corrupt_long_products(),
    "optimised_graph": corrupt_epsilon("FusedBatchNorm_1", only_if_optimised=True),
    "gradient_op": corrupt_epsilon(GRADIENT_OP, only_if_optimised=False),
}
print(json.dumps(results))
