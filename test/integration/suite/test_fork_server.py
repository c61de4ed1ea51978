"""Forked tests behave like tests in new processes. Real Bazel, fake TensorFlow."""

import subprocess
import sys
import threading

import fakes
import pytest
from sites import make_unittest_source

from ebtf.core.records import Outcome, Status
from ebtf.suite.model import TestTarget
from ebtf.suite.runner import fork_server

IS_FORKED = "tensorflow.imported_by != os.getpid()"
SAMPLED_SUITE_SIZE = fork_server.MAX_SAMPLE_SIZE + 1
GUARD_LIBRARY = """#include <cstdlib>
static struct Guard { bool is_armed; ~Guard() { if (is_armed) abort(); } } guard;
extern "C" void arm() { guard.is_armed = true; }
"""
FINALIZERS = """
import ctypes
class Guard:
    is_armed = False
    def __del__(self, abort=os.abort):
        if self.is_armed:
            abort()
module_global, cycle = Guard(), Guard()
cycle.reference = cycle
class GlobalsGuard(Guard):
    def __del__(self):
        if self.is_armed:
            os.abort()  # AttributeError, which is ignored, if the shutdown has already cleared the module `os`
uses_globals = GlobalsGuard()
library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "guard.so"))
"""
SHUTDOWN_ABORTS = {
    "module_global_test": "tensorflow.module_global.is_armed = True",
    "reference_cycle_test": "tensorflow.cycle.is_armed = True",
    "unreachable_cycle_test": "tensorflow.cycle.is_armed = True\ndel tensorflow.cycle",
    "finalizer_with_globals_test": "tensorflow.uses_globals.is_armed = True",
    "static_destructor_test": "tensorflow.library.arm()",
}
ISOLATION_TESTS = ("a_test", "b_test", "c_test")
ISOLATION_BODY = """import random
assert {is_forked} and 'LEAK' not in os.environ
os.environ['LEAK'] = '1'
open('{state_log}', 'a').write('%s %s\\n' % (random.random(), os.environ['TEST_TMPDIR']))"""
SPECIAL_ARGUMENTS = ["$HOME", 'a "b" \\n', "\u00fc;`id`"]
WRITE_PLACEHOLDER = "open(os.environ['XML_OUTPUT_FILE'], 'w').write('<testsuite><testcase name=\"t\"/></testsuite>')"
TEST_BODIES = {
    **SHUTDOWN_ABORTS,
    "forked_test": f"assert {IS_FORKED}",
    "fails_when_forked_test": f"assert not {IS_FORKED}",
    "hidden_gpus_test": "assert os.environ['CUDA_VISIBLE_DEVICES'] == '-1'",
    "tmpdir_test": "assert os.path.dirname(os.environ['TMPDIR']) == os.path.dirname(os.environ['HOME'])",
    "vendored_test": "from xla import service\nfrom local_xla.xla import service",
    "skipped_test": "self.skipTest('not here')",
    "placeholder_report_test": f"{WRITE_PLACEHOLDER}\nself.skipTest('not here')",
    "late_crash_test": "import atexit\natexit.register(os.abort)\nself.fail()",
}


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    installation = fakes.FakeInstallation(tmp_path_factory.mktemp("fork"))
    package_directory = installation.package_directory
    fakes.write_file(package_directory / "__init__.py", fakes.TENSORFLOW + FINALIZERS)
    fakes.write_file(package_directory / "compiler/xla/service.py", "")
    compile_command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", package_directory / "guard.so"]
    subprocess.run(compile_command, input=GUARD_LIBRARY, text=True, check=True)

    isolation_body = ISOLATION_BODY.format(is_forked=IS_FORKED, state_log=installation.root / "state")
    for name, body in {**TEST_BODIES, **dict.fromkeys(ISOLATION_TESTS, isolation_body)}.items():
        installation.add_test(name, make_unittest_source(a=body))
    early_code = "import os\nos.environ['A'] = '1'\n" + make_unittest_source(a=f"assert not {IS_FORKED}")
    installation.add_test("code_before_import_test", early_code)
    arguments_code = f"import sys, tensorflow\nassert sys.argv[1:] == {SPECIAL_ARGUMENTS!r}"
    installation.add_test("arguments_test", arguments_code, args=SPECIAL_ARGUMENTS)
    installation.save_suite()
    label = "//tensorflow/python:late_crash_test"
    result = installation.run_ebtf("exclusions", "add", label, "--case", "T.test_a", "--reason", "one case")
    assert result.returncode == 0, result.stderr
    return installation


@pytest.fixture(scope="module")
def records(installation):
    result, records = installation.run_tests("--fork")
    assert result.returncode == 1
    return records


