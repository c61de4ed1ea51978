"""The build that an easyconfig of EasyBuild's easyblock describes, if CUDA is not among its dependencies."""

import json
import sys

import pytest
from fakes import write_file
from support import run_offline

EASYCONFIG = """
name = 'TensorFlow'
version = '2.4.1'
homepage = description = 'a test'
toolchain = {'name': '%s', 'version': '2020b'}
sources = ['v2.4.1.tar.gz']
cuda_compute_capabilities = ['7.0']
"""
SCRIPT = """
import json, sys
from pathlib import Path
from ebtf.core.modules import LoadedModule
from ebtf.easybuild.installed import read_installed_easyconfig

prefix = Path(sys.argv[1])
variables = {"EBROOTTENSORFLOW": str(prefix), "EBVERSIONCUDA": "11.1.1"}
module = LoadedModule(
    name="TensorFlow/2.4.1", base_environment={}, environment=variables, variables=variables, easyconfig=prefix / "a.eb"
)
with read_installed_easyconfig(module, [], with_source=False) as content:
    print(json.dumps([content.build.cuda, content.build.capabilities]))
"""
CUDA_LOG = """
Environment variable CC_OPT_FLAGS set to -O2 (previously undefined)
Environment variable TF_CUDA_COMPUTE_CAPABILITIES set to 8.0,8.6 (previously undefined)
Environment variable TF_NEED_CUDA set to 1 (previously undefined)
"""


@pytest.mark.parametrize(
    ("toolchain", "log_text", "expected"),
    [("fosscuda", "", ["11.1.1", ["7.0"]]), ("foss", CUDA_LOG, ["11.1.1", ["8.0", "8.6"]]), ("foss", "", ["", []])],
    ids=["toolchain", "log", "unrelated module"],
)
def test_loaded_cuda_module_is_expected_if_toolchain_or_log_has_it(tmp_path, toolchain, log_text, expected):
    write_file(tmp_path / "a.eb", EASYCONFIG % toolchain)
    write_file(tmp_path / "easybuild/easybuild-TensorFlow-2.4.1-1.log", log_text)
    process = run_offline(sys.executable, "-c", SCRIPT, tmp_path, env={"EASYBUILD_PREFIX": tmp_path})
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == expected
