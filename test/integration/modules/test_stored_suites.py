"""`ebtf test` on modules that have a stored test suite."""

import json

import fakes
from module_site import ModuleSite
from sites import make_unittest_source


def test_stored_suite_runs_in_current_module_environment_after_broken_module(tmp_path):
    site = ModuleSite(tmp_path)
    site.install("broken", "module load removed/1")
    installation = fakes.FakeInstallation(tmp_path / "fake")
    installation.add_test("env_test", make_unittest_source(only="assert os.environ['ADDED_LATER'] == '1'"))
    installation.save_suite(use_fork_server=False)
    site.write_module(
        "TensorFlow/2.4.0-stored",
        "module load Python/3.14.0",
        f"setenv EBROOTTENSORFLOW {installation.prefix}",
        f"prepend-path PYTHONPATH {installation.prefix}/lib",
        "setenv ADDED_LATER 1",
    )
    result = site.run_ebtf("test", "--all", "--json")
    runs = json.loads(result.stdout)["runs"]
    assert result.returncode == 1
    assert [(run["build"]["module"], run["passed"], run["records"][0]["label"]) for run in runs] == [
        ("TensorFlow/2.4.0-broken", False, "//verify:module"),
        ("TensorFlow/2.4.0-stored", True, "//tensorflow/python:env_test"),
    ]
