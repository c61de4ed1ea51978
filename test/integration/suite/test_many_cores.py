"""Triage reruns persistent failures on fewer cores. The thresholds are lowered to suit a node with two cores."""

import contextlib
import io
import json
import os

import fakes
import pytest
from sites import make_unittest_source

from ebtf.cli import main
from ebtf.host import limits
from ebtf.suite import triage

pytestmark = [
    pytest.mark.xdist_group("many-cores"),
    pytest.mark.skipif(limits.get_core_count() < 2, reason="requires two cores"),
]


@pytest.fixture(scope="module")
def groups_by_test(tmp_path_factory):
    """The JSON objects of the failure groups of `ebtf triage`, by test name."""
    root = tmp_path_factory.mktemp("many-cores")
    installation = fakes.FakeInstallation(root)
    comparison_source = make_unittest_source(only="self.assertEqual(len(os.sched_getaffinity(0)), 1)")
    installation.add_test("prefetch_test", comparison_source)
    installation.tests[0].label = triage.DATA_SERVICE_TESTS.replace("/...", ":prefetch_test")
    installation.add_test("race_test", comparison_source)
    installation.add_test("broken_test", make_unittest_source(only="raise KeyError('missing')"))
    installation.save_suite(use_fork_server=False)
    installation.run_tests()
    original_cores = os.sched_getaffinity(0)
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.redirect_stdout(io.StringIO()) as stdout:
        monkeypatch.setattr(triage, "MANY_CORES", 1)
        monkeypatch.setattr(triage, "FEW_CORES", 1)
        monkeypatch.setenv("EBTF_EXCLUSIONS", str(root / "exclusions"))
        main(["triage", str(installation.output_directory), "--tries=1", "--json", f"--output={root}/reruns"])
    assert os.sched_getaffinity(0) == original_cores
    groups = json.loads(stdout.getvalue())["groups"]
    return {label.rpartition(":")[2]: group for group in groups for label, _ in group["records"]}


def test_data_service_test_gets_entry_for_many_cores(groups_by_test):
    group = groups_by_test["prefetch_test"]
    assert (group["kind"], group["decision"]) == (triage.FAILS_ON_MANY_CORES, triage.NEEDS_REASON)
    assert "passes on 1, so the core count decides" in group["advice"]
    assert [entry["when"]["cores"] for entry in group["entries"]] == [[">1"]]


def test_other_comparison_gets_no_entry(groups_by_test):
    group = groups_by_test["race_test"]
    assert (group["kind"], group["decision"], group["entries"]) == (triage.FAILS_ON_MANY_CORES, triage.REFUSED, [])


def test_failure_on_few_cores_is_not_attributed_to_core_count(groups_by_test):
    group = groups_by_test["broken_test"]
    assert (group["kind"], group["advice"]) == (triage.ALWAYS_FAILS, "It also fails on 1 cores.")
