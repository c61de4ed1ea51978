"""`ebtf verify --distributed` with a real TensorFlow wheel, on a real two-node Slurm cluster and on one node."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import support
from fakes import write_file

from ebtf.core.installation import Installation
from ebtf.core.records import Status
from ebtf.core.results import BuildInfo, RunResults
from ebtf.distributed.check import LABEL

CLUSTER_SCRIPT = support.REPO / "test/integration/suite/cluster.sh"
FAULT_DIRECTORY = Path(__file__).with_name("faults")
# Starting the cluster is slow, so one script performs all runs. Each run NAME leaves NAME/ and NAME.{out,exit_code}.
RUNS_SCRIPT = """
cat >job.sh <<'END'
#!/bin/sh
ebtf verify --distributed --output "$@" >"$1.out" 2>&1
echo $? >"$1.exit_code"
squeue --steps --noheader --format=%j >"$1.steps"
END
chmod +x job.sh

# In a batch job, ebtf runs on one of the nodes. Under salloc, it runs on none of them.
http_proxy=http://127.0.0.1:9 sbatch --nodes=2 --ntasks-per-node=1 job.sh correct TensorFlow/2.4.0
for fault in wrong-kernel crash; do
    INJECTED_FAULT=$fault salloc --nodes=2 ./job.sh $fault prefix
done
INJECTED_FAULT=suspension salloc --nodes=2 ./job.sh suspension prefix --timeout 40
srun --nodes=2 ebtf verify --distributed prefix 2>under-srun.out
echo $? >under-srun.exit_code
"""


def create_installation(directory):
    """Describe the TensorFlow 2.4 wheel in `directory`/prefix, which saves ebtf one import of it."""
    build = BuildInfo("2.4.0", python=str(support.get_tool_path("tensorflow-2.4/bin/python")))
    installation = Installation(directory / "prefix", build, {"PYTHONPATH": str(FAULT_DIRECTORY)})
    installation.metadata_directory.mkdir(parents=True)
    installation.save()


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("distributed")
    create_installation(root)
    bin_directory = support.get_tool_path("tensorflow-2.4/bin")
    write_file(root / "modules/TensorFlow/2.4.0", f"#%Module\nprepend-path PATH {bin_directory}\n")
    env = {
        "MODULEPATH": root / "modules",
        "LMOD_CMD": support.get_tool_path("lmod/libexec-lmod/lmod"),
    }
    result = support.run_offline(
        CLUSTER_SCRIPT, root / "slurm", "bash", "-c", RUNS_SCRIPT, env=env, cwd=root, timeout=900
    )
    assert result.returncode == 0, result.stderr
    return root


def load_run(runs_directory, name):
    """Return the exit code, the console output and the training result of the run `name`."""
    output = (runs_directory / f"{name}.out").read_text()
    assert (runs_directory / name / "results.json").exists(), output
    (record,) = [record for record in RunResults.load(runs_directory / name).records if record.label == LABEL]
    return SimpleNamespace(
        exit_code=int((runs_directory / f"{name}.exit_code").read_text()), output=output, record=record
    )


@pytest.mark.system
@pytest.mark.xdist_group("distributed-runs")
class TestTwoNodes:
    def test_correct_module_passes_despite_web_proxy(self, runs_directory):
        run = load_run(runs_directory, "correct")
        assert run.exit_code == 0, run.output
        assert run.record.details["workers"] == ["worker 0 on left", "worker 1 on right"]
        assert 0 < run.record.details["max_relative_error"] < 2e-5

    def test_scaling_against_one_worker_is_reported(self, runs_directory):
        run = load_run(runs_directory, "correct")
        details = run.record.details
        speedup = details["samples_per_second"] / details["baseline_samples_per_second"]
        assert details["efficiency"] == pytest.approx(speedup / 2)
        assert f"{speedup:.2f} times the {details['baseline_samples_per_second']:,.0f} of one worker" in run.output

    @pytest.mark.parametrize(
        ("fault", "expected_status", "expected_text"),
        [
            ("wrong-kernel", Status.FAILED, "computed a wrong result in step 1"),
            ("crash", Status.FAILED, "Segmentation fault"),
            ("suspension", Status.TIMED_OUT, "timed out after 40 s while all-reducing the gradients of step 1"),
        ],
    )
    def test_only_defective_worker_is_named(self, runs_directory, fault, expected_status, expected_text):
        run = load_run(runs_directory, fault)
        assert (run.exit_code, run.record.status) == (1, expected_status), run.output
        assert run.record.details["failed_workers"] == ["worker 1 on right"]
        assert run.record.log_path.endswith("worker-1.log")
        assert "worker 1 on right" in run.output
        assert expected_text in run.output

    def test_no_job_step_outlives_the_command(self, runs_directory):
        step_names = {path.stem: path.read_text().split() for path in runs_directory.glob("*.steps")}
        assert step_names == {"correct": ["batch"], "wrong-kernel": [], "crash": [], "suspension": []}

    def test_no_worker_process_outlives_the_command(self, runs_directory):
        process_ids = [int(line) for line in (runs_directory / "worker-pids").read_text().split()]
        assert len(process_ids) >= 6
        assert not list(filter(psutil.pid_exists, process_ids))

    def test_command_in_step_with_several_tasks_is_a_usage_error(self, runs_directory):
        assert (runs_directory / "under-srun.exit_code").read_text() == "2\n"
        assert "Run it once, without srun" in (runs_directory / "under-srun.out").read_text()


def run_on_this_node(directory, **env):
    """Run the command outside Slurm with the variables `env`, and return the process and the only result."""
    create_installation(directory)
    arguments = ["verify", "--distributed", "prefix", "--output", "results"]
    process = support.run_ebtf(*arguments, env={"CUDA_VISIBLE_DEVICES": "", **env}, cwd=directory)
    (record,) = RunResults.load(directory / "results").records
    return process, record


def test_single_device_does_not_pass(tmp_path):
    process, record = run_on_this_node(tmp_path)
    assert (process.returncode, record.status) == (1, Status.NOT_RUN)
    assert "the only device is CPU:0" in process.stdout


def test_several_devices_of_one_worker_are_compared_with_one_device(tmp_path):
    process, record = run_on_this_node(tmp_path, LOGICAL_CPU_COUNT=3)
    assert process.returncode == 0, process.stdout
    assert record.details["efficiency"] == pytest.approx(record.details["speedup"] / 3)
    assert "Training on 3 CPU devices of 1 node matches NumPy" in process.stdout


def test_wrong_all_reduce_fails(tmp_path):
    process, record = run_on_this_node(tmp_path, LOGICAL_CPU_COUNT=2, INJECTED_FAULT="wrong-all-reduce")
    assert process.returncode == 1
    assert "the all-reduced gradient of layer 0 on CPU:0 differs from NumPy's by 1.0e-03" in record.message
