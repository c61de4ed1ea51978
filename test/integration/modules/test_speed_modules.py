"""`ebtf speed` on a module of a real TensorFlow, which EasyBuild did not write."""

import json

import support
from module_site import ModuleSite


def test_each_module_is_compared_with_its_own_stored_times(tmp_path):
    site = ModuleSite(tmp_path)
    site.install("broken", "module load removed/1")
    site.write_module("TensorFlow/2.4.0-wheel", f"prepend-path PATH {support.get_tool_path('tensorflow-2.4/bin')}")
    site.run_ebtf("speed", "--all", "--short", "--output", "first")
    result = site.run_ebtf("speed", "--all", "--short", "--against", "first", "--json")
    broken_run, run = json.loads(result.stdout)["runs"]
    assert (result.returncode, broken_run["passed"]) == (1, False)
    assert (run["build"]["module"], run["command"]) == ("TensorFlow/2.4.0-wheel", "speed")
    baseline_names = {ratio["against"] for record in run["records"] for ratio in record["details"]["speed"]["ratios"]}
    assert any(name.startswith("2.4.0 on ") for name in baseline_names), baseline_names
