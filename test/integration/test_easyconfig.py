"""The shipped easyconfig, with real eb. The test of --robot needs the package easybuild-easyconfigs-archive."""

import re
import runpy
import sys

import pytest
from support import REPO, run_offline

NAME = "TensorFlow-2.4.0-fosscuda.eb"
ROBOT = ["--robot", "--consider-archived-easyconfigs"]
# Prints `ok`, `missing` or `differs`, then the name, for each patch of the easyconfigs that are its arguments.
PATCHES = """
import sys
from easybuild.framework.easyblock import EasyBlock
from easybuild.framework.easyconfig.easyconfig import EasyConfig
from easybuild.tools.filetools import create_patch_info, verify_checksum
from easybuild.tools.options import set_up_configuration

set_up_configuration(["--robot", "--consider-archived-easyconfigs"], silent=True)
for path in sys.argv[1:]:
    block = EasyBlock(EasyConfig(path))
    with block.cfg.allow_unresolved_templates():
        parts = [(block.cfg["patches"], block.cfg["checksums"], len(block.cfg["sources"]), False)]
        options = [extension[2] for extension in block.cfg["exts_list"] if len(extension) == 3]
    parts += [(option.get("patches", []), option.get("checksums", []), 1, True) for option in options]
    for patches, checksums, first, extension in parts:
        for index, patch in enumerate(map(create_patch_info, patches), first):
            name = patch["name"]
            found = block.obtain_file(
                name, extension=extension, alt_location=patch.get("alt_location"), no_download=True, warning_only=True
            )
            good = found and verify_checksum(found, block.get_checksum_for(checksums, filename=name, index=index))
            print("PATCH", "ok" if good else "differs" if found else "missing", name)
"""


@pytest.fixture
def site(tmp_path):
    return {
        "EASYBUILD_PREFIX": tmp_path,
        "EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES": 1,
        "EASYBUILD_OUTPUT_STYLE": "basic",
        "MODULEPATH": "",
    }


def assert_success(*command, env):
    result = run_offline(*command, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make_module(prefix, name):
    file = prefix / "modules/all" / f"{name}.lua"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'setenv("EBROOT{name.split("/")[0].upper()}", "{prefix}")\n')


def test_robot_resolves_dependencies_and_finds_patches(site):
    graph = re.findall(r"^ \* \[ \] (\S+)", assert_success("eb", NAME, *ROBOT, "--dry-run", env=site), re.MULTILINE)
    assert len(graph) > 80
    assert graph[-1].endswith(NAME)

    patches = re.findall(
        r"^PATCH (\w+) (.*)", assert_success(sys.executable, "-c", PATCHES, *graph, env=site), re.MULTILINE
    )
    assert [patch for patch in patches if patch[0] != "ok"] == []
    ours = [*REPO.glob("patches/*.patch"), *REPO.glob("easyconfigs/archive/*.patch")]
    assert {("ok", path.name) for path in ours} < set(patches)


def test_installed_dependencies_need_no_archive(site, tmp_path):
    settings = runpy.run_path(str(REPO / "easyconfigs" / NAME))
    make_module(tmp_path, "fosscuda/2019b")
    for name, version, suffix, toolchain in settings["builddependencies"] + settings["dependencies"]:
        make_module(tmp_path, f"{name}/{version}-{'-'.join(toolchain)}{suffix}")
    output = assert_success("eb", NAME, "--missing-modules", env=site)
    assert "1 out of " in output
    assert "TensorFlow/2.4.0-fosscuda-2019b-Python-3.7.4" in output


def test_java_wrapper_loads_java_8(site, tmp_path):
    make_module(tmp_path, "Java/8.452")
    assert_success("eb", REPO / "easyconfigs/archive/Java-1.8.eb", env=site)
    loaded = assert_success("lmod", "bash", "load", "Java/1.8", env={"MODULEPATH": tmp_path / "modules/all"})
    assert "LOADEDMODULES=Java/8.452" in loaded
