"""`ebtf speed` on a real wheel and on a fake worker. Every expected slowdown is far larger than timing noise."""

import json
import shutil
import sys
from dataclasses import replace

import fakes
import pytest
from support import run_ebtf

from ebtf import cli, validation
from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host import limits
from ebtf.host.node import Node
from ebtf.report import console
from ebtf.speed import measure, timing

pytestmark = pytest.mark.xdist_group("speed")

# A `python` that implements the speed.measure task. With OMP_NUM_THREADS=64, small_step takes 36 times as long.
FAKE_PYTHON = """
import fcntl, json, os, sys

if os.environ["CUDA_VISIBLE_DEVICES"]:  # a GPU in exclusive mode
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
print("Welcome to the cluster", flush=True)  # as a site's wrapper script may
for line in sys.stdin:
    workload = json.loads(line)["workload"]
    if workload == os.environ.get("FAILING_WORKLOAD"):
        sys.exit("out of memory")
    is_slow = workload == "small_step" and os.environ.get("OMP_NUM_THREADS") == "64"
    sample = {"wall": 9 if is_slow else 0.25, "cpu": 1, "openmp": True}
    print(json.dumps({"ebtf_message": "result", "payload": sample}), flush=True)
"""


@pytest.fixture(scope="module")
def real_report(tensorflow_2_4_python, tmp_path_factory):
    """The JSON output and the output directory of the short benchmark on a real wheel."""
    output_directory = tmp_path_factory.mktemp("speed") / "results"
    completed = run_ebtf("speed", "--short", "--python", tensorflow_2_4_python, "--output", output_directory, "--json")
    assert completed.stdout, completed.stderr  # the exit code depends on the load of the machine
    return json.loads(completed.stdout), output_directory


@pytest.fixture
def stored_run(real_report, tmp_path):
    """A modifiable copy of the run in `real_report`."""
    _, output_directory = real_report
    return RunResults.load(shutil.copytree(output_directory, tmp_path / "stored"))


def test_speed_command_compares_with_numpy_by_default(real_report):
    report, _ = real_report
    records = {record["label"]: record for record in report["records"]}
    matmul_ratios = records["//verify/speed:matmul"]["details"]["speed"]["ratios"]
    assert "NumPy" in [ratio["against"] for ratio in matmul_ratios]


def test_speed_command_fails_against_faster_stored_run(stored_run, tensorflow_2_4_python, tmp_path):
    for record in stored_run.records:
        speed_details = record.details["speed"]
        speed_details["wall"] = [seconds / 1000 for seconds in speed_details["wall"]]
    stored_run.save()
    output_directory = tmp_path / "results"
    options = ["--against", stored_run.output_directory, "--output", output_directory]
    completed = run_ebtf("speed", "--short", "--python", tensorflow_2_4_python, *options)
    assert completed.returncode == (2 if completed.stdout.startswith("INCONCLUSIVE") else 1), completed.stderr
    medians = [measure.get_ratios(record)[-1].median for record in RunResults.load(output_directory).records]
    assert len(medians) == 4
    assert min(medians) > 20
    assert 'class="scale' in (output_directory / "report.html").read_text()


def test_speed_command_rejects_stored_run_with_other_core_count(stored_run, tensorflow_2_4_python):
    stored_run.node.core_count += 1
    stored_run.save()
    completed = run_ebtf("speed", "--python", tensorflow_2_4_python, "--against", stored_run.output_directory)
    assert completed.returncode == 2
    assert "CPU type and core count must match" in completed.stderr


@pytest.fixture
def slow_installation(tmp_path, monkeypatch):
    """An installation of FAKE_PYTHON whose module sets OMP_NUM_THREADS=64, on an idle node with two cores."""
    monkeypatch.setattr(timing, "MAX_EXTERNAL_LOAD", float("inf"))
    monkeypatch.setattr(limits, "get_core_count", lambda: 2)
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\n{FAKE_PYTHON}")
    python.chmod(0o755)
    build = BuildInfo(version="2.4.0", python=str(python))
    return Installation(prefix=tmp_path, build=build, variables={"OMP_NUM_THREADS": "64"})