@pytest.mark.xdist_group("fork-server")
class TestForkedRun:
    def test_forked_test_with_clean_shutdown_passes(self, records):
        assert records["forked_test"].status is Status.PASSED

    def test_environment_changes_do_not_leak_between_tests(self, records):
        assert [records[name].status for name in ISOLATION_TESTS] == [Status.PASSED] * 3

    def test_each_test_has_own_random_seed_and_temporary_directory(self, installation, records):
        values = (installation.root / "state").read_text().split()
        assert len(set(values)) == 2 * len(ISOLATION_TESTS)

    def test_failure_that_passes_in_new_process_is_flaky(self, records):
        assert records["fails_when_forked_test"].status is Status.FLAKY

    def test_test_with_code_before_import_runs_in_new_process(self, records):
        assert records["code_before_import_test"].status is Status.PASSED

    def test_arguments_with_special_characters_arrive_unchanged(self, records):
        assert records["arguments_test"].status is Status.EMPTY  # it has no test case; a mismatch would fail it

    def test_gpus_are_hidden_from_cpu_tests(self, records):
        assert records["hidden_gpus_test"].status is Status.PASSED

    def test_tmpdir_is_in_the_scratch_directory(self, records):
        assert records["tmpdir_test"].status is Status.PASSED

    def test_vendored_package_is_importable_under_both_names(self, records):
        assert records["vendored_test"].status is Status.PASSED

    @pytest.mark.parametrize("name", ["skipped_test", "placeholder_report_test"])
    def test_test_that_skips_every_case_is_empty_with_reason(self, records, name):
        assert records[name].status is Status.EMPTY
        assert records[name].message.endswith("skipped: not here")

    def test_crash_at_exit_is_not_covered_by_case_exclusion(self, records):
        record = records["late_crash_test"]
        assert (record.status, record.outcome) == (Status.FAILED, Outcome.FAILED)

    @pytest.mark.parametrize("name", SHUTDOWN_ABORTS)
    def test_abort_during_interpreter_shutdown_is_a_crash(self, records, name):
        assert (records[name].status, records[name].crashed) == (Status.FAILED, True)


def test_server_that_cannot_import_tensorflow_falls_back_to_new_processes(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    fakes.write_file(installation.package_directory / "__init__.py", f"{fakes.TENSORFLOW}\nos.environ['TEST_TMPDIR']")
    installation.add_test("passing_test", make_unittest_source(a="pass"))
    installation.save_suite()
    result, records = installation.run_tests("--fork")
    assert records["passing_test"].status is Status.PASSED
    assert "the fork server could not import TensorFlow" in result.stdout


def test_server_whose_import_hangs_times_out_and_logs_traceback(tmp_path, monkeypatch):
    fakes.write_file(tmp_path / "tensorflow/__init__.py", "import time\ntime.sleep(600)\n")
    monkeypatch.setattr(fork_server, "IMPORT_TIMEOUT", 2)
    env = {"PYTHONPATH": str(tmp_path)}
    with fork_server.start_fork_server(sys.executable, env, tmp_path, tmp_path / "log", threading.Event()) as options:
        assert options is None
    assert 'tensorflow/__init__.py", line 2' in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("test_count", "expected_size"), [(8, 8), (9, 3), (161, 5), (2000, 8)])
def test_sample_size_grows_with_number_of_forkable_tests(test_count, expected_size):
    tests = [TestTarget(f"//a:{index}", ["cpu"], forkable=index < test_count) for index in range(2 * test_count)]
    sample = fork_server.choose_sample(tests, "seed")
    assert [test.forkable for test in sample] == [True] * expected_size


@pytest.mark.parametrize(
    ("site_options", "expected_timeouts"),
    [
        ([], "300,900,3600,3600"),
        (["--test_timeout=3600"], "300,900,3600,3600"),
        (["--test_timeout=5", "--test_timeout=600"], "300,600,600,600"),
        (["--test_timeout=10,-1,7200,1000"], "10,900,3600,1000"),
    ],
)
def test_forked_timeouts_are_the_shorter_of_the_limits_and_the_sites(site_options, expected_timeouts):
    assert fork_server.get_timeout_option(site_options) == f"--test_timeout={expected_timeouts}"


def test_forked_timeouts_override_longer_timeout_in_testopts(tmp_path):
    installation = fakes.FakeInstallation(tmp_path)
    installation.add_test("a_test", make_unittest_source(a="self.assertEqual(os.environ['TEST_TIMEOUT'], '300')"))
    installation.save_suite("--test_timeout=3600")
    _, records = installation.run_tests("--fork")
    assert records["a_test"].status is Status.PASSED


def run_sampled_suite(root, statement):
    """Run SAMPLED_SUITE_SIZE tests, each with `statement`. Also return how many executions were forked."""
    installation = fakes.FakeInstallation(root)
    body = f"open('{root}/executions', 'a').write('%d' % ({IS_FORKED}))\n{statement}"
    for index in range(SAMPLED_SUITE_SIZE):
        installation.add_test(f"n{index}_test", make_unittest_source(a=body))
    installation.save_suite()
    result, records = installation.run_tests()
    return result, records, (root / "executions").read_text().count("1")


def test_consistent_sample_enables_forking_for_remaining_tests(tmp_path):
    result, _, forked_count = run_sampled_suite(tmp_path, "pass")
    assert (result.returncode, forked_count) == (0, SAMPLED_SUITE_SIZE)


def test_sample_that_fails_only_in_new_processes_disables_forking(tmp_path):
    result, records, forked_count = run_sampled_suite(tmp_path, f"assert {IS_FORKED}")
    assert (result.returncode, forked_count) == (1, fork_server.MIN_SAMPLE_SIZE)
    assert {record.status for record in records.values()} == {Status.FAILED}
    assert "fails in a new process, but not when forked" in result.stdout
