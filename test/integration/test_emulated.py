"""Node detection on Arm and POWER, under QEMU with the /proc/cpuinfo of a real node."""

import json
import shutil
from pathlib import Path

import archspec
import pytest
import support

DETECTION_SCRIPT = """
import json, sys
from ebtf.core.results import BuildInfo
from ebtf.exclusions import Policy
from ebtf.host.node import Node
from ebtf.suite.filters import create_test_filter
node = Node.detect()
architectures = {entry.arch for entry in Policy.load(BuildInfo(sys.argv[1]), node).entries}
test_filter = create_test_filter(BuildInfo("2.13.0"), "3.11", node.arch, tag_filters={"cpu": "-gpu"})
print(json.dumps([node.arch, node.microarchitecture, sorted(architectures), test_filter.filters["cpu"]["tag"]]))
"""


@pytest.mark.parametrize(
    ("arch", "cpuinfo_name", "expected_cpu", "tensorflow_version"),
    [
        ("aarch64", "linux-amazon-neoverse_n1", "neoverse_n1", "2.18.1"),
        ("ppc64le", "linux-rhel8-power9", "power9le", "2.4.0"),
    ],
)
@pytest.mark.system
def test_emulated_node_gets_exclusions_and_tags_of_its_architecture(
    arch, cpuinfo_name, expected_cpu, tensorflow_version
):
    site_packages = Path(archspec.__file__).parents[1]
    proc_directory = support.get_tool_path(f"{arch}/root/proc")
    shutil.copy(site_packages / "archspec/json/tests/targets" / cpuinfo_name, proc_directory / "cpuinfo")
    python = support.get_tool_path(f"{arch}/python")
    env = {"PYTHONPATH": f"{support.REPO}:{site_packages}"}
    result = support.run_offline(python, "-Bc", DETECTION_SCRIPT, tensorflow_version, env=env, cwd="/")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [arch, expected_cpu, sorted([arch, "common"]), f"-gpu,-no_{arch}"]
