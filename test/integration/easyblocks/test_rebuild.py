"""Users keep the old installation until a new one has passed, and --module-only finishes what was tested."""

import os
import platform
import shutil
import signal
import stat
import subprocess
from types import SimpleNamespace

import fakes
import pytest
import support
from sites import STANDALONE_EASYCONFIG, Site, make_unittest_source

from ebtf.core.records import Status

GROUP = "users"
# Root without capabilities, in the maintainers' group.
MAINTAINER = ("setpriv", f"--regid={GROUP}", "--clear-groups", "--bounding-set=-all", "--inh-caps=-all")
MAINTAINER += ("env", "TAR_OPTIONS=--no-same-owner")
PACKAGE_INIT = "tensorflow/__init__.py"


def create_site(root, **options):
    site = Site(root, **options)
    site.set_parameters(test_targets=["//tensorflow/python:all"])
    site.append_to_source(PACKAGE_INIT, "edition = 1\n")
    return site


def snapshot_files(site):
    files = [*site.prefix.parent.rglob("*"), *(site.root / "modules").rglob("*")]
    return {file: (file.lstat().st_mtime_ns, file.lstat().st_mode) for file in files if not file.is_dir()}


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """Take one site through interrupted and failed rebuilds, and return what users saw after each step."""
    site = create_site(tmp_path_factory.mktemp("rebuild"))
    observed = SimpleNamespace(site=site)
    site.edit_easyconfig("moduleclass", "postinstallcmds = ['echo %(installdir)s > %(installdir)s/where']\nmoduleclass")
    site.assert_success()
    observed.first_paths = (site.prefix / "where").read_text().strip(), str(site.published_build)

    site.append_to_source(PACKAGE_INIT, "edition = 2\n")
    site.add_test("new_test", make_unittest_source(bad="self.fail()", good="pass"))
    with site.start_eb("--rebuild", until=site.latest_build / "ebtf/suite/files/tensorflow/python/new_test.py") as eb:
        eb.send_signal(signal.SIGSTOP)
        observed.edition_while_suspended = site.evaluate_with_module("tf.edition")
        observed.concurrent_result = site.run_eb("--rebuild", "--ignore-locks")
        eb.send_signal(signal.SIGHUP)
        eb.send_signal(signal.SIGCONT)
        assert eb.wait() == -signal.SIGHUP
    observed.edition_after_sighup = site.evaluate_with_module("tf.edition")

    observed.resumed_sources = site.get_compiled_sources(site.assert_rejected("new_test", "--rebuild"))
    observed.edition_after_failure = site.evaluate_with_module("tf.edition")
    snapshot = snapshot_files(site)
    site.assert_rejected("new_test", "--module-only", "--rebuild")
    observed.unpublished_snapshots = snapshot, snapshot_files(site)

    site.add_exclusion("//tensorflow/python:new_test")
    site.assert_success("--module-only", "--rebuild")
    return observed


@pytest.mark.xdist_group("rebuild")
class TestRebuild:
    def test_postinstallcmds_see_directory_of_published_build(self, rebuilt):
        actual, expected = rebuilt.first_paths
        assert actual == expected
        assert (rebuilt.site.prefix / "where").read_text() == f"{rebuilt.site.published_build}\n"

    def test_module_loads_during_suspended_rebuild(self, rebuilt):
        assert rebuilt.edition_while_suspended == "1"

    def test_concurrent_rebuild_is_rejected(self, rebuilt):
        assert rebuilt.concurrent_result.returncode > 0
        assert "Another eb is installing" in rebuilt.concurrent_result.stdout

    def test_module_loads_after_sighup(self, rebuilt):
        assert rebuilt.edition_after_sighup == "1"

    def test_rebuild_after_sighup_compiles_nothing(self, rebuilt):
        assert rebuilt.resumed_sources == set()

    def test_module_loads_after_failed_rebuild(self, rebuilt):
        assert rebuilt.edition_after_failure == "1"

    def test_rejected_module_only_modifies_no_file(self, rebuilt):
        before, after = rebuilt.unpublished_snapshots
        assert before
        assert after == before

    def test_module_only_with_exclusion_publishes_failed_rebuild(self, rebuilt):
        site = rebuilt.site
        assert site.evaluate_with_module("tf.edition") == "2"
        assert os.listdir(site.prefix.parent) == [site.prefix.name]
        assert site.load_records()["new_test"].status is Status.FAILED
        assert site.run_ebtf("report", site.prefix).returncode == 0

    def test_module_only_without_exclusion_rejects_published_build(self, rebuilt, tmp_path):
        site = rebuilt.site
        snapshot = snapshot_files(site)
        shutil.copy(support.REPO / "examples/exclusions/common.toml", tmp_path)
        site.assert_rejected("overflow_test", "--module-only", "--rebuild", EBTF_EXCLUSIONS="")
        result = site.assert_rejected("Failed (1)", "--module-only", "--rebuild", EBTF_EXCLUSIONS=tmp_path)
        assert "new_test" in result.stdout.partition("Failed (1)")[2]
        assert snapshot_files(site) == snapshot
        assert site.evaluate_with_module("tf.edition") == "2"


