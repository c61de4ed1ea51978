"""`ebtf triage --accept` excludes harmless failures, requires a reason for unknown ones, and never excludes defects."""

import json
from dataclasses import dataclass

import pytest
from fakes import FakeInstallation
from sites import make_unittest_source

from ebtf.core.records import Outcome, Status
from ebtf.host.node import Node

pytestmark = pytest.mark.xdist_group("triage")

# Test bodies whose failure indicates a defective installation.
DEFECTS = {
    "numbers_test": "self.assertEqual(6, 5)",
    "segfault_test": "os.kill(os.getpid(), 11)",
    "nccl_test": "raise ImportError('libnccl.so.2: cannot open shared object file: No such file or directory')",
    "libdevice_test": "raise RuntimeError('libdevice not found at ./libdevice.10.bc')",
    "numpy_test": "raise ValueError('numpy.dtype size changed, may indicate binary incompatibility')",
    "threads_test": "os.write(2, b'\\nF0104 1 env.cc:74] Check failed: pthread_create() failed.\\n')\nos.abort()",
    "protobuf_test": (
        "import faulthandler\nfaulthandler.enable()\n"
        "def extract_sub_graph(): os.kill(os.getpid(), 11)\nextract_sub_graph()"
    ),
    "package_test": "import missing_package",
}
FAIL_FIRST_ATTEMPT = """\
if not os.path.exists({marker_file!r}):
    open({marker_file!r}, 'w')
    raise OSError('Address already in use')"""
# Statements that add a failure to a passing test script.
ADD_CASE_NAMED_BY_ADDRESS = "setattr(T, 'test_%r' % object(), lambda self: {}['missing'])"
ADD_FAILING_FIXTURE = "T.setUpClass = lambda: {}['missing']"


@dataclass(kw_only=True)
class TriageOutputs:
    """The outputs of one triage workflow, in the order in which they are produced."""

    test_summary: str
    response_without_reason: dict
    response_with_reason: dict
    rerun_results: dict
    output_without_exclusions: str


def make_passing_source(statement):
    """Return a test script with one passing case, which executes `statement` before it runs its cases."""
    return make_unittest_source(good="pass").replace("unittest.main()", f"{statement}\nunittest.main()")


def create_installation(directory, marker_file):
    """Return an installation in `directory` with failing tests and exclusions. `port_test` creates `marker_file`."""
    installation = FakeInstallation(directory)
    sources = {
        **{name: make_unittest_source(bad=body) for name, body in DEFECTS.items()},
        "port_test": make_unittest_source(once=FAIL_FIRST_ATTEMPT.format(marker_file=str(marker_file))),
        "memory_test": make_unittest_source(big="raise MemoryError()"),
        "unknown_test": make_unittest_source(good="pass", bad="raise KeyError('missing')"),
        "address_test": make_passing_source(ADD_CASE_NAMED_BY_ADDRESS),
        "fixture_test": make_passing_source(ADD_FAILING_FIXTURE),
        "overridden_test": make_unittest_source(bad="raise KeyError('overridden')"),
        "partly_excluded_test": make_unittest_source(a_known="self.assertEqual(1, 2)", b_new="raise KeyError('new')"),
        "upgraded_test": make_unittest_source(bad="self.assertEqual(52, 48)"),
        "fixed_test": make_unittest_source(good="pass"),
    }
    for name, source in sources.items():
        installation.add_test(name, source)
    installation.save_suite()

    exclusion_options = {
        "//tensorflow/python:fixed_test": ["--expect", "fail"],
        "//tensorflow/python:overridden_test": ["--expect", "pass", "--arch", Node.detect().arch],
        "//tensorflow/python:partly_excluded_test": ["--case", "T.test_a_known"],
        "//tensorflow:upgraded_test": ["--case", "T.test_bad", "--tensorflow", "2.3"],
    }
    for label, options in exclusion_options.items():
        result = installation.run_ebtf("exclusions", "add", label, "--reason", "existing reason", *options)
        assert result.returncode == 0, result.stderr
    return installation


