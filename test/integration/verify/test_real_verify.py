"""`ebtf verify` on real wheels, without and with injected faults."""

import os
import re

import pytest
from stored_files import CHECK_LABELS
from support import run_ebtf, run_offline, write_skip_exclusion

from ebtf.core.records import Outcome, Status
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.verify.checks import get_device_environment
from ebtf.verify.instructions import audit_instructions
from ebtf.verify.runner import run_checks
from ebtf.verify.usage.checks import CHECKS as USAGE_CHECKS

WORKER_LABEL_PATTERN = re.compile(r"//verify/(libraries|models|ops|runtime|saving|xla):")
SKIPPED_AUDITS = {"audit:system_libs", "audit:capabilities", "audit:instructions"}  # they need the build's settings
SLOW_USAGE_CHECKS = ("usage:custom_op", "usage:import_order", "usage:venv")  # run only on the older wheel
LGAMMA_EXCLUSION = """
format = 1

[[test]]
id = "lgamma"
targets = ["//verify/ops:Lgamma"]
expect = "fail"
cases = ["Lgamma.float32"]
reason = "This site does not use Lgamma."

[[test]]
id = "slow"
targets = ["//verify/usage:all"]
expect = "skip"
reason = "Other tests cover this."
"""
# These ops only move, select, count or generate values. cuDNN's recurrent ops have no kernel for the CPU.
NON_ARITHMETIC_OP = re.compile(
    r"All|Any|Logical.*|(Assign|Read)VariableOp|BatchToSpaceND|BroadcastGradientArgs|Concat.*|Const|CudnnRNN.*"
    r"|.*TensorList.*|ExpandDims|Fill|.*Gather.*|Identity.*|InvertPermutation|NoOp|(Unp|P)ack|PartitionedCall"
    r"|Placeholder|RandomUniform|Reshape|ResourceScatterUpdate|.*Shape.*|.*Slice.*|Split.*|Squeeze|.*While"
    r"|Range|Unique|ZerosLike"
)


@pytest.mark.parametrize(
    ("python_fixture", "inapplicable_checks"),
    [
        ("tensorflow_2_4_python", {"ops:BatchMatMulV3", "ops:ResourceApplyFtrlV2", "usage:tf_keras"}),
        ("newest_tensorflow_python", {"libraries:lmdb", "usage:tf_keras", *SLOW_USAGE_CHECKS}),
    ],
)
def test_unmodified_wheel_passes_all_applicable_released_checks(
    request, tmp_path, tmp_path_factory, python_fixture, inapplicable_checks
):
    skipped_labels = [f"//verify/{name}" for name in inapplicable_checks if name in SLOW_USAGE_CHECKS]
    env = write_skip_exclusion(tmp_path_factory.mktemp("exclusions"), *skipped_labels) if skipped_labels else {}
    process = run_ebtf("verify", "--python", request.getfixturevalue(python_fixture), "--output", tmp_path, env=env)
    assert process.returncode == 0, process.stdout + process.stderr
    assert re.search(r"Ops: 20\d checks cover 1\d\d of the \d{3} ops", process.stdout)

    statuses = {result.label: result.status for result in RunResults.load(tmp_path).records if result.device == "cpu"}
    not_passed = {label.removeprefix("//verify/") for label, status in statuses.items() if status is not Status.PASSED}
    assert not_passed == SKIPPED_AUDITS | inapplicable_checks
    released_labels = set(filter(WORKER_LABEL_PATTERN.match, CHECK_LABELS))
    assert len(released_labels) > 230
    assert released_labels <= statuses.keys()
    assert {f"//verify/usage:{name}" for name in USAGE_CHECKS} <= statuses.keys()


def test_invisible_gpu_fails_import_check_without_cpu_fallback(tensorflow_2_4_python, tmp_path):
    env = get_device_environment(os.environ, "0")
    (result,) = run_checks(str(tensorflow_2_4_python), env, tmp_path, tmp_path / "logs", timeout=300)
    assert (result.label, result.status) == ("//verify/runtime:import", Status.FAILED)
    assert "does not see the GPU" in result.message