@pytest.mark.system
def test_module_only_publishes_read_only_group_installation_only_with_valid_results(tmp_path):
    site = create_site(tmp_path, form=STANDALONE_EASYCONFIG, with_exclusions=False)
    options = ["--read-only-installdir", f"--group={GROUP}"]
    site.assert_rejected("holds no finished installation", "--module-only", "--force")
    site.edit_easyconfig("//tensorflow/python:all", "//tensorflow/python:overflow_test")
    site.assert_rejected("overflow_test", options[0])
    site.launcher = MAINTAINER

    site.run_ebtf("exclusions", "add", "//tensorflow/python:overflow_test", "--reason", "r")
    site.assert_rejected("nothing was tested", "--module-only", *options)
    shutil.copy(support.REPO / "examples/exclusions/common.toml", site.exclusions)
    (file,) = site.prefix.glob(f"lib/*/site-packages/{PACKAGE_INIT}")
    tested = file.read_text()
    file.write_text(tested.replace("= 1", "= 9"))
    site.assert_rejected("Changed since the tests: lib/", "--module-only", "--force", *options)
    assert not site.module_file.exists()

    file.write_text(tested)
    site.assert_success("--module-only", *options)
    files = [site.prefix, *(file for file in site.prefix.rglob("*") if "easybuild" not in file.parts)]
    files.remove(site.published_build.with_suffix(".published"))
    assert {file.group() for file in files if not file.is_symlink()} == {GROUP}
    assert not [file for file in files if file.stat().st_mode & (stat.S_IWUSR | stat.S_IROTH)]

    site.append_to_source(PACKAGE_INIT, "edition = 2\n")
    site.set_parameters(sanity_check_commands=[f"test -e {tmp_path}/sane"])
    site.assert_rejected("Sanity check failed", "--rebuild", *options)
    assert not site.prefix.stat().st_mode & stat.S_IWUSR
    site.assert_rejected("Sanity check failed", "--module-only", "--force", *options)
    assert site.evaluate_with_module("tf.edition") == "1"
    (tmp_path / "sane").touch()
    site.assert_success("--module-only", "--force", *options)
    assert site.evaluate_with_module("tf.edition") == "2"
    assert not site.prefix.stat().st_mode & stat.S_IWUSR
    assert os.listdir(site.prefix.parent) == [site.prefix.name]


@pytest.mark.system
def test_rebuild_replaces_flat_installation_of_other_user_and_preserves_unknown_directory(tmp_path):
    site = create_site(tmp_path)
    plugin_easyconfig = site.easyconfig.read_text()
    site.edit_easyconfig("TensorFlowBundle", "PythonBundle")
    site.assert_success("--group-writable-installdir", "--skip-test-step", CXXFLAGS="-O2")
    site.easyconfig.write_text(plugin_easyconfig)
    unknown_directory = site.layout.get_auxiliary_path("previous")
    fakes.write_file(unknown_directory / "easybuild/log", "")
    site.assert_success("--module-only", "--rebuild")
    assert site.evaluate_with_module("tf.edition") == "1"

    fakes.write_file(site.prefix / ".builds/20260101-000000/of a killed run/file", "")
    fakes.write_file(site.prefix / ".builds/20260101-000000.pending", "")
    shared = [site.prefix.parent, site.module_file.parent]
    subprocess.run(["chown", "-R", f"4321:{GROUP}", *shared], check=True)
    subprocess.run(["chmod", "g+w", *shared, site.prefix / ".builds"], check=True)
    site.launcher = MAINTAINER
    site.append_to_source(PACKAGE_INIT, "edition = 2\n")
    assert "Its owner can" in site.assert_success("--rebuild", "--group-writable-installdir").stdout
    assert site.evaluate_with_module("tf.edition") == "2"
    assert unknown_directory.exists()


@pytest.mark.system
def test_bwrap_rebuilds_do_not_modify_real_prefix(tmp_path):
    site = create_site(tmp_path)
    site.edit_easyconfig("moduleclass", "postinstallcmds = ['echo %(installdir)s > %(installdir)s/where']\nmoduleclass")
    fakes.write_file(site.prefix / "easybuild/log", "")
    before, bwrap_prefix = snapshot_files(site), tmp_path / "bwrap" / site.prefix.relative_to(tmp_path)
    for edition in (2, 3):
        site.append_to_source(PACKAGE_INIT, f"edition = {edition}\n")
        site.assert_success("--rebuild", "--bwrap", "--experimental")
        assert next(bwrap_prefix.glob(f"lib/*/site-packages/{PACKAGE_INIT}")).read_text().endswith(f"= {edition}\n")
    assert (
        bwrap_prefix / "where"
    ).read_text() == f"{site.prefix}/.builds/{(bwrap_prefix / '.builds/current').readlink()}\n"
    assert (snapshot_files(site), list(bwrap_prefix.glob(".*"))) == (before, [bwrap_prefix / ".builds"])


