"""Compare two recordings: find the first op with equal inputs and different outputs, or the first Inf or NaN."""

import collections
from typing import Any, Dict, List, Set

from ebtf.worker.compat import tf
from ebtf.worker.errors import InvalidInputError
from ebtf.worker.numerics import FLOAT32_TOLERANCE, exceeds_tolerance, get_tolerance
from ebtf.worker.trace.differences import Difference, compare_values, get_largest_difference
from ebtf.worker.trace.readers import Recording, get_op_name, read_recording

_SUM_OP_TYPES = ("Add", "AddN", "AddV2", "BiasAdd", "BiasAddGrad", "Mean", "Sub", "Sum")
_SOURCE_OP_PREFIXES = (
    "_Arg",
    "Const",
    "Iterator",
    "Placeholder",
    "Random",
    "ReadVariableOp",
    "TruncatedNormal",
    "Variable",
)
# A sum's error counts as cancellation if it is this many times smaller than the tolerance of its largest term.
CANCELLATION_MARGIN = 30
CANCELLATION_TOLERANCE_FACTOR = 10  # times the observed error
# Above this relative error, two ops with the same name may be unrelated. A small fault must never be discarded.
MIN_UNRELATED_ERROR = 0.05


def compare_recordings(pairs: Dict[str, list], tolerance: float) -> Dict[str, Dict[str, Any]]:
    """Return the result of comparing each of `pairs` within the relative `tolerance`, by name.

    A pair has two recordings, each given as [directory, recorder].
    """
    results = {}
    for name, ((first_directory, first_recorder), (second_directory, second_recorder)) in pairs.items():
        first = read_recording(first_directory, first_recorder)
        second = read_recording(second_directory, second_recorder)
        comparison = Comparison(first, second, tolerance)
        if not comparison.differences:
            raise InvalidInputError(
                f"{first_directory} and {second_directory} have no tensor in common. "
                "Compare two recordings of the same model."
            )
        results[name] = comparison.get_result()
    return results


