"""EasyBuild's options and the parameters of its TensorFlow easyblock, under real eb."""

import json
import os
import shutil

import pytest
from sites import ORDINARY_USER, STANDALONE_EASYCONFIG, Site

from ebtf.core.results import RunResults


@pytest.mark.xdist_group("skip-test-step")
class TestSkipTestStep:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        site = Site(tmp_path_factory.mktemp("skip-test-step"), form=STANDALONE_EASYCONFIG, with_exclusions=False)
        script = "import urllib.request\nurllib.request.urlopen('http://127.0.0.1:9/mnist')\n"
        (site.root / "mnist.py").write_text(script)
        site.set_parameters(test_script="mnist.py")
        site.env["EBTF_CACHE"] = site.root / "cache"
        site.first_result = site.assert_success("--skip-test-step")
        site.first_log = site.read_log(site.first_result)
        return site

    def test_installation_is_reported_as_untested(self, site):
        assert "tests did not run, as the test step is skipped" in site.first_result.stdout
        assert not RunResults.load(site.prefix).verdict.passed

    def test_script_without_network_access_is_a_warning(self, site):
        assert "mnist.py did not run: it cannot download its data" in site.first_result.stdout

    def test_sanity_check_only_passes(self, site):
        site.assert_success("--sanity-check-only")

    def test_rebuild_uses_shared_cache(self, site):
        result = site.assert_success("--skip-test-step", "--rebuild")
        assert "cache hit" not in site.first_log
        assert "cache hit" in site.read_log(result)

    def test_other_user_with_other_paths_compiles_only_patched_source(self, site, tmp_path):
        other = Site(tmp_path, form=STANDALONE_EASYCONFIG)
        other.launcher = ORDINARY_USER
        other.write_module("snappy", "1", site.snappy, CPATH="include", LIBRARY_PATH="lib")
        other.append_to_source("tensorflow/core/arithmetic.cc", 'extern "C" int x() { return 5; }')
        env = {"EBTF_CACHE": site.env["EBTF_CACHE"], "HOME": tmp_path, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        assert "object hits: 1, misses: 1;" in other.assert_success("--skip-test-step", **env).stdout
        assert other.evaluate_expression("tf.kernels.x(), tf.kernels.snappy_header()") == "5 1"


def test_path_filter_removes_paths_that_match_any_pattern(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    site.set_parameters(path_filter=["first", "second"], preconfigopts=f"echo $CPATH > {tmp_path}/cpath; exit 1; ")
    site.assert_rejected("./configure failed", CPATH="/first/include:/other/include:/second/include")
    assert (tmp_path / "cpath").read_text() == f"{site.snappy}/include:/other/include\n"


def test_cplus_include_path_is_moved_to_cpath(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    site.set_parameters(preconfigopts=f"echo $CPATH ${{CPLUS_INCLUDE_PATH-unset}} > {tmp_path}/paths; exit 1; ")
    site.assert_rejected("./configure failed", CPLUS_INCLUDE_PATH="/protobuf/include")
    assert (tmp_path / "paths").read_text() == f"{site.snappy}/include:/protobuf/include unset\n"


def test_check_accepts_valid_easyconfig_and_creates_no_prefix(tmp_path):
    site = Site(tmp_path)
    result = site.run_ebtf("check", site.easyconfig)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not site.prefix.parent.exists()


def test_check_reports_all_findings_at_once(tmp_path):
    site = Site(tmp_path)
    site.set_parameters(with_jemalloc=True, test_targts=[])
    site.edit_easyconfig("builddependencies = [('Bazel', 'demo')]", "")
    (site.exclusions / "x86-65.toml").write_text("format = 1\n")
    result = site.run_ebtf("check", "--json", site.easyconfig)
    assert result.returncode == 1
    check_names = {finding["check"] for finding in json.loads(result.stdout)["findings"]}
    assert {"jemalloc", "exclusions", "easyconfig"} <= check_names
    assert "No Bazel module" in result.stdout
    assert not site.prefix.parent.exists()


def test_check_examines_every_easyconfig(tmp_path):
    site = Site(tmp_path)
    valid_easyconfig = site.easyconfig.copy(tmp_path / "valid.eb")
    site.set_parameters(with_jemalloc=True)
    result = site.run_ebtf("check", valid_easyconfig, "absent.eb", "--json", site.easyconfig)
    assert result.returncode == 2, result.stderr
    valid, absent, invalid = json.loads(result.stdout)
    assert (valid["easyconfig"], valid["passed"]) == (str(valid_easyconfig), True)
    assert "absent.eb" in absent["error"]
    assert (invalid["easyconfig"], invalid["passed"]) == (str(site.easyconfig), False)


def test_clang_flag_is_rejected_before_compilation_only_if_wheel_uses_it(tmp_path):
    site = Site(tmp_path)
    site.append_to_source("tensorflow/core/BUILD", 'cc_library(name = "unused", copts = ["-Wthread-safety"])\n')
    edit = """s/name = "kernel_sources",/& copts = ["-fno-experimental-sanitize-metadata=all"],/"""
    site.set_parameters(prebuildopts=f"sed -i '{edit}' tensorflow/core/BUILD && ", test_targets=[])
    result = site.assert_rejected("tensorflow/core/BUILD contains the flag -fno-experimental-sanitize-metadata=all")
    assert "-Wthread-safety" not in result.stdout.partition("Nothing has been compiled yet")[2]
    assert not site.has_compiled_objects()


def test_check_rejects_try_options(tmp_path):
    site = Site(tmp_path)
    result = site.run_ebtf("check", site.easyconfig, "--try-software-version=2.5.0")
    assert result.returncode == 2
    assert "--try-software-version=2.5.0 is not supported" in result.stderr


def test_dry_run_prints_commands_and_creates_no_prefix(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    result = site.assert_success("-x")
    for text in ("./configure", "pip_package:build_pip_package", "bazel test", "miniature-truncates-large-arguments"):
        assert text in result.stdout
    assert not site.prefix.parent.exists()


@pytest.mark.xdist_group("linked-prefix")
class TestPrefixThatIsSymbolicLink:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        site = Site(tmp_path_factory.mktemp("linked-prefix"))
        site.set_parameters(test_targets=["//tensorflow/python:math_ops_test"])
        (site.root / "elsewhere/easybuild").mkdir(parents=True)
        site.prefix.parent.mkdir(parents=True)
        site.prefix.symlink_to(site.root / "elsewhere")
        site.assert_success()
        return site

    def test_installation_preserves_link(self, site):
        assert site.prefix.is_symlink()

    def test_skip_does_not_publish_failed_extension(self, site):
        shutil.rmtree(next(site.prefix.glob("lib/*/site-packages/tensorflow")))
        site.append_to_source("tensorflow/python/math_ops.py", "raise ImportError('damaged')\n")
        site.assert_rejected("damaged", "--skip", "--rebuild")
        assert not list(site.prefix.glob("lib/*/site-packages/tensorflow"))
        assert site.module_file.exists()


def test_inject_checksums_through_hook_does_not_write_plugin_easyblock(tmp_path):
    site = Site(tmp_path)
    site.use_easybuild_easyblock()
    site.assert_success(site.get_hook_option(), "--inject-checksums", "--force")
    assert "'checksums'" in site.easyconfig.read_text()
    assert "TestedTensorFlow" not in site.easyconfig.read_text()
