"""The examples that verify a site's modules regularly: the ReFrame test, and the script for cron and Slurm."""

import json
import os
import sys

import pytest
import support
from module_site import ModuleSite

from ebtf.core.results import RunResults

NIGHTLY_SCRIPT = support.REPO / "examples/verify-nightly"
REFRAME_PARTITION = {"name": "login", "scheduler": "local", "launcher": "local", "environs": ["builtin"]}
REFRAME_SYSTEM = {"name": "site", "hostnames": [".*"], "modules_system": "lmod", "partitions": [REFRAME_PARTITION]}


@pytest.fixture
def site(tmp_path):
    site = ModuleSite(tmp_path)
    site.install("sound")
    site.env |= {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "HOME": tmp_path}
    return site


def test_reframe_passes_sound_module_and_fails_broken_one(site):
    site.install("broken", checks="pass fail")
    (site.root / "settings.json").write_text(json.dumps({"systems": [REFRAME_SYSTEM]}))
    options = ["--config-file=settings.json", "--report-file=report.json", "--run"]
    checkpath = f"--checkpath={support.REPO}/examples/reframe/tensorflow_modules.py"
    result = support.run_offline("reframe", checkpath, *options, env=site.env, cwd=site.root)
    assert result.returncode == 1, result.stdout + result.stderr
    cases = json.loads((site.root / "report.json").read_text())["runs"][0]["testcases"]
    assert {case["display_name"].rpartition("-")[2]: case["result"] for case in cases} == {
        "sound": "pass",
        "broken": "fail",
    }, result.stdout
    assert "failed: //verify/fake:1-fail" in result.stdout


def test_nightly_script_prints_only_after_a_change(site):
    def run_script():
        result = support.run_offline(NIGHTLY_SCRIPT, site.root / "nightly", env=site.env)
        return result.returncode, result.stdout + result.stderr

    assert run_script() == (0, "")
    assert run_script() == (0, "")
    site.install("sound", checks="pass fail")
    exit_code, output = run_script()
    assert exit_code == 1
    assert "newly failing: //verify/fake:1-fail" in output
    assert "previously passed" in (site.root / "nightly/latest/report.html").read_text()


@pytest.mark.system
def test_nightly_script_on_slurm_fails_for_rejected_job_and_reports_the_other(site):
    cluster = [support.REPO / "test/integration/suite/cluster.sh", site.root / "slurm"]
    node_types = ["--nodelist=left --time=10", "--partition=none"]
    result = support.run_offline(*cluster, NIGHTLY_SCRIPT, site.root / "nightly", *node_types, env=site.env)
    assert result.returncode == 1
    assert "Job 2 (--partition=none) did not finish" in result.stdout
    assert RunResults.load(site.root / "nightly/latest/1/TensorFlow-2.4.0-sound").verdict.passed