class Comparison:
    """The difference between two recordings at each op, and the tolerance that applies to it."""

    def __init__(self, first: Recording, second: Recording, tolerance: float) -> None:
        self.first = first
        self.second = second
        self.tolerance = tolerance
        self.sorted_ops = first.sort_ops()
        # For each op that both recordings contain, in topological order.
        self.differences: Dict[str, Difference] = {}
        self.op_tolerances: Dict[str, float] = {}

        tensors_by_op = collections.defaultdict(list)
        for tensor_name in first.tensors.keys() & second.tensors.keys():
            if not self._is_scratch_output(tensor_name):
                tensors_by_op[get_op_name(tensor_name)].append(tensor_name)
        for op_name in self.sorted_ops:
            self._measure_op(op_name, tensors_by_op[op_name])

    def get_result(self) -> Dict[str, Any]:
        """Return the status, a message that identifies the first faulty op, and details with a row for each op."""
        consumers = self._find_consumers()
        self._discard_name_collisions(consumers)
        non_finite_ops = [name for name, difference in self.differences.items() if not difference.is_finite]
        # For example, a mask of -Inf is valid if it never reaches an output.
        allow_non_finite = all(consumers[name] for name in non_finite_ops)

        rows = []
        faulty_ops = []
        for name, difference in self.differences.items():
            error = difference.error if difference.is_finite or allow_non_finite else None
            rows.append({"name": name, "op": self.first.get_op_type(name), "error": error})
            if exceeds_tolerance(error, self.op_tolerances[name]):
                faulty_ops.append(name)
        has_loop = any(len(values) > 1 for values in self.first.tensors.values())
        if has_loop:  # a late op feeds an early op in the next iteration
            faulty_ops.sort(key=lambda name: self.differences[name].timestamp)

        first_faulty_op = faulty_ops[0] if faulty_ops else None
        details = {"trace": {"ops": rows, "culprit": first_faulty_op, "tolerance": self.tolerance}}
        if first_faulty_op:
            return {"status": "failed", "message": self._describe_fault(first_faulty_op), "details": details}
        return {"status": "passed", "message": self._describe_agreement(non_finite_ops), "details": details}

    def _is_scratch_output(self, tensor_name: str) -> bool:
        """Return whether `tensor_name` is scratch space, whose contents depend on the kernel's implementation."""
        op_name, _, output_index = tensor_name.partition(":")
        op_types = self.first.get_op_type(op_name) + self.second.get_op_type(op_name)
        if "FusedBatchNormGrad" in op_types:
            return int(output_index) > 2
        return int(output_index) > 0 and ("FusedBatchNorm" in op_types or "_Mkl" in op_types)

    def _compute_tolerance(self, op_name: str) -> float:
        """Return the tolerance for `op_name`. A value derived from half precision keeps its larger tolerance."""
        attributes = self.first.nodes[op_name].attr if op_name in self.first.nodes else {}
        type_codes = [attributes[key].type for key in ("T", "DstT") if key in attributes]
        type_tolerances = [get_tolerance(tf.as_dtype(code).name) for code in type_codes if code]
        half_precision_tolerances = [tolerance for tolerance in type_tolerances if tolerance > FLOAT32_TOLERANCE]
        input_tolerances = [self.op_tolerances.get(name, 0) for name in self.first.get_input_ops(op_name)]
        return max([self.tolerance, *half_precision_tolerances, *input_tolerances])

    def _measure_op(self, op_name: str, tensor_names: List[str]) -> None:
        """Store the tolerance of `op_name`, and the largest difference among its outputs `tensor_names`."""
        tolerance = self._compute_tolerance(op_name)
        differences: List[Difference] = []
        for name in tensor_names:
            differences += compare_values(self.first.tensors[name], self.second.tensors[name], tolerance)
        if differences:
            largest = get_largest_difference(differences)
            self.differences[op_name] = largest
            if largest.error and largest.error > tolerance and self._is_cancellation(op_name, tolerance):
                tolerance = CANCELLATION_TOLERANCE_FACTOR * largest.error
        self.op_tolerances[op_name] = tolerance

    def _is_cancellation(self, op_name: str, tolerance: float) -> bool:
        """Return whether `op_name` is a sum whose terms cancel, so that its difference is their rounding error."""
        if self.first.get_op_type(op_name) not in _SUM_OP_TYPES:
            return False
        compared_inputs = [name for name in self.first.get_input_ops(op_name) if name in self.differences]
        largest_term = max((self.differences[name].magnitude for name in compared_inputs), default=0)
        difference = self.differences[op_name]
        absolute_error = (difference.error or 0) * difference.magnitude
        return absolute_error < tolerance * largest_term / CANCELLATION_MARGIN

    def _has_difference(self, op_name: str) -> bool:
        """Return whether `op_name` was compared and differs by more than its tolerance."""
        difference = self.differences.get(op_name)
        return difference is not None and exceeds_tolerance(difference.error, self.op_tolerances[op_name])

    def _find_consumers(self) -> Dict[str, Set[str]]:
        """Return, for each op, the nearest compared ops that depend on it."""
        consumers: Dict[str, Set[str]] = collections.defaultdict(set)
        for name in reversed(self.sorted_ops):
            for input_name in self.first.get_input_ops(name):
                consumers[input_name] |= {name} if name in self.differences else consumers[name]
        return consumers

    def _discard_name_collisions(self, consumers: Dict[str, Set[str]]) -> None:
        """Discard the differences of ops that share only their name, and whose `consumers` agree.

        TensorFlow versions generate different graphs for the same result, so one name can denote different ops.
        """
        for name in reversed(list(self.differences)):
            has_same_inputs = self.first.get_input_ops(name) == self.second.get_input_ops(name)
            has_same_type = self.first.get_op_type(name) == self.second.get_op_type(name)
            if has_same_inputs and has_same_type:
                continue
            is_unrelated = exceeds_tolerance(self.differences[name].error, MIN_UNRELATED_ERROR)
            if is_unrelated and consumers[name] and not any(map(self._has_difference, consumers[name])):
                del self.differences[name]

    def _describe_fault(self, op_name: str) -> str:
        """Return the message for `op_name`, the first faulty op."""
        difference = self.differences[op_name]
        op_type = self.first.get_op_type(op_name)
        input_ops = self.first.get_input_ops(op_name)
        has_numeric_difference = bool(difference.error) and self._has_difference(op_name)
        if not difference.is_finite and not has_numeric_difference:
            scope = "one recording" if difference.error is None else "both recordings"
            return f"{op_type} gives the first Inf or NaN, at {op_name}, in {scope}"

        origin_types = [self.first.get_op_type(name) for name in input_ops] if op_type == "Identity" else [op_type]
        if any(origin_type.startswith(_SOURCE_OP_PREFIXES) for origin_type in origin_types):
            return f"the recordings start from different data, at {op_name}. Use the same inputs, weights and seeds"

        message = f"{op_type} differs first, at {op_name}, by {difference.error:.1e}"
        for name in input_ops:
            if name not in self.differences and self.first.get_op_type(name) != "Const":
                return f"{message}. Its input {name} is not in both recordings"
        return f"{message}, though its inputs agree"

    def _describe_agreement(self, non_finite_ops: List[str]) -> str:
        """Return the message for recordings that agree. `non_finite_ops` have Inf or NaN in both."""
        recorded_ops = set(map(get_op_name, [*self.first.tensors, *self.second.tensors]))
        message = f"{len(self.differences)} ops agree, of {len(recorded_ops)} recorded"
        relaxed_count = sum(self.op_tolerances[name] > self.tolerance for name in self.differences)
        if relaxed_count:
            message += f"; {relaxed_count} depend on half precision or a cancellation, and have a larger tolerance"
        if non_finite_ops:
            message += f"; both contain Inf or NaN at {non_finite_ops[0]}, which reaches no output"
        return message
