"""The audit of exported symbols, with the real dynamic loader and small libraries in place of TensorFlow and zstd."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, json, os, sys
from ebtf.worker.verify import runner, symbol_checks

location, scope, *paths = sys.argv[1:]
for path in paths:
    ctypes.CDLL(path, getattr(os, scope))
print(json.dumps(runner.evaluate_check(lambda: symbol_checks.check_exported_symbols(location))))
"""
ZSTD_SOURCE = "void ZSTD_freeDDict(void) {} void ZSTD_decompress(void) { ZSTD_freeDDict(); }"


def compile_library(path, source, *link_arguments):
    path.parent.mkdir(exist_ok=True)
    argv = ["gcc", "-shared", "-fPIC", "-o", path, "-Wl,--no-as-needed", *link_arguments, "-xc", "-"]
    subprocess.run(argv, input=source, text=True, check=True)
    return path


@pytest.fixture
def zstd_path(tmp_path):
    return compile_library(tmp_path / "libzstd.so.1", ZSTD_SOURCE)


@pytest.fixture
def run_audit(tmp_path):
    """A function that loads `earlier_paths` and then a TensorFlow library with `source`, and returns the result."""

    def load_and_audit(source, link_arguments=(), earlier_paths=(), scope="RTLD_LOCAL"):
        library = compile_library(tmp_path / "tensorflow/libtensorflow_framework.so.2", source, *link_arguments)
        argv = [sys.executable, "-c", SCRIPT, tmp_path.resolve(), scope, *earlier_paths, library]
        return json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)

    return load_and_audit


def test_export_fails_if_linked_copy_calls_it(run_audit, zstd_path):
    result = run_audit(ZSTD_SOURCE, link_arguments=[zstd_path])
    assert result["status"] == "failed"
    assert f"exports zstd (ZSTD_*), and {zstd_path} calls its ZSTD_freeDDict" in result["message"]


def test_export_is_reported_if_other_copy_is_independent(run_audit, zstd_path):
    result = run_audit(ZSTD_SOURCE, link_arguments=[zstd_path], earlier_paths=[zstd_path])
    assert result["status"] == "passed"
    assert result["message"].startswith("TensorFlow exports the symbols of zstd (ZSTD_*).")


def test_global_export_is_reported_as_global(run_audit, zstd_path):
    result = run_audit(ZSTD_SOURCE, link_arguments=[zstd_path], scope="RTLD_GLOBAL")
    assert result["status"] == "passed"
    assert "zstd (ZSTD_*) globally" in result["message"]


def test_linked_library_is_not_an_export(run_audit, zstd_path):
    assert run_audit("void placeholder(void) {}", link_arguments=[zstd_path]) == {"status": "passed"}
