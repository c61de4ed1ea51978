"""Search for the cause of a slowdown. A setting is recommended only if its measured speedup is significant."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ebtf.host import limits
from ebtf.speed import ratios, timing
from ebtf.speed.ratios import Ratio
from ebtf.speed.timing import BenchmarkVariant
from ebtf.verify.instructions import read_unused_instructions
from ebtf.worker.affinity import BINDING_VARIABLES

# Variables that a user or a module may have set. TensorFlow performs well without any of them.
TUNING_VARIABLES = (
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "TF_ENABLE_ONEDNN_OPTS"),
    *("OMP_NUM_THREADS", *BINDING_VARIABLES, "OMP_WAIT_POLICY", "KMP_BLOCKTIME"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
)
MAX_TESTED_SETTINGS = 5  # each requires new TensorFlow processes
SAMPLES_PER_SETTING = 7
SUFFICIENT_SPEEDUP_FRACTION = 0.8  # the search ends at a speedup that exceeds this fraction of the slowdown
# The speed of these workloads depends only on the compiler. A higher ratio suggests a build without optimisation.
COMPILER_BOUND_WORKLOADS = ("elementwise", "reduction")
UNOPTIMISED_BUILD_RATIO = 5.0


@dataclass(frozen=True)
class EnvironmentChange:
    """Variables to export or unset, which may make TensorFlow faster. `str()` returns the shell command."""

    exported_variables: Mapping[str, str] = field(default_factory=dict)
    unset_variables: Sequence[str] = ()

    def create_variant(self, original: BenchmarkVariant) -> BenchmarkVariant:
        """Return `original` with this change applied to its environment, and with the shell command as its name."""
        env = {name: value for name, value in original.env.items() if name not in self.unset_variables}
        return replace(original, name=str(self), env={**env, **self.exported_variables})

    def __str__(self) -> str:
        if self.unset_variables:
            return " ".join(["unset", *self.unset_variables])
        assignments = [f"{name}={value}" for name, value in self.exported_variables.items()]
        return " ".join(["export", *assignments])


def find_tuning_variables(env: Mapping[str, str]) -> list[str]:
    """Return the names of the variables in `env` that change how TensorFlow uses the CPU."""
    return [name for name in TUNING_VARIABLES if name in env]


def get_candidate_settings(env: Mapping[str, str], uses_openmp: bool) -> list[EnvironmentChange]:
    """Return the changes to `env` to test, most likely first. OpenMP's variables are included if `uses_openmp`."""
    assignments = []
    if uses_openmp:
        assignments.append({"OMP_NUM_THREADS": "1"})
        assignments.append({"KMP_BLOCKTIME": "0", "OMP_WAIT_POLICY": "PASSIVE"})
    assignments.append({"TF_NUM_INTRAOP_THREADS": str(limits.get_core_count()), "TF_NUM_INTEROP_THREADS": "1"})
    assignments.append({"TF_ENABLE_ONEDNN_OPTS": "1"})
    assignments.append({"TF_ENABLE_ONEDNN_OPTS": "0"})

    changes = [EnvironmentChange(unset_variables=[name]) for name in find_tuning_variables(env)]
    for variables in assignments:
        is_already_set = variables.items() <= env.items()
        if not is_already_set:
            changes.append(EnvironmentChange(exported_variables=variables))
    return changes


def explain_slowdown(
    variant: BenchmarkVariant, slowdowns: Mapping[str, Ratio], uses_openmp: bool, log_path: Path
) -> Iterator[str]:
    """Test changes to the environment of `variant` on its worst workload, and yield notes on the findings.

    `slowdowns` maps each slow workload to its worst ratio. The workers' output is appended to `log_path`.
    """
    workload = max(slowdowns, key=lambda name: slowdowns[name].median / slowdowns[name].limit)
    changes = get_candidate_settings(variant.env, uses_openmp)[:MAX_TESTED_SETTINGS]
    has_remedy = False
    for change in changes:
        speedup = _measure_speedup(variant, change, workload, log_path)
        if speedup.verdict != ratios.SLOWER:
            continue
        has_remedy = True
        yield f"Remedy: `{change}` makes {workload} {speedup.median:.1f} times as fast ({speedup.format_bounds()})."
        if speedup.median > SUFFICIENT_SPEEDUP_FRACTION * slowdowns[workload].median:
            return
    if not has_remedy:
        commands = ", ".join(f"`{change}`" for change in changes)
        yield f"None of these settings made {workload} faster: {commands}."
        yield from _describe_build_defects(slowdowns, log_path)


def _measure_speedup(variant: BenchmarkVariant, change: EnvironmentChange, workload: str, log_path: Path) -> Ratio:
    """Return the time of `workload` in `variant` without `change`, divided by the time with it."""
    changed_variant = change.create_variant(variant)
    measurements = timing.measure_interleaved(
        [variant, changed_variant],
        [workload],
        process_count=1,
        samples_per_process=SAMPLES_PER_SETTING,
        log_path=log_path,
    )
    original_times = measurements.wall_times[variant.name, workload]
    changed_times = measurements.wall_times[changed_variant.name, workload]
    return ratios.compute_paired_ratio(
        changed_variant.name, original_times, changed_times, ratios.DEFAULT_LIMIT, measurements.is_node_busy
    )


def _describe_build_defects(slowdowns: Mapping[str, Ratio], log_path: Path) -> Iterator[str]:
    """Yield the defects of the build that `slowdowns` and `log_path` suggest. Only a rebuild can confirm them."""
    lower_bounds = [slowdowns[name].lower_bound for name in COMPILER_BOUND_WORKLOADS if name in slowdowns]
    if any(bound > UNOPTIMISED_BUILD_RATIO for bound in lower_bounds):
        yield (
            "Element-wise ops or reductions are as slow as in a build without optimisation. "
            "Check the build options for -O0 or dbg."
        )
    if unused_instructions := read_unused_instructions(log_path):
        yield (
            f"This CPU supports {', '.join(unused_instructions)}, which this build uses only in some ops. "
            "Rebuild with an --optarch value for this CPU."
        )