@pytest.mark.xdist_group("faulty-libm")
class TestFaultyLgammaInLibm:
    @pytest.fixture(scope="class")
    @classmethod
    def output_directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("output")

    @pytest.fixture(scope="class")
    @classmethod
    def process(cls, tensorflow_2_4_python, make_faulty_libm_env, output_directory, tmp_path_factory):
        exclusions_directory = tmp_path_factory.mktemp("exclusions")
        (exclusions_directory / "common.toml").write_text(LGAMMA_EXCLUSION)
        env = {**make_faulty_libm_env("lgamma"), "EBTF_EXCLUSIONS": exclusions_directory}
        return run_ebtf("verify", "--python", tensorflow_2_4_python, "--output", output_directory, env=env)

    @pytest.fixture
    def run_results(self, process, output_directory):
        return RunResults.load(output_directory)

    def test_verify_exits_with_failure_and_names_op(self, process):
        assert process.returncode == 1, process.stderr
        assert "Lgamma computes an incorrect result" in process.stdout

    def test_excluded_case_is_expected_failure(self, run_results):
        labels = [result.label for result in run_results.records if result.outcome is Outcome.EXPECTED_FAILURE]
        assert labels == ["//verify/ops:Lgamma"]

    def test_only_checks_that_use_lgamma_fail(self, run_results):
        labels = {result.label for result in run_results.failures if not result.label.startswith("//verify/saving:")}
        assert labels == {"//verify/models:dense", "//verify/ops:Betainc"}

    def test_model_check_locates_only_faulty_op(self, run_results):
        (result,) = [result for result in run_results.failures if result.label == "//verify/models:dense"]
        trace = result.details["trace"]
        assert trace["culprit"] == "Lgamma_1"
        assert [op["name"] for op in trace["ops"] if op["error"] > trace["tolerance"]] == ["Lgamma_1"]


@pytest.mark.xdist_group("injected-faults")
class TestInjectedFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def results(cls, run_in_tensorflow, tensorflow_2_4_python):
        return run_in_tensorflow(tensorflow_2_4_python, "faults.py")

    def test_every_op_check_detects_error_of_one_thousandth(self, results):
        statuses = results["all_outputs"]
        assert len(statuses) > 195
        assert [name for name, status in statuses.items() if status != "failed"] == []

    def test_op_check_detects_error_in_last_element(self, results):
        assert results["last_element"] == "failed"

    def test_product_checks_detect_lost_term_in_long_sum(self, results):
        assert results["long_products"] == {"MatMul": "failed", "BatchMatMulV2": "failed", "Einsum": "failed"}

    def test_model_check_locates_fault_in_gradient_op(self, results):
        assert results["gradient_op"]["faulty_op"] == "gradients/FusedBatchNorm_1_grad/FusedBatchNormGrad"

    def test_model_check_locates_fault_in_optimised_graph(self, results):
        assert results["optimised_graph"]["faulty_op"] == "FusedBatchNorm_1"
        assert "only in the optimised graph" in results["optimised_graph"]["message"]


def test_op_checks_cover_arithmetic_ops_of_common_keras_components(run_in_tensorflow, tensorflow_2_4_python):
    coverage = run_in_tensorflow(tensorflow_2_4_python, "keras_ops.py")
    assert coverage["used_count"] > 140
    assert [op_type for op_type in coverage["unchecked"] if not NON_ARITHMETIC_OP.fullmatch(op_type)] == []


def test_instruction_audit_of_real_wheel_accepts_avx_and_rejects_avx2(newest_tensorflow_python, tmp_path):
    script = "import tensorflow as tf; tf.compat.v1.Session()"
    process = run_offline(newest_tensorflow_python, "-c", script, env=get_device_environment({}, ""))
    log_path = tmp_path / "import.log"
    log_path.write_text(process.stderr)
    statuses = {
        name: audit_instructions(BuildInfo("2.21.0", instructions=[name]), Node.detect(), log_path).status
        for name in ("AVX", "AVX2")
    }
    assert statuses == {"AVX": Status.PASSED, "AVX2": Status.FAILED}