def test_secrets_are_masked_in_logs_and_rejected_in_installed_files(tmp_path):
    site = create_site(tmp_path)
    site.add_test(
        "leaking_test",
        make_unittest_source(leak="self.fail(os.environ['HUB_TOKEN'] + os.environ['https_proxy'])", b="pass"),
    )
    site.run_ebtf("exclusions", "add", "//tensorflow/python:leaking_test", "--expect", "fail", "--reason", "r")
    site.set_parameters(testopts="--test_env=https_proxy=$https_proxy --test_env=HUB_TOKEN=$HUB_TOKEN")
    site.set_parameters(preconfigopts="export TF_MIRROR=$https_proxy && ", prebuildopts="echo $HUB_TOKEN; ")
    site.env.update(https_proxy="http://me:s3cret-word@127.0.0.1:9", HUB_TOKEN="s3cret-0123456789")
    result = site.assert_success("--http-header-fields-urlpat=mirror::Private-Token: s3cret-0123456789")
    assert site.load_records()["leaking_test"].message.startswith("AssertionError: ***http://***@")
    assert list(site.prefix.glob("easybuild/*test_report.md"))
    assert "s3cret" not in result.stdout
    assert not support.find_files_containing("s3cret", site.prefix, site.module_file)

    site.edit_easyconfig("moduleclass", "postinstallcmds = ['env > %(installdir)s/env']\nmoduleclass")
    site.assert_rejected("$HUB_TOKEN in env", "--rebuild", "--skip-test-step")
    assert support.find_files_containing("s3cret", site.prefix.parent) == [site.latest_build.resolve() / "env"]
    assert stat.S_IMODE(site.latest_build.stat().st_mode) == 0o700


@pytest.mark.parametrize("modules_tool", ["Lmod", "EnvironmentModules"])
def test_rebuild_in_hierarchy_does_not_load_published_module(tmp_path, modules_tool):
    site, tree = create_site(tmp_path), tmp_path / "modules/all"
    compiler = "#%Module\nsetenv EBROOTGCCCORE /usr\nsetenv EBVERSIONGCCCORE 12.3.0\n"
    compiler += f"module use {tree}/Compiler/GCCcore/12.3.0\n"
    fakes.write_file(tree / "Core/GCCcore/12.3.0", compiler)
    (tree / "Compiler/GCCcore/12.3.0").mkdir(parents=True)
    site.edit_easyconfig("toolchain = SYSTEM", "toolchain = {'name': 'GCCcore', 'version': '12.3.0'}")
    site.edit_easyconfig("('Bazel', 'demo')", "('Bazel/demo', EXTERNAL_MODULE)")
    for name, version in {"snappy": "demo", "Python": platform.python_version()}.items():
        shutil.copytree(tree / name, tree / "Core" / name)
        header = f"name = '{name}'\nversion = '{version}'\nhomepage = description = ''\ntoolchain = SYSTEM\n"
        (tmp_path / f"{name}-{version}.eb").write_text(f"easyblock = 'Bundle'\n{header}")
    site.edit_easyconfig("VERSION), ('snappy', 'demo')", "VERSION, '', SYSTEM), ('snappy', 'demo', '', SYSTEM)")
    modules = support.get_tool_path("environment-modules/libexec/modulecmd.tcl")
    site.env.update(MODULES_CMD=modules, PATH=f"{modules.parent}:{os.environ['PATH']}")
    options = [f"--modules-tool={modules_tool}", "--module-syntax=Tcl", "--module-naming-scheme=HierarchicalMNS"]
    fakes.write_file(tree / "Compiler/GCCcore/12.3.0/TensorFlow/2.4.0-miniature", "#%Module\nmodule load removed/1\n")
    site.assert_success(*options, f"--robot-paths={tmp_path}:", "--rebuild", "--disable-rpath", "--skip-test-step")


INCOMPATIBLE_HOOK = """
import sys, ebtf.hooks
def parse_hook(ec):
    from easybuild.easyblocks.tensorflow import EB_TensorFlow
    {}
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.modules['jinja2'] = None", "Install Jinja2"),
        ("EB_TensorFlow.get_system_libs = None", "has no EB_TensorFlow.get_system_libs"),
        ("EB_TensorFlow.build_step = lambda self: None", "the build step runs no `bazel build`"),
    ],
)
def test_incompatible_easybuild_is_rejected_before_compilation(tmp_path, change, message):
    site = Site(tmp_path)
    (tmp_path / "hooks.py").write_text(INCOMPATIBLE_HOOK.format(change))
    result = site.assert_rejected(message, "--hooks=hooks.py")
    assert "nothing was compiled" in result.stdout
