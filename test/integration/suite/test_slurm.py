"""Test runs on a real two-node Slurm cluster, which requires root."""

from pathlib import Path
from types import SimpleNamespace

import fakes
import pytest
import support
from sites import Site, make_unittest_source

from ebtf.core.records import Outcome, Status

pytestmark = pytest.mark.system
CLUSTER_SCRIPT = Path(__file__).with_name("cluster.sh")
# Starting the cluster is slow, so one script performs all runs. Each run NAME leaves NAME/ and NAME.{out,exit_code}.
RUNS_SCRIPT = """
run_tests() { ebtf test prefix --output "$@" &>"$1.out"; echo $? >"$1.exit_code"; }
wait_until() { timeout 120 sh -c "until $1; do sleep 0.1; done"; }

(wait_until '[ -e started ]'; scancel "$(squeue -h -o %F | head -1)_0") &
run_tests cancelled --slurm 2 --jobs 3
touch continue
SQUEUE_PARTITION=other run_tests resumed --slurm 2 --failed --since cancelled
ebtf exclusions add //tensorflow/python:failing_test --expect fail --reason known
run_tests no-export //tensorflow/python:failing_test --slurm 1 --sbatch=--export=NONE
run_tests blocked --slurm 2 --sbatch=--time=999
run_tests rejected --slurm 2 --sbatch=--partition=none

set -m  # otherwise a background job ignores SIGINT
ebtf test prefix --slurm 2 --output interrupted --sbatch=--hold &>interrupted.out &
wait_until 'grep -q "is pending" interrupted.out'
kill -INT $!
wait $!
squeue -h >queue-after-interrupt

run_tests delayed //tensorflow/python:passing_test --slurm 1 --sbatch='--nodes=2 --hold' &
wait_until 'squeue -h | grep -q .'
scontrol update PartitionName=all MaxNodes=1
scontrol release "$(squeue -h -o %F)"
wait_until 'grep -q "is pending: PartitionNodeLimit" delayed.out'
scontrol update PartitionName=all MaxNodes=2
wait $!
"""


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("slurm")
    installation = fakes.FakeInstallation(root)
    long_body = f"open('{root}/started', 'w')\nwhile not os.path.exists('{root}/continue'): time.sleep(0.1)"
    installation.add_test("long_test", make_unittest_source(a=long_body), size="large")
    installation.add_test("passing_test", make_unittest_source(a="assert os.environ['X'] == '1'"))
    installation.add_test("failing_test", make_unittest_source(a="self.assertEqual(1, 2)"))
    installation.save_suite("--test_env=X", shell_prefix="export X=1 && ")
    command = [CLUSTER_SCRIPT, root / "slurm", "bash", "-c", RUNS_SCRIPT]
    result = support.run_offline(*command, env=installation.env, cwd=root, timeout=600)
    assert result.returncode == 0, result.stderr
    return root


def load_run(runs_directory, name):
    """Return the exit code, the console output and the results of the run `name`."""
    records = fakes.load_results_by_name(runs_directory / name)
    return SimpleNamespace(
        exit_code=int((runs_directory / f"{name}.exit_code").read_text()),
        output=(runs_directory / f"{name}.out").read_text(),
        records=records,
        statuses={test_name: record.status for test_name, record in records.items()},
    )


@pytest.mark.xdist_group("slurm-runs")
class TestJobArray:
    def test_results_are_merged_and_tests_of_cancelled_task_did_not_run(self, runs_directory):
        run = load_run(runs_directory, "cancelled")
        assert run.exit_code == 1
        assert run.statuses == {"long_test": "did not run", "passing_test": "passed", "failing_test": "failed"}

    def test_task_receives_command_line_settings(self, runs_directory):
        assert "--local_test_jobs=3" in (runs_directory / "cancelled/tasks/1/commands.log").read_text()

    def test_merged_log_path_is_relative_to_output_directory(self, runs_directory):
        record = load_run(runs_directory, "cancelled").records["failing_test"]
        assert "1 != 2" in (runs_directory / "cancelled" / record.log_path).read_text()

    def test_failed_option_completes_run_despite_squeue_defaults(self, runs_directory):
        run = load_run(runs_directory, "resumed")
        assert run.statuses == {"long_test": "passed", "passing_test": "passed", "failing_test": "failed"}

    def test_task_applies_site_exclusions_under_export_none(self, runs_directory):
        run = load_run(runs_directory, "no-export")
        assert run.records["failing_test"].outcome is Outcome.EXPECTED_FAILURE

    def test_permanent_pending_reason_fails_the_run(self, runs_directory):
        run = load_run(runs_directory, "blocked")
        assert run.exit_code == 1
        assert "Slurm can never start the job" in run.output
        assert set(run.statuses.values()) == {Status.NOT_RUN}

    def test_job_that_slurm_rejects_is_a_usage_error(self, runs_directory):
        run = load_run(runs_directory, "rejected")
        assert run.exit_code == 2
        assert "Slurm rejected the job" in run.output

    def test_sigint_cancels_the_job(self, runs_directory):
        assert "is pending" in (runs_directory / "interrupted.out").read_text()
        assert (runs_directory / "queue-after-interrupt").read_text() == ""

    def test_temporary_pending_reason_is_printed_once_and_waited_for(self, runs_directory):
        run = load_run(runs_directory, "delayed")
        assert run.output.count("is pending: PartitionNodeLimit") == 1
        assert run.statuses == {"passing_test": Status.PASSED}


def test_eb_with_slurm_tasks_runs_only_build_tree_tests_locally(tmp_path):
    site = Site(tmp_path)
    site.set_parameters(test_slurm_tasks=2, test_slurm_options="--partition=all")
    result = support.run_offline(CLUSTER_SCRIPT, tmp_path / "slurm", *site.get_eb_command(), env=site.env, timeout=400)
    assert result.returncode == 0, result.stdout
    records = site.load_records()
    remote_tests = {name for name, record in records.items() if "node" in record.details}
    assert remote_tests == {"math_ops_test", "overflow_test"}
    assert records["kernels_test"].status is Status.PASSED


def test_eb_rejects_unsatisfiable_slurm_options_before_compiling(tmp_path):
    site = Site(tmp_path)
    site.set_parameters(test_slurm_tasks=2, test_slurm_options="--time=999")
    script = '"$@"; echo "eb exit code: $?"; echo "jobs in the queue: $(squeue -h | wc -l)"'
    # With Slurm's default scheduling interval, the pending reason is visible only until the next cycle.
    env = {**site.env, "SCHEDULER": "sched_interval=60"}
    command = [CLUSTER_SCRIPT, tmp_path / "slurm", "bash", "-c", script, "-", *site.get_eb_command()]
    output = support.run_offline(*command, env=env).stdout
    assert "eb exit code: 1\n" in output
    assert "Slurm can never start the job (pending reason: Partition" in output
    assert "nothing was compiled" in output
    assert "jobs in the queue: 0" in output
