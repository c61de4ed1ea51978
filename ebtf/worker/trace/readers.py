"""Read tfdbg dumps and Tensor Tracer reports into one representation, using TensorFlow's own classes."""

import collections
import functools
import glob
import os
from typing import Any, Callable, Dict, Iterable, List, NamedTuple

from ebtf.worker.compat import VERSION, tf
from ebtf.worker.errors import InvalidInputError

TFDBG = "tfdbg"
TENSOR_TRACER = "tensor-tracer"
REPORT_PATTERN = "tensor_tracer_report.report_pb*"
EVENTS_PATTERN = "events.out.tfevents.*"


class RecordedValue(NamedTuple):
    """The value of a tensor at one time. It is loaded on demand, because a recording can be larger than memory."""

    timestamp: int
    load: Callable[[], Any]  # returns an array, or a dict of statistics


def get_op_name(tensor_name: str) -> str:
    """Return the name of the op that produces `tensor_name`, which has the form OP_NAME:OUTPUT_INDEX."""
    return tensor_name.partition(":")[0]


class Recording:
    """The graph of one run, and the values of its tensors."""

    def __init__(self, graphs: Iterable[Any], tensors: Dict[str, List[RecordedValue]]) -> None:
        self.nodes = {node.name: node for graph in graphs for node in graph.node}
        self.tensors = tensors  # one value for each execution of the op
        send_nodes = [node for node in self.nodes.values() if node.op in ("_Send", "_HostSend")]
        self._send_nodes_by_tensor = {node.attr["tensor_name"].s: node for node in send_nodes}

    def get_op_type(self, op_name: str) -> str:
        """Return the type of `op_name`, or "op" if the graph does not contain it."""
        return self.nodes[op_name].op if op_name in self.nodes else "op"

    def get_input_ops(self, op_name: str) -> List[str]:
        """Return the ops whose outputs `op_name` consumes, across devices but not across loop iterations."""
        node = self.nodes.get(op_name)
        if node is not None and node.op in ("_Recv", "_HostRecv"):
            node = self._send_nodes_by_tensor.get(node.attr["tensor_name"].s)
        if node is None:
            return []
        data_inputs = [name for name in node.input if not name.startswith("^")]  # ^ marks a control dependency
        return [name for name in map(get_op_name, data_inputs) if self.get_op_type(name) != "NextIteration"]

    def sort_ops(self) -> List[str]:
        """Return the names of all ops in topological order."""
        tensor_names = sorted(self.tensors, key=lambda name: self.tensors[name][0].timestamp)
        op_names = [*self.nodes, *map(get_op_name, tensor_names)]
        stack = [(name, False) for name in reversed(op_names)]
        visited = set()
        sorted_names = []
        while stack:
            name, has_sorted_inputs = stack.pop()
            if has_sorted_inputs:
                sorted_names.append(name)
            elif name not in visited:
                visited.add(name)
                stack.append((name, True))
                stack += [(input_name, False) for input_name in reversed(self.get_input_ops(name))]
        return sorted_names


def read_recording(directory: str, recorder: str) -> Recording:
    """Return the recording that `recorder` wrote to `directory`. Raises InvalidInputError if it is damaged or empty."""
    try:
        recording = _read_tfdbg_dump(directory) if recorder == TFDBG else _read_tensor_tracer_output(directory)
    except InvalidInputError:
        raise
    except Exception as error:
        raise InvalidInputError(f"The recording in {directory} is damaged: {error}. Copy or record it again.") from None
    if not recording.tensors:
        raise InvalidInputError(
            f"The recording in {directory} contains no tensors. "
            "Check that it was copied completely and that its writer was flushed."
        )
    return recording


def read_report(path: str) -> Any:
    """Return the TensorTracerReport message in the file at `path`."""
    from tensorflow.python.tpu.tensor_tracer_pb2 import TensorTracerReport

    with open(path, "rb") as stream:
        return TensorTracerReport.FromString(stream.read())


def find_files(directory: str, pattern: str) -> List[str]:
    """Return the sorted paths in `directory` that match the glob `pattern`."""
    return sorted(glob.glob(os.path.join(glob.escape(directory), pattern)))


def _read_tfdbg_dump(directory: str) -> Recording:
    from tensorflow.python.debug.lib.debug_data import DebugDumpDir

    dump = DebugDumpDir(directory, validate=False)  # validation rejects a directory that contains several runs
    tensors = collections.defaultdict(list)
    for datum in sorted(dump.dumped_tensor_data, key=lambda datum: datum.timestamp):
        if datum.debug_op == "DebugIdentity":
            value = RecordedValue(datum.timestamp, functools.partial(_load_dumped_tensor, datum))
            tensors[datum.tensor_name].append(value)
    graphs = dump.reconstructed_non_debug_partition_graphs().values() if dump.loaded_partition_graphs() else []
    return Recording(graphs, dict(tensors))


def _load_dumped_tensor(datum: Any) -> Any:
    try:
        return datum.get_tensor()
    except Exception:
        raise InvalidInputError(f"{datum.file_path} is damaged. Copy or record it again.") from None


def _read_summary_report(directory: str) -> Any:
    """Return the report in `directory`. Raises InvalidInputError unless there is only one, in summary mode."""
    if VERSION < (2, 4):
        raise InvalidInputError(
            f"Reading the Tensor Tracer report in {directory} requires TensorFlow 2.4 or later. "
            "Select another Python with --python."
        )
    report_paths = find_files(directory, REPORT_PATTERN)
    if len(report_paths) > 1:
        raise InvalidInputError(
            f"{directory} contains the reports of {len(report_paths)} graphs. Record each in a separate directory."
        )
    report = read_report(report_paths[0])
    if report.config.trace_mode != "summary":
        raise InvalidInputError(
            f"{report_paths[0]} was not recorded with --trace_mode=summary. To compare complete tensors, use tfdbg."
        )
    return report


def _read_tensor_tracer_output(directory: str) -> Recording:
    report = _read_summary_report(directory)
    statistic_names = [name.replace("tensor_tracer_", "") for name in report.config.signatures]
    row_indices = {name: tensor.cache_index for name, tensor in report.tensordef.items() if tensor.is_traced}
    events = [event for path in find_files(directory, EVENTS_PATTERN) for event in tf.train.summary_iterator(path)]
    tensors = collections.defaultdict(list)
    for timestamp, event in enumerate(sorted(events, key=lambda event: event.step)):
        for summary in event.summary.value:
            if summary.metadata.plugin_data.plugin_name != "tensor_tracer":
                continue
            table = tf.make_ndarray(summary.tensor)[0]  # of the first core
            for tensor_name, row_index in row_indices.items():
                row = table[row_index]
                if (row != -1).any():  # the row of an unused output keeps its initial value, -1
                    statistics = dict(zip(statistic_names, row))
                    tensors[tensor_name].append(RecordedValue(timestamp, load=statistics.copy))
    return Recording([report.graphdef], dict(tensors))
