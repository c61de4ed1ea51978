"""The progress line of a compilation, and the search for the failed target, on synthetic build events."""

import json
import queue

import pytest

from ebtf.compile import monitor as monitor_module
from ebtf.compile.monitor import BuildMonitor, monitor_build

PROGRESS_EVENT = {"progress": {"stderr": "[7 / 9] Compiling\n[1,200 / 3,400] Linking"}}
FAILURE_EVENT = {"id": {"actionCompleted": {"label": "//a:b"}}, "action": {"exitCode": 1}}


def write_events(monitor, *events):
    """Write `events` to the event file of `monitor` in Bazel's compact format."""
    monitor.event_file.write_text("".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events))


def describe_progress(tmp_path, counts):
    """Return the progress lines for one `(completed, total)` pair of object `counts` every two minutes."""
    monitor = BuildMonitor(tmp_path / "events", iter(counts).__next__)
    write_events(monitor, {"progress": {"stderr": "[7 / 9] Compiling"}})
    return [monitor.describe_progress(120 * index) for index in range(len(counts))]


def test_monitor_build_prints_progress_periodically(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor_module, "TERMINAL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(monitor_module.progress, "LOG_INTERVAL_SECONDS", 0.01)
    messages = queue.SimpleQueue()
    with monitor_build(tmp_path, "Compiling", lambda line: "actions" in line and messages.put(line)) as monitor:
        write_events(monitor, PROGRESS_EVENT)
        assert messages.get(timeout=30).startswith("Compiling: 1,200 actions done, 3,400 discovered, after ")


def test_progress_has_latest_action_counts(tmp_path):
    monitor = BuildMonitor(tmp_path / "events")
    write_events(monitor, PROGRESS_EVENT, FAILURE_EVENT)
    assert monitor.describe_progress(5) == "1,200 actions done, 3,400 discovered, after 5.0 s"


def test_progress_counts_object_files_until_all_are_compiled(tmp_path):
    assert describe_progress(tmp_path, [(637, 5174), (5174, 5174)]) == [
        "637 of 5,174 object files done, after 0.0 s",
        "7 actions done, 9 discovered, after 2 min 0 s",
    ]


def test_find_failed_label_returns_target_of_failed_action(tmp_path):
    monitor = BuildMonitor(tmp_path / "events")
    write_events(monitor, PROGRESS_EVENT, FAILURE_EVENT)
    assert monitor.find_failed_label() == "//a:b"


def test_progress_has_estimate_only_after_three_intervals(tmp_path):
    lines = describe_progress(tmp_path, [(completed, 1000) for completed in (0, 20, 40, 60)])
    assert ["left" in line for line in lines] == [False, False, False, True]
    assert lines[-1] == "60 of 1,000 object files done, after 6 min 0 s; about 1 h 30 min left"


def test_estimate_ignores_burst_of_cached_actions(tmp_path):
    lines = describe_progress(tmp_path, [(0, 100), (9000, 9400), (9020, 9400), (9040, 9400)])
    assert lines[-1].endswith("about 36 min left")


def test_estimate_counts_down_between_infrequent_updates(tmp_path):
    counts = [(completed, 900) for completed in (0, 100, 200, 300) for _ in range(5)]
    lines = describe_progress(tmp_path, counts)
    assert lines[-4].endswith("about 58 min left")
    assert lines[-1].endswith("about 52 min left")


@pytest.mark.parametrize(
    "counts",
    [
        pytest.param([(5, 900)] * 5, id="stalled"),
        pytest.param([(completed, completed + 9) for completed in range(0, 500, 100)], id="almost complete"),
        pytest.param([(100, 900), (120, 900), (140, 900), (160, 900), (3, 900)], id="next command"),
    ],
)
def test_progress_has_no_estimate_without_usable_counts(tmp_path, counts):
    assert "left" not in describe_progress(tmp_path, counts)[-1]


def test_progress_reads_event_that_was_written_in_two_parts(tmp_path):
    monitor = BuildMonitor(tmp_path / "events")
    monitor.event_file.write_text('{"progress":{"stderr":"[7 /')
    assert monitor.describe_progress(1) == "loading, after 1.0 s"
    monitor.event_file.write_text('{"progress":{"stderr":"[7 / 9]"}}\n')
    assert monitor.describe_progress(2) == "7 actions done, 9 discovered, after 2.0 s"
