"""The Darshan checks. No package registry provides Darshan's runtime, so jobs use a fake. The parsed logs are real."""

import json
import os
import random
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from fakes import write_file
from stored_files import CHECK_LABELS, assert_has_fixture_keys
from support import get_tool_path, run_ebtf

from ebtf.core.installation import Installation
from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.core.worker_process import run_worker
from ebtf.darshan.check import check_new_installation
from ebtf.darshan.job import FILE_SIZES
from ebtf.darshan.log import DarshanLog, read_log
from ebtf.darshan.report import create_log_report
from ebtf.darshan.workarounds import CONFIG_PATH_VARIABLE, EXCLUDE_DIRS_VARIABLE, explain_log

# A `python` that writes its Darshan log as text. FAKE_DARSHAN lists its behaviours:
#   unlimited      the imports of TensorFlow do not reach the record limit
#   config_file    a NAME_EXCLUDE rule in the config file avoids the limit
#   exclude_dirs   DARSHAN_EXCLUDE_DIRS avoids the limit
#   no_log         no log is written
#   undercount     one byte of each file is not counted
FAKE_PYTHON = r"""
import json, os, sys

env = os.environ
paths = json.loads(sys.stdin.readline())["paths"]
behaviours = env["FAKE_DARSHAN"].split()
config_text = open(env.get("DARSHAN_CONFIG_PATH", os.devnull)).read()
is_complete = (
    list(paths) == ["python"]
    or "unlimited" in behaviours
    or ("config_file" in behaviours and "NAME_EXCLUDE" in config_text)
    or ("exclude_dirs" in behaviours and "/sw/tf/" in env.get("DARSHAN_EXCLUDE_DIRS", ""))
)
if "no_log" not in behaviours and env["DARSHAN_ENABLE_NONMPI"] and "libdarshan" in env["LD_PRELOAD"]:
    with open(env["DARSHAN_LOGFILE"], "w") as log:
        if is_complete:
            for path in paths.values():
                byte_count = os.path.getsize(path) - ("undercount" in behaviours)
                print("POSIX", 0, 1, "POSIX_BYTES_READ", byte_count, path, sep="\t", file=log)
        else:
            print("# *WARNING*: The POSIX module contains incomplete data!", file=log)
print(json.dumps({"ebtf_message": "result", "payload": ["/sw/tf/", "/usr/lib/python3/"]}))
"""
FAKE_PARSER = """
import sys
print(open(sys.argv[-1]).read())
"""


@pytest.fixture
def fake_build(tmp_path):
    """A build whose Python is FAKE_PYTHON."""
    for name, source in [("python", FAKE_PYTHON), ("darshan-parser", FAKE_PARSER)]:
        (tmp_path / name).write_text(f"#!{sys.executable}\n{source}")
        (tmp_path / name).chmod(0o755)
    return BuildInfo(version="2.4.0", python=str(tmp_path / "python"))


@pytest.fixture
def module_env(tmp_path):
    """The environment of a fake Darshan module."""
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libdarshan.so").touch()
    return {"PATH": str(tmp_path), "EBROOTDARSHANMINRUNTIME": str(tmp_path)}


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "metadata/darshan.conf"


@pytest.fixture
def run_check(fake_build, module_env, config_path):
    """A function that checks `fake_build`, and returns the last result and the variables for the module file."""

    def check_with_behaviours(behaviours, **extra_variables):
        env = {**module_env, "FAKE_DARSHAN": behaviours, **extra_variables}
        records, module_variables = check_new_installation(fake_build, env, config_path.parent)
        return records[-1], module_variables

    return check_with_behaviours


@pytest.fixture
def site_variables(tmp_path):
    """The variable that selects a site's existing config file."""
    (tmp_path / "site.conf").write_text("MODMEM 8")
    return {CONFIG_PATH_VARIABLE: str(tmp_path / "site.conf")}


def test_check_passes_without_workaround_if_log_is_complete(run_check, config_path):
    record, module_variables = run_check("unlimited")
    assert (record.status, module_variables) == (Status.PASSED, {})
    assert not config_path.parent.exists()


def test_io_command_keeps_released_json_keys_and_labels(fake_build, module_env, tmp_path):
    Installation(prefix=tmp_path, build=fake_build, variables={**module_env, "FAKE_DARSHAN": "config_file"}).save()
    output = run_ebtf("io", tmp_path, "--json", cwd=tmp_path).stdout
    assert_has_fixture_keys("io", output)
    expected_labels = {label for label in CHECK_LABELS if label.startswith("//verify/darshan:")}
    assert len(expected_labels) == 2
    assert {record["label"] for record in json.loads(output)["records"]} == expected_labels