def run_triage(installation, results_directory, *options):
    """Run `ebtf triage --accept --json` on `results_directory` with `options`, and return the parsed output."""
    result = installation.run_ebtf("triage", results_directory, "--accept", "--json", *options)
    assert result.returncode == 1, result.stderr
    return json.loads(result.stdout)


def get_added_entries(response):
    """Return `{test name: entry}` for the exclusions that the triage `response` reports as added."""
    return {target.split(":")[1]: entry for entry in response["added"] for target in entry["targets"]}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Run the tests, triage them without and with a reason, and rerun the failed tests."""
    directory = tmp_path_factory.mktemp("triage")
    marker_file = directory / "port_test_attempted"
    installation = create_installation(directory, marker_file)
    test_process, _ = installation.run_tests("--no-fork")
    results_directory = installation.output_directory
    response_without_reason = run_triage(installation, results_directory, "--tries", "1")
    response_with_reason = run_triage(installation, results_directory, "--tries", "0", "--reason", "reviewed")
    marker_file.unlink()
    _, rerun_results = installation.run_tests("--no-fork", "--failed", "--since", results_directory)
    last_triage = installation.run_ebtf("triage", installation.output_directory, "--tries", "0", EBTF_EXCLUSIONS="")
    return TriageOutputs(
        test_summary=test_process.stdout,
        response_without_reason=response_without_reason,
        response_with_reason=response_with_reason,
        rerun_results=rerun_results,
        output_without_exclusions=last_triage.stdout,
    )


def test_summary_shows_only_cases_without_exclusion(outputs):
    assert "KeyError: 'new'" in outputs.test_summary
    assert "1 != 2" not in outputs.test_summary


def test_summary_shows_remedy_of_failure_signature(outputs):
    assert "Remedy: Set XLA_FLAGS" in outputs.test_summary


def test_accept_without_reason_excludes_only_harmless_and_previously_excluded_failures(outputs):
    added_entries = get_added_entries(outputs.response_without_reason)
    expect_by_name = {name: entry["expect"] for name, entry in added_entries.items()}
    assert expect_by_name == {"port_test": "flaky", "memory_test": "skip", "upgraded_test": "fail"}


def test_entry_of_other_version_is_copied_with_its_reason(outputs):
    entry = get_added_entries(outputs.response_without_reason)["upgraded_test"]
    assert entry["reason"] == "existing reason"
    assert entry["when"] == {"tensorflow": ["2.4"]}


def test_entry_of_passing_test_is_reported_as_obsolete(outputs):
    assert [entry["id"] for entry in outputs.response_without_reason["needless"]] == ["fixed_test"]


@pytest.mark.parametrize(
    "signature_id",
    [
        "shared-library",
        "libdevice-directory",
        "numpy-abi",
        "process-limit",
        "python-package",
        "protobuf-copy",  # matches only the stack trace below the crash
    ],
)
def test_defect_is_reported_with_its_failure_signature(outputs, signature_id):
    groups = outputs.response_without_reason["groups"]
    assert signature_id in {group["diagnosis"]["kind"] for group in groups if group["diagnosis"]}


def test_accept_with_reason_excludes_unknown_failures(outputs):
    added_entries = get_added_entries(outputs.response_with_reason)
    assert set(added_entries) == {"unknown_test", "address_test", "fixture_test", "partly_excluded_test"}


def test_only_defects_and_overridden_exclusion_fail_after_triage(outputs):
    failed_names = {name for name, result in outputs.rerun_results.items() if result.outcome is Outcome.FAILED}
    assert failed_names == {*DEFECTS, "overridden_test"}


def test_flaky_entry_added_by_triage_enables_retries(outputs):
    assert outputs.rerun_results["port_test"].status is Status.FLAKY


def test_triage_applies_current_exclusions_instead_of_stored_ones(outputs):
    assert "unknown_test" in outputs.output_without_exclusions