def run_full_benchmark(installation, **extra_variables):
    env = {**installation.get_environment(), **extra_variables}
    return measure.run_benchmark(installation.build, env, installation.prefix / "results", measure.FULL_PROFILE)


def get_result(run, workload):
    return {record.label: record for record in run.records}[measure.LABEL_PREFIX + workload]


def test_benchmark_of_slow_workload_reports_remedy_and_speedup(slow_installation):
    run = run_full_benchmark(slow_installation)
    assert [record.label for record in run.failures] == ["//verify/speed:small_step"]
    assert run.notes == ["Remedy: `unset OMP_NUM_THREADS` makes small_step 36.0 times as fast (bounds: 36.0 to 36.0)."]


def test_benchmark_of_long_step_takes_two_samples_without_single_core_baseline(slow_installation):
    record = get_result(run_full_benchmark(slow_installation), "small_step")
    assert len(record.details["speed"]["wall"]) == 2
    assert [ratio.baseline_name for ratio in measure.get_ratios(record)] == ["default settings"]


def test_benchmark_of_short_step_takes_eight_samples_with_single_core_baseline(slow_installation):
    record = get_result(run_full_benchmark(slow_installation), "large_step")
    assert len(record.details["speed"]["wall"]) == 8
    assert [ratio.baseline_name for ratio in measure.get_ratios(record)] == ["one core", "default settings"]


def test_benchmark_error_names_workload_if_worker_exits(slow_installation):
    with pytest.raises(EbtfError, match=r"Workload reduction in \S+/python failed: .*exit code 1: out of memory"):
        run_full_benchmark(slow_installation, FAILING_WORKLOAD="reduction")


def test_benchmark_compares_with_baseline_on_gpu_in_exclusive_mode(slow_installation, tmp_path, monkeypatch):
    bin_directory = fakes.create_nvidia_smi(tmp_path / "bin", [16000], compute_mode="Exclusive_Process")
    monkeypatch.setenv("PATH", str(bin_directory), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    build = replace(slow_installation.build, cuda="12.5")
    baseline = timing.BenchmarkVariant(name="wheel", python=build.python, env={})
    env = slow_installation.get_environment()
    run = measure.run_benchmark(build, env, tmp_path / "results", measure.FULL_PROFILE, baseline)
    medians = {record.label: measure.get_ratios(record)[0].median for record in run.records if record.device == "gpu0"}
    assert medians["//verify/speed:small_step"] == 36
    assert medians["//verify/speed:matmul"] == 1


def run_short_benchmark(installation, max_slowdown):
    run = RunResults(build=installation.build, node=Node.detect())
    validation.run_short_benchmark(installation, run, max_slowdown)
    return run


def load_stored_failures(installation):
    stored_run = RunResults.load(installation.metadata_directory / "speed")
    return [record.label for record in stored_run.failures]


@pytest.mark.parametrize("max_slowdown", [None, 40])
def test_short_benchmark_warns_if_max_slowdown_is_not_exceeded(slow_installation, max_slowdown):
    run = run_short_benchmark(slow_installation, max_slowdown)
    assert not run.failures
    assert "WARNING: //verify/speed:small_step: Slow" in console.format_run(run)
    assert load_stored_failures(slow_installation) == ["//verify/speed:small_step"]


def test_short_benchmark_fails_if_max_slowdown_is_exceeded(slow_installation):
    run = run_short_benchmark(slow_installation, max_slowdown=30)
    (failure,) = run.failures
    assert failure.label == "//verify/speed:small_step"
    assert "max_slowdown is 30" in failure.message
    assert "WARNING: //verify/speed:small_step" not in console.format_run(run)
    assert load_stored_failures(slow_installation) == ["//verify/speed:small_step"]


def test_benchmark_on_busy_node_is_inconclusive_with_exit_code_2(slow_installation, monkeypatch, capsys):
    monkeypatch.setattr(timing, "MAX_EXTERNAL_LOAD", float("-inf"))
    slow_installation.save()
    output_directory = slow_installation.prefix / "results"
    exit_code = cli.main(["speed", str(slow_installation.prefix), "--short", "--output", str(output_directory)])
    assert exit_code == 2
    assert capsys.readouterr().out.startswith("INCONCLUSIVE: the node was too busy")
    assert "<title>Inconclusive: " in (output_directory / "report.html").read_text()