def test_check_prefers_config_file_if_both_workarounds_are_effective(run_check, config_path):
    record, module_variables = run_check("config_file exclude_dirs")
    assert (record.status, module_variables) == (Status.PASSED, {CONFIG_PATH_VARIABLE: str(config_path)})
    assert "NAME_EXCLUDE" in config_path.read_text()


def test_check_extends_default_exclude_dirs_if_config_file_is_ineffective(run_check, config_path):
    record, module_variables = run_check("exclude_dirs")
    assert record.status is Status.PASSED
    assert module_variables[EXCLUDE_DIRS_VARIABLE].endswith(",/proc/,/var/,/sw/tf/")
    assert not config_path.parent.exists()


def test_check_prefers_exclude_dirs_if_site_has_config_file(run_check, site_variables):
    record, module_variables = run_check("config_file exclude_dirs", **site_variables)
    assert (record.status, list(module_variables)) == (Status.PASSED, [EXCLUDE_DIRS_VARIABLE])


def test_check_fails_if_only_workaround_overrides_site_config_file(run_check, site_variables, config_path):
    record, module_variables = run_check("config_file", **site_variables)
    assert (record.status, module_variables) == (Status.FAILED, {})
    assert f"Change its value: export {CONFIG_PATH_VARIABLE}={config_path}" in record.message
    assert config_path.read_text().startswith("MODMEM 8\nNAME_EXCLUDE")


@pytest.mark.parametrize(
    ("behaviours", "expected_message"),
    [
        ("", "reached its limit of POSIX records after 0 Python files. No known workaround is effective"),
        ("no_log", "Darshan wrote no log"),
        ("unlimited undercount", "counted 56,788 of 56,789 bytes"),
    ],
)
def test_check_fails_without_effective_workaround(run_check, behaviours, expected_message):
    record, module_variables = run_check(behaviours)
    assert (record.status, module_variables) == (Status.FAILED, {})
    assert expected_message in record.message


def test_check_is_skipped_if_darshan_is_too_old(run_check):
    record, module_variables = run_check("no_log", EBVERSIONDARSHANMINRUNTIME="3.1.8")
    assert (record.status, module_variables) == (Status.SKIPPED, {})
    assert "requires Darshan 3.2 or later, but the loaded module is 3.1.8" in record.message


def test_check_is_skipped_without_libdarshan(run_check, tmp_path):
    record, module_variables = run_check("unlimited", EBROOTDARSHANMINRUNTIME=str(tmp_path / "missing"))
    assert (record.status, module_variables) == (Status.SKIPPED, {})
    assert "Cannot find libdarshan.so" in record.message


def test_read_files_task_with_real_tensorflow_returns_only_used_import_roots(tensorflow_2_4_python, tmp_path):
    paths = {method: tmp_path / method for method in FILE_SIZES}
    for method, size in FILE_SIZES.items():
        paths[method].write_bytes(bytes(size))
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = run_worker(str(tensorflow_2_4_python), "darshan.read_files", {"paths": paths}, env=env, timeout=300)
    assert (result.error, result.exit_code) == ("", 0), result.output
    assert any(any(Path(root).glob("**/tensorflow/__init__.py")) for root in result.value)
    assert f"{tmp_path}/" not in result.value, "no module was imported from this directory, and it may contain data"


@pytest.mark.parametrize(
    ("version", "expected_variable"), [("3.2.1", EXCLUDE_DIRS_VARIABLE), ("3.5.0", CONFIG_PATH_VARIABLE)]
)
def test_explain_log_filled_by_imports_suggests_workaround_for_version(version, expected_variable):
    bytes_read = Counter({f"/sw/lib/python3.8/site-packages/module{index}.pyc": 9 for index in range(1024)})
    explanation, workaround = explain_log(DarshanLog(version, ["POSIX"], bytes_read))
    assert "Python imports used most of the records" in explanation
    assert list(workaround.variables) == [expected_variable]


def test_explain_log_filled_by_data_files_suggests_max_records():
    bytes_read = Counter({f"/data/{index}.jpg": 9 for index in range(1024)})
    explanation, workaround = explain_log(DarshanLog("3.5.0", ["POSIX"], bytes_read))
    assert "Increase MAX_RECORDS" in explanation
    assert workaround is None


