"""The lines that we add to a module, under the real modules tools."""

import os

import pytest
import support

from ebtf.core.environment import get_module_variables
from ebtf.core.installation import Installation
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.publish import modulefile
from ebtf.util.files import save_json


@pytest.mark.parametrize(("syntax", "name", "header"), [("Lua", "1.lua", ""), ("Tcl", "1", "#%Module\n")])
def test_module_settings_preserve_user_values_and_unload(tmp_path, syntax, name, header):
    settings = {"flags": {"XLA_FLAGS": "--a=/x"}, "defaults": {"DARSHAN_A": "/a b/[x]/$y", "DARSHAN_B": "ours"}}
    save_json(tmp_path / "ebtf/module.json", 1, settings)
    (tmp_path / "tf").mkdir()
    (tmp_path / "tf" / name).write_text(header + modulefile.render_module_settings(tmp_path, syntax))
    program = os.environ["LMOD_CMD"] if syntax == "Lua" else support.get_tool_path("environment-modules/bin/modulecmd")
    script = 'for verb in load unload; do eval "$("$0" bash $verb tf/1)"; echo "$XLA_FLAGS|$DARSHAN_A|$DARSHAN_B"; done'
    result = support.run_offline(
        "bash", "-c", script, program, env={"MODULEPATH": tmp_path, "XLA_FLAGS": "--b", "DARSHAN_B": "mine"}
    )
    assert result.stdout.splitlines() == ["--a=/x --b|/a b/[x]/$y|mine", "--b||mine"]


@pytest.mark.parametrize(("version", "needed"), [("2.15.1", False), ("2.18.1", True)])
def test_module_sets_libdevice_path_from_2_18(tmp_path, version, needed):
    installation = Installation(tmp_path, BuildInfo(version, cuda="12.6"), {"EBROOTCUDA": "/cuda"})
    modulefile.save_module_settings(installation, RunResults(installation.build, Node.detect()))
    assert ("--xla_gpu_cuda_data_dir=/cuda" in modulefile.render_module_settings(tmp_path, "Lua")) is needed


def test_only_module_variables_are_stored():
    before = {
        "PATH": "/home/me/bin:/sw/Python/bin",
        "https_proxy": "http://me:secret@proxy",
        "EBROOTPYTHON": "/sw/Python",
    }
    after = {**before, "PATH": "/sw/tf/bin:" + before["PATH"], "LOADEDMODULES": "tf"}
    assert get_module_variables(before, after) == {"PATH": "/sw/tf/bin:/sw/Python/bin", "EBROOTPYTHON": "/sw/Python"}


def test_module_variables_omit_loaded_easybuild_module():
    before = {"EBROOTEASYBUILD": "/sw/eb", "PYTHONPATH": "/sw/eb/lib"}
    after = {**before, "PYTHONPATH": "/sw/tf/lib:/sw/eb/lib"}
    assert get_module_variables(before, after) == {"PYTHONPATH": "/sw/tf/lib"}


def test_moved_installation_uses_its_new_paths(tmp_path):
    old, new = tmp_path / "tf", tmp_path / "moved"
    Installation(old, BuildInfo("2.4.0", location=f"{old}/lib"), {"PYTHONPATH": f"{old}/lib:{old}-extra/lib"}).save()
    moved = Installation.load(old.rename(new))
    assert (moved.build.location, moved.variables["PYTHONPATH"]) == (f"{new}/lib", f"{new}/lib:{old}-extra/lib")
