"""Testing a TensorFlow that the plugin did not compile: one from EasyBuild's easyblock, and a prebuilt wheel."""

import json
import subprocess
import sys

import fakes
import pytest
from sites import ORDINARY_USER, Site, make_unittest_source

from ebtf.core.records import Status
from ebtf.core.results import RunResults

PATCH = "--- a/tensorflow/python/overflow_test.py\n+++ b/tensorflow/python/overflow_test.py\n@@ -0,0 +1 @@\n+1 / 0\n"
WHEEL_EASYCONFIG = """
easyblock = 'PythonBundle'
name = 'TensorFlow'
version = '2.4.0'
versionsuffix = '-miniature'
homepage = description = 'a wheel'
toolchain = SYSTEM
builddependencies = [('Bazel', 'demo')]
dependencies = [('Python', SYS_PYTHON_VERSION)]
sanity_pip_check = False
test_source = 'miniature.tar.gz'
exts_list = [(name, version, {'easyblock': 'PythonPackage', 'source_tmpl': 'tensorflow-2.4.0-py3-none-any.whl'})]
"""


@pytest.fixture(scope="module")
def existing_site(tmp_path_factory):
    """A read-only installation by EasyBuild's easyblock, whose easyconfig then got a patch and test parameters."""
    tmp_path = tmp_path_factory.mktemp("existing")
    site = Site(tmp_path, with_exclusions=False)
    site.use_easybuild_easyblock()
    site.edit_easyconfig("        'verify_installation': False,  # it has no real ops\n", "")
    site.assert_success("--skip-test-step", CXXFLAGS="-O2 -msse4.1")
    (site.prefix / "easybuild/a.patch").write_text(PATCH)  # in neither the source path nor the robot path
    site.set_parameters(patches=["a.patch"], test_targets=["//tensorflow/...", "-//tensorflow/python:excluded_test"])
    site.set_parameters(test_tag_filters_cpu="-gpu", testopts="--test_env=X=1")
    site.edit_easyconfig(
        "moduleclass", "buildininstalldir = True\nmoduleclass"
    )  # which must not unpack into the installation
    site.add_test("excluded_test", "raise SystemExit(1)")
    site.append_to_source("WORKSPACE", 'load("@far//:away.bzl", "download")\ndownload()\n')
    site.append_to_source(
        "tensorflow/python/BUILD", 'load("@far//:defs.bzl", "if_far", "far_py_test")\nfar_py_test(name = "f")\n'
    )
    site.add_test("env_test", make_unittest_source(only="assert os.environ['X'] == '1'"), deps=["@far//:package"])
    site.create_source_archive()
    subprocess.run(["chmod", "-R", "a-w", site.prefix.parent, tmp_path / "sources"], check=True)
    site.launcher = ORDINARY_USER
    return site


@pytest.mark.xdist_group("existing")
def test_easyconfig_option_tests_module_of_easybuild_easyblock(existing_site):
    site = existing_site
    result = site.run_ebtf("test", "--easyconfig", site.easyconfig, "--output", "run")
    assert result.returncode == 1, result.stderr
    records = fakes.load_results_by_name(site.root / "run")
    assert {name: record.status for name, record in records.items()} == {
        "math_ops_test": Status.PASSED,
        "env_test": Status.PASSED,
        "overflow_test": Status.FAILED,
        "excluded_test": Status.SKIPPED,
    }
    assert "ZeroDivisionError" in records["overflow_test"].message
    assert "external repository defines them: //tensorflow/python:f" in result.stdout
    assert "excluded_test\tcpu\tsmall\tinstalled\tskip" in site.run_ebtf("test", "run", "--list").stdout
    assert "overflow_test" in site.run_ebtf("triage", "run", "--tries", "0").stdout


@pytest.mark.xdist_group("existing")
def test_easyconfig_option_audits_module_of_easybuild_easyblock(existing_site):
    site = existing_site
    audit = json.loads(site.run_ebtf("verify", "--easyconfig", site.easyconfig, "--json").stdout)
    assert audit["build"]["system_libs"] == ["snappy"]
    assert audit["build"]["instructions"] == ["SSE4.1"]
    assert audit["build"]["location"].startswith(str(site.prefix))


@pytest.mark.xdist_group("existing")
def test_module_name_selects_tests_of_easyconfig_in_prefix(existing_site):
    result = existing_site.run_ebtf("test", "TensorFlow/2.4.0-miniature", "//tensorflow/python:math_ops_test", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["build"]["module"], report["counts"]["passed"]) == ("TensorFlow/2.4.0-miniature", 1)


def write_wrong_checksum(site, directory):
    """Return a copy of the easyconfig of `site` in `directory`, in which the source has a wrong checksum."""
    text = site.easyconfig.read_text().replace("'patches':", f"'checksums': ['{'0' * 64}'], 'patches':")
    fakes.write_file(directory / site.easyconfig.name, text)
    return directory / site.easyconfig.name


@pytest.mark.xdist_group("existing")
def test_wrong_checksum_is_reported_with_path(existing_site, tmp_path):
    easyconfig = write_wrong_checksum(existing_site, tmp_path)
    result = existing_site.run_ebtf("test", "--easyconfig", easyconfig, "--list")
    assert result.returncode == 2
    assert f"{existing_site.root}/sources/miniature.tar.gz does not match its checksum" in result.stderr


@pytest.mark.xdist_group("existing")
def test_missing_bazel_is_reported_before_source_is_read(existing_site, tmp_path):
    easyconfig = write_wrong_checksum(existing_site, tmp_path)
    result = existing_site.run_ebtf("test", "--easyconfig", easyconfig, "--list", "--bazel=/absent/bazel")
    assert result.returncode == 2
    assert "Cannot find the program /absent/bazel" in result.stderr


def test_hook_validates_wheel_and_lists_results_in_test_report(tmp_path):
    site = Site(tmp_path, with_exclusions=False)
    site.easyconfig.write_text(WHEEL_EASYCONFIG)
    project = tmp_path / "project"
    fakes.write_file(project / "tensorflow/__init__.py", fakes.TENSORFLOW.replace("True", "False"))
    fakes.write_file(project / "setup.py", "import setuptools\nsetuptools.setup(name='tensorflow', version='2.4.0')")
    fakes.write_file(project / "tensorflow/python/__init__.py", "")
    fakes.write_file(project / "tensorflow/python/math_ops.py", "def add(a, b):\n    return a + b\n")
    build = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-index", project]
    subprocess.run(build, cwd=tmp_path / "sources", check=True, capture_output=True)
    hook = site.get_hook_option()

    site.assert_rejected("overflow_test", hook, "--dump-test-report=report.md")
    assert not site.module_file.exists()
    assert site.load_records()["math_ops_test"].status is Status.PASSED
    assert site.load_records()["import"].status is Status.FAILED
    assert RunResults.load(site.prefix).build.module == "TensorFlow/2.4.0-miniature"
    failed = (tmp_path / "report.md").read_text().partition("Failed (")[2]
    assert "//tensorflow/python:overflow_test (cpu) failed: AssertionError: OverflowError not raised" in failed

    site.run_ebtf("exclusions", "add", "//verify/...", "--reason", "It has no ops.")
    site.run_ebtf("exclusions", "add", "//tensorflow/python:overflow_test", "--expect", "fail", "--reason", "No limit.")
    site.assert_success(hook, "--module-only")
    (report,) = site.prefix.glob("easybuild/*test_report.md")
    assert "overflow_test (cpu) expected failure: [overflow_test] No limit." in report.read_text()
