"""What the plugin relies on in EasyBuild's easyblock and easyconfigs."""

import json
import sys
from pathlib import Path

import pytest
import support

PRINT_METHOD_SOURCES = """
import inspect, json
from easybuild.tools.options import set_up_configuration
set_up_configuration(args=[], silent=True)
from easybuild.easyblocks.tensorflow import EB_TensorFlow as upstream
from easybuild.framework.easyblock import EasyBlock
from easybuild.tools.package import utilities
members = {**vars(utilities), **vars(EasyBlock), **vars(upstream)}
methods = {name: inspect.getsource(f) for name, f in members.items() if inspect.isfunction(f)}
print(json.dumps([methods, list(upstream.extra_options())]))
"""
# Each method, and what it must still do, in this order.
REQUIRED_SOURCE_FRAGMENTS = {
    "configure_step": [
        "self.setup_build_dirs()",
        "self.cfg['path_filter']",
        "self.verify_system_libs_info()",
        "self.system_libs_info = self.get_system_libs()",
        "self.target_opts = []",
        "self.handle_jemalloc()",
        "self.cfg['preconfigopts'] + './configure '",
    ],
    "setup_build_dirs": ["self.output_user_root_dir ="],
    "build_step": [
        "self.patch_crosstool_files()",
        "self.bazel_opts = [",
        "self.output_user_root_dir",
        "[self.cfg['prebuildopts']]",
        "+ self.target_opts",
        "pip_package:build_pip_package",
        "run_shell_cmd(",
    ],
    "install_step": ["self.installdir"],
    "sanity_check_step": ["if self.cfg['runtest']:", "mnist", "self.test_script"],
    "run_all_steps": ["self.get_steps(", "create_lock(", "self.post_init(", "self.skip_step(", "self.run_step("],
    "check_readiness_step": ["self.remove_module_file("],
    "make_module_step": ["mod_filepath = self.mod_filepath", " write_file(mod_filepath", "self.set_default_module"],
    "package_with_fpm": ["easyblock.installdir,", "module_generator.get_module_filepath(),", "run_shell_cmd(cmdlist"],
}
PLUGIN_EASYBLOCKS = {
    False: ("TensorFlowBundle", "TestedTensorFlow"),
    True: ("TensorFlowWheelBundle", "TensorFlowWheel"),
}
APPLY_HOOK_TO_EASYCONFIGS = """
import glob, json, os, sys
from easybuild.tools.options import set_up_configuration
set_up_configuration(args=["--silence-deprecation-warnings=toolchain,easyconfig"], silent=True)
from easybuild.framework.easyconfig import easyconfig as module
from easybuild.framework.easyconfig.parser import fetch_parameters_from_easyconfig
from ebtf import hooks
from ebtf.core.results import BuildInfo
from ebtf.suite.filters import create_test_filter

module.EasyConfig._finalize_dependencies = lambda self: None  # slow, and irrelevant here
results = {}
for path in glob.glob(os.path.join(sys.prefix, "easybuild/easyconfigs/**/TensorFlow-[0-9]*.eb"), recursive=True):
    ec = module.EasyConfig(path, validate=False)
    hooks.parse_hook(ec)
    options = next((e[2] for e in ec.get_ref("exts_list") if e[0].lower() == "tensorflow"), {})
    tags = {device: options.get(f"test_tag_filters_{device}") for device in ("cpu", "gpu")}
    build = BuildInfo(version=ec["version"], cuda="11")
    test_filter = create_test_filter(build, "3.8", "x86_64", options.get("test_targets"), tags)
    is_preserved = "test_targets" not in options or (
        test_filter.patterns == options["test_targets"] and test_filter.filters["cpu"]["tag"] == tags["cpu"]
    )
    easyblock = fetch_parameters_from_easyconfig(ec.rawtxt, ["easyblock"])[0]
    is_wheel = ".whl" in str(options.get("source_tmpl") or ec.get_ref("sources"))
    results[os.path.basename(path)] = [easyblock, is_wheel, is_preserved]
print(json.dumps(results))
"""


def run_json_script(python, code):
    result = support.run_offline(python, "-c", code)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("oldest", [True, False], ids=["5.0.0", "newest"])
def test_easybuild_source_contains_required_fragments(oldest):
    methods, options = run_json_script(
        support.get_tool_path("easybuild-5.0/bin/python") if oldest else sys.executable, PRINT_METHOD_SOURCES
    )
    for name, fragments in REQUIRED_SOURCE_FRAGMENTS.items():
        remaining_source = methods[name]
        for fragment in fragments:
            assert fragment in remaining_source, f"{name} no longer has, in this order: {fragment}"
            remaining_source = remaining_source.partition(fragment)[2]
    assert {"test_targets", "testopts_gpu", "test_max_parallel", "with_jemalloc", "jvm_max_memory"} <= set(options)


def test_hook_switches_every_easybuild_easyconfig_and_preserves_test_selection():
    results = run_json_script(Path(sys.executable), APPLY_HOOK_TO_EASYCONFIGS)
    assert len(results) > 70
    assert {
        name
        for name, (easyblock, is_wheel, is_preserved) in results.items()
        if easyblock not in PLUGIN_EASYBLOCKS[is_wheel] or not is_preserved
    } == set()
