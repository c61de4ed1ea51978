"""Packages that only tests need are supplied, or named before the run. Real Bazel, fake TensorFlow."""

import sys
import venv
from dataclasses import replace
from types import SimpleNamespace

import fakes
import pytest
from sites import make_unittest_source

from ebtf.core.installation import Installation
from ebtf.core.records import Outcome, Status

pytestmark = pytest.mark.xdist_group("test-dependencies")

WHEEL_METADATA = """Name: tensorflow_cpu
Version: 2.4.0
Requires-Dist: absl-py (>=1.0)
Requires-Dist: only-for-tests ; extra == 'all'
"""


@pytest.fixture(scope="module")
def dependency_run(tmp_path_factory):
    """A run against an installation whose Python has no packages."""
    root = tmp_path_factory.mktemp("dependencies")
    venv.create(root / "venv", symlinks=True)
    fake = fakes.FakeInstallation(root)
    fakes.write_file(fake.prefix / "lib/tensorflow_cpu-2.4.0.dist-info/METADATA", WHEEL_METADATA)
    passing_source = make_unittest_source(only="pass")
    fake.add_test("port_test", make_unittest_source(only="import portpicker\nassert portpicker.pick_unused_port()"))
    fake.add_test("optional_test", f"try:\n    import only_for_tests\nexcept ImportError:\n    pass\n{passing_source}")
    fake.add_test("unavailable_test", f"import only_for_tests.codec\n{passing_source}")
    fake.add_test("requirement_test", f"from absl import flags\n{passing_source}")
    fake.save_suite(use_fork_server=False)
    installation = Installation.load(fake.prefix)
    assert installation.build.python == sys.executable
    replace(installation, build=replace(installation.build, python=str(root / "venv/bin/python"))).save()
    result, records = fake.run_tests()
    return SimpleNamespace(stderr=result.stderr, records=records)


def test_portpicker_is_supplied(dependency_run):
    assert dependency_run.records["port_test"].status is Status.PASSED


def test_importer_of_missing_package_is_untested(dependency_run):
    record = dependency_run.records["unavailable_test"]
    assert record.outcome is Outcome.UNTESTED
    assert record.message == "The test imports only_for_tests, which is not installed."


def test_missing_package_is_named_before_the_run(dependency_run):
    assert "is missing: only_for_tests (1).\nTests: 3 to run" in dependency_run.stderr


def test_conditional_import_does_not_prevent_test(dependency_run):
    assert dependency_run.records["optional_test"].status is Status.PASSED


def test_missing_requirement_of_wheel_fails_its_importer(dependency_run):
    record = dependency_run.records["requirement_test"]
    assert (record.status, record.message) == (Status.FAILED, "ModuleNotFoundError: No module named 'absl'")
