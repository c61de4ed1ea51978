"""Format the benchmark results of `ebtf speed`, which are stored in `TestResult.details["speed"]`."""

import math
import statistics
from typing import Any

from ebtf.core.records import TestResult
from ebtf.core.results import RunResults

MAX_DISPLAYED_RATIO = 16  # the scale in the HTML report covers time ratios from 1/16 to 16


def get_timed_records(run: RunResults) -> list[TestResult]:
    """Return the results of `run` that contain benchmark times."""
    return [record for record in run.records if "speed" in record.details]


def get_workload_name(record: TestResult) -> str:
    """Return the name of the workload that `record` measures."""
    return record.label.rpartition(":")[2]


def format_seconds(seconds: float) -> str:
    """Return `seconds` as text, in milliseconds if it is less than 1."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"


def format_wall_time(record: TestResult) -> str:
    """Return the median wall time of `record` as text."""
    return format_seconds(statistics.median(record.details["speed"]["wall"]))


def format_cpu_time(record: TestResult) -> str:
    """Return the CPU time of `record` as text."""
    return format_seconds(record.details["speed"]["cpu"])


def format_ratio(ratio: dict[str, Any]) -> str:
    """Return the median and bounds of the stored time `ratio` as text, with its verdict unless "not slower"."""
    text = "{median:.2f} ({low:.2f} to {high:.2f})".format_map(ratio)
    verdict = ratio["verdict"]
    return text if verdict == "not slower" else f"{text} {verdict}"


def create_timing_table(run: RunResults) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table with one row per workload of `run` and one column per baseline."""
    records = get_timed_records(run)
    all_ratios = [ratio for record in records for ratio in record.details["speed"]["ratios"]]
    baseline_names = list(dict.fromkeys(ratio["against"] for ratio in all_ratios))
    header = ["workload", "device", "wall", "CPU", *(f"time / {name}" for name in baseline_names)]

    rows = []
    for record in records:
        ratio_texts = {ratio["against"]: format_ratio(ratio) for ratio in record.details["speed"]["ratios"]}
        ratio_cells = [ratio_texts.get(name, "") for name in baseline_names]
        time_cells = [format_wall_time(record), format_cpu_time(record)]
        rows.append([get_workload_name(record), record.device, *time_cells, *ratio_cells])
    return header, rows


def get_scale_position(ratio: float) -> float:
    """Return the position of `ratio` on a logarithmic scale, in percent. A ratio of 1 is at 50."""
    offset = math.log(ratio, MAX_DISPLAYED_RATIO)
    clamped_offset = max(-1, min(1, offset))
    return round(50 + 50 * clamped_offset, 1)
