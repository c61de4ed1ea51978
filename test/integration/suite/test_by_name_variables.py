"""The value of a variable that is passed by name reaches the tests, and no file."""

import hashlib
import os

import fakes
import pytest
import support
from sites import STANDALONE_EASYCONFIG, Site, make_unittest_source

from ebtf.core.records import Status

VALUES = {
    "QUOTED": 'it\'s "s3cret" $word\\one',
    "LOCATION": "/s3cret/value",
    "MYSQL_PWD": "s3cret-database",
    "ACCENTED": "s3cret-m\u00fcller",
    "MULTILINE": "s3cret first line\ns3cret second line",
}


def format_value_assertions(values):
    """Return test code that compares digests, because the test's source is stored with the installation."""
    digests = {name: hashlib.sha256(value.encode()).hexdigest() for name, value in values.items()}
    assertion = "assert hashlib.sha256(os.environb[name.encode()]).hexdigest() == digest, name"
    return f"import hashlib\nfor name, digest in {digests}.items():\n    {assertion}"


@pytest.mark.parametrize(
    ("fork_option", "shell_prefix"), [("--fork", ""), ("--no-fork", "export FROM_PREFIX=$(cat $VALUE_FILE) && ")]
)
def test_by_name_value_reaches_tests_but_no_command_script_or_result(tmp_path, fork_option, shell_prefix):
    values = {**VALUES, "SHORT": "s3cret"}
    installation = fakes.FakeInstallation(tmp_path)
    fakes.write_file(tmp_path / "value", "s3cret-from-prefix")
    installation.env.update(values, VALUE_FILE=tmp_path / "value", PYTHONPATH=tmp_path / "s3cret")
    if shell_prefix:
        values["FROM_PREFIX"] = "s3cret-from-prefix"
    installation.add_test("value_test", make_unittest_source(a=format_value_assertions(values)))
    printing_body = f"self.fail([os.environ.get(name) for name in {[*VALUES, 'FROM_PREFIX']}])"
    installation.add_test("printing_test", make_unittest_source(a=printing_body))
    testopts = [f"--test_env={name}" for name in [*values, "PYTHONPATH"]]
    installation.save_suite(*testopts, shell_prefix=shell_prefix)
    # The wrapper records what redaction of the logs would conceal: Bazel's real arguments and the generated BUILD file.
    inputs_log = tmp_path / "inputs"
    record_inputs = f'{{ echo "$@"; cat tensorflow/python/BUILD; }} >>{inputs_log}'
    real_bazel = support.get_tool_path("bazel-4-warm/bin/bazel")
    bazel = fakes.write_executable(tmp_path / "bazel", f'#!/bin/sh\n{record_inputs}\nexec {real_bazel} "$@"\n')

    result, records = installation.run_tests(fork_option, "--bazel", bazel)
    assert records["value_test"].status is Status.PASSED, records["value_test"].message
    assert records["printing_test"].message.startswith("AssertionError: ['***', '***'")
    assert "--test_env=QUOTED " in inputs_log.read_text()
    assert "s3cret" not in result.stdout + result.stderr
    assert not support.find_files_containing("s3cret", inputs_log, installation.output_directory, installation.prefix)


@pytest.fixture(scope="module")
def eb_run(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("by-name"), form=STANDALONE_EASYCONFIG)
    site.add_test("value_test", make_unittest_source(a=format_value_assertions({"MYSQL_PWD": VALUES["MYSQL_PWD"]})))
    buildopts = "--action_env=QUOTED --action_env ACCENTED --action_env=MULTILINE --action_env=SHORT"
    site.set_parameters(
        buildopts=f"{buildopts} --host_action_env=HOST --action_env=LOCATION", testopts="--test_env=MYSQL_PWD"
    )
    result = site.run_eb(**VALUES, SHORT="s3cret", HOST="s3cret-host")
    assert result.returncode == 0, result.stdout
    return site, result


@pytest.mark.xdist_group("by-name")
def test_eb_log_masks_by_name_variables_except_those_of_easybuild_easyblock(eb_run):
    site, result = eb_run
    assert site.load_records()["value_test"].status is Status.PASSED
    log = site.read_log(result)
    assert "QUOTED=***" in log
    assert f"PYTHONPATH={os.sep}" in log
    assert "s3cret" not in result.stdout + log


@pytest.mark.xdist_group("by-name")
def test_eb_publishes_no_by_name_value(eb_run):
    site, _ = eb_run
    assert not support.find_files_containing("s3cret", site.prefix, site.module_file)