def test_parse_sums_bytes_read_over_ranks_and_modules():
    generator = random.Random(0)
    lines = []
    expected = dict.fromkeys(["/a b", "/#c", "/é"], 0)
    for rank in range(200):
        counter = generator.choice(["POSIX_BYTES_READ", "STDIO_BYTES_READ", "POSIX_BYTES_WRITTEN"])
        byte_count = generator.randrange(10**12)
        path = generator.choice(list(expected))
        lines.append(f"X\t{rank}\t7\t{counter}\t{byte_count}\t{path}\t/\text4\n")
        if counter.endswith("_READ"):
            expected[path] += byte_count
    assert DarshanLog.parse(lines).bytes_read == expected


@pytest.fixture
def real_log_path(monkeypatch):
    """An example log from PyDarshan. The fixture also makes PyDarshan's C library available."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(get_tool_path("darshan-util/lib")))
    spec = find_spec("darshan")
    assert spec, "these tests require `pip install darshan`"
    return Path(spec.origin).parent / "examples/example_logs/noposix.darshan"


def test_io_command_reads_real_log(real_log_path):
    completed = run_ebtf("io", "--log", real_log_path, "--json")
    assert completed.returncode == 0, completed.stderr
    report = json.loads(completed.stdout)
    assert report["darshan"] == "3.1.4"
    assert list(report["bytes_read"].values()) == [1812408359]


def test_io_command_reports_missing_parser_if_pydarshan_lacks_its_library(real_log_path, tmp_path):
    (tmp_path / "darshan.py").write_text("raise RuntimeError('Could not find libdarshan-util.so!')")
    completed = run_ebtf("io", "--log", real_log_path, env={"PYTHONPATH": tmp_path})
    assert completed.returncode == 2
    assert "Cannot find a parser for Darshan logs" in completed.stderr


def test_io_command_rejects_truncated_log(real_log_path, tmp_path):
    truncated_path = tmp_path / "truncated.darshan"
    truncated_path.write_bytes(real_log_path.read_bytes()[:9000])
    completed = run_ebtf("io", "--log", truncated_path, cwd=tmp_path)
    assert completed.returncode == 2
    assert f"Cannot parse Darshan log {truncated_path}: it is damaged" in completed.stderr


@pytest.fixture
def write_text_log(fake_build, tmp_path):
    """A function that writes a log for FAKE_PARSER to `relative_path`, in which /data/x has `byte_count` bytes read."""

    def write_log(relative_path, byte_count, uid=7, start_time=0):
        header = f"# uid: {uid}\n# jobid: 42\n# start_time: {start_time}\n# end_time: {start_time + 60}\n"
        write_file(tmp_path / relative_path, f"{header}POSIX\t0\t1\tPOSIX_BYTES_READ\t{byte_count}\t/data/x\n")
        return tmp_path / relative_path

    return write_log


def test_log_report_merges_worker_logs_of_same_job(write_text_log, module_env):
    parent_path = write_text_log("2026/1/31/me_python_id42-42_1.darshan", 0)
    write_text_log("2026/1/31/me_python_id42-43_1.darshan", 100)
    write_text_log("2026/2/1/me_python_id42-44_1.darshan", 20, start_time=50)
    report = create_log_report([parent_path], module_env)
    assert (report.passed, report.json_fields["bytes_read"]) == (True, {"/data/x": 120})
    assert report.lines[0].endswith("3 logs merged")


def test_log_report_omits_logs_of_other_jobs(write_text_log, module_env):
    path = write_text_log("me_python_id42-42_1.darshan", 1)
    write_text_log("me_python_id420-43_1.darshan", 10)
    write_text_log("me_too_python_id42-44_1.darshan", 100, uid=8)
    write_text_log("me_python_id42-42_2.darshan", 1000, start_time=10**6)
    assert create_log_report([path], module_env).json_fields["bytes_read"] == {"/data/x": 1}


def test_log_report_counts_log_once_if_named_with_its_directory(write_text_log, module_env):
    path = write_text_log("logs/a.darshan", 1)
    write_text_log("logs/b.darshan", 10)
    assert create_log_report([path, path.parent], module_env).json_fields["bytes_read"] == {"/data/x": 11}


def test_log_report_without_data_reads_fails_and_names_worker_processes(write_text_log, module_env):
    report = create_log_report([write_text_log("job.darshan", 0)], module_env)
    assert not report.passed
    assert "If worker processes read the data, their logs are missing" in report.json_fields["explanation"]


def test_read_log_returns_job_header_of_real_log(real_log_path):
    job = read_log(real_log_path, {"PATH": ""}).job
    assert job.keys() == {"uid", "jobid", "start_time", "end_time"}
    assert job["start_time"] < job["end_time"]
