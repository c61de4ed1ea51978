import random
import sys

import pytest
from support import run_offline

from ebtf.core.errors import EbtfError
from ebtf.core.records import CaseResult, Outcome, Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.core.versions import is_empty_range, is_in_ranges
from ebtf.exclusions import Policy
from ebtf.host.gpus import Gpu
from ebtf.host.node import Node

LABEL = "//tensorflow/python:a_test"
BUILD = BuildInfo("2.4.0-rc1", cuda="11.1.1", system_libs=["curl", "zlib"])
NODE = Node(
    "n",
    "x86_64",
    microarchitecture="skylake_avx512",
    features=["avx2", "avx512f"],
    gpus=[Gpu("0", capability="9.0a")],
    core_count=16,
)


def resolve_entry_id(label=LABEL, device="cpu", build=BUILD, node=NODE, **skip_patterns):
    exclusion = Policy.load(build, node, **skip_patterns).resolve_exclusion(label, device)
    return exclusion and exclusion.id


def test_higher_layer_overrides_more_specific_target(exclusion_dirs):
    exclusion_dirs.write_entries({"id": "shipped", "targets": LABEL}, file="shipped/common.toml")
    assert resolve_entry_id() == "shipped"
    exclusion_dirs.write_entries({"id": "site", "targets": "//tensorflow/python:all", "expect": "flaky"})
    assert resolve_entry_id() == "site"
    assert resolve_entry_id(easyconfig=["//tensorflow/..."]) == "easyconfig"
    assert resolve_entry_id(easyconfig=[LABEL], command_line=["//..."]) == "command-line"


def test_most_specific_target_wins_within_layer(exclusion_dirs):
    exclusion_dirs.write_entries({"id": "wide", "targets": "//tensorflow/..."}, {"targets": LABEL, "expect": "pass"})
    assert resolve_entry_id() is None
    assert resolve_entry_id("//tensorflow/python:b_test") == "wide"
    assert resolve_entry_id("//tensorflow_io:b_test") is None


def test_tie_is_broken_by_directory_then_architecture(exclusion_dirs, monkeypatch):
    (exclusion_dirs.site.parent / "other").mkdir()
    monkeypatch.setenv("EBTF_EXCLUSIONS", f"{exclusion_dirs.site}::{exclusion_dirs.site.parent / 'other'}")
    exclusion_dirs.write_entries({"id": "other", "targets": LABEL}, file="other/x86_64.toml")
    exclusion_dirs.write_entries({"id": "common", "targets": LABEL})
    exclusion_dirs.write_entries({"id": "arm", "targets": LABEL}, file="site/aarch64.toml")
    assert resolve_entry_id() == "common"
    exclusion_dirs.write_entries({"id": "own", "targets": LABEL}, file="site/AMD64.toml")
    assert resolve_entry_id() == "own"


def test_cases_of_several_entries_are_merged(exclusion_dirs):
    exclusion_dirs.write_entries({"targets": LABEL, "cases": ["T.one"]}, file="shipped/common.toml")
    exclusion_dirs.write_entries({"targets": LABEL, "cases": ["FAIL: two (__main__.T)"]})

    def get_outcome(*failed):
        record = TestResult(LABEL, Status.FAILED, cases=[CaseResult(name, Status.FAILED) for name in failed])
        return Policy.load(BUILD, NODE).apply_exclusions(record).outcome

    assert get_outcome("T.one", "T.two") is Outcome.EXPECTED_FAILURE
    assert get_outcome("T.one", "T.three") is Outcome.FAILED
    exclusion_dirs.write_entries(
        {"targets": LABEL, "cases": ["T.two"]}, {"targets": "//tensorflow/...", "expect": "pass"}
    )
    assert get_outcome("T.two") is Outcome.EXPECTED_FAILURE
    assert get_outcome("T.one") is Outcome.FAILED


@pytest.mark.parametrize(
    ("key", "met", "unmet"),
    [
        ("tensorflow", ">=2.4", ">2.4"),
        ("tensorflow", ["1.11", "==2.4"], ">=2.10"),
        ("cuda", "<=11.1", "!=11.*"),
        ("gpu_capability", ">=9.0", "<9"),
        ("device", "CPU", "gpu"),
        ("microarchitecture", ["zen2", "Skylake_AVX512"], "skylake"),
        ("cpu_has", ["avx2", "avx512"], ["avx2", "amx_tile"]),
        ("cpu_lacks", "amx_tile", ["amx_tile", "AVX512F"]),
        ("system_libs", "curl", ["curl", "png"]),
        ("root", False, True),
        ("cores", ">=4", "<2"),
    ],
)
def test_entry_applies_only_if_condition_is_met(exclusion_dirs, key, met, unmet):
    exclusion_dirs.write_entries({"id": "it", "targets": LABEL, "when": {key: met}})
    assert resolve_entry_id() == "it"
    exclusion_dirs.write_entries({"id": "it", "targets": LABEL, "when": {key: unmet}})
    assert resolve_entry_id() is None


@pytest.mark.parametrize("key", ["cuda", "gpu_capability"])
def test_gpu_condition_is_unmet_without_gpu(exclusion_dirs, key):
    exclusion_dirs.write_entries({"targets": LABEL, "when": {key: "<99"}})
    assert resolve_entry_id(build=BuildInfo("2.4.0"), node=Node("n", "x86_64")) is None


def test_range_is_empty_only_if_no_version_matches():
    generator = random.Random(2)
    versions = [f"{a}.{b}.{c}" for a in range(5) for b in range(5) for c in range(5)]
    for _ in range(300):
        bounds = [".".join(generator.choices("012", k=generator.randint(1, 3))) for _ in range(3)]
        text = ",".join(generator.choice(["==", "!=", "<", "<=", ">", ">="]) + bound for bound in bounds)
        assert is_empty_range(text) != any(is_in_ranges([text], v) for v in versions), text


def test_label_includes_gpu_variant_only_from_2_13(exclusion_dirs):
    exclusion_dirs.write_entries({"id": "it", "targets": "-//bazel_pip/tensorflow/python:a_test"})
    assert resolve_entry_id(f"{LABEL}_gpu", "gpu") is None
    assert (
        resolve_entry_id(f"{LABEL}_gpu", "gpu", BuildInfo("2.13.1"))
        == resolve_entry_id(f"{LABEL}_cpu", "cpu", BuildInfo("2.13.1"))
        == "it"
    )
    assert not Policy.load(BuildInfo("2.13.1"), NODE).find_stale_exclusions([f"{LABEL}_cpu"], ["//..."])
    assert Policy.load(BuildInfo("2.11.0"), NODE).find_stale_exclusions([f"{LABEL}_gpu"], ["//..."])


def test_only_searched_targets_are_stale(exclusion_dirs):
    stale_targets = ["//tensorflow/python:gone_test", "//tensorflow/python/gone/..."]
    exclusion_dirs.write_entries(
        {"targets": [LABEL, *stale_targets, "//tensorflow/core:b_test", "//tensorflow/...", "//verify/ops:x"]},
        {"targets": "//tensorflow/python:old_test", "when": {"tensorflow": "<2"}},
    )
    assert [
        target for target, _ in Policy.load(BUILD, NODE).find_stale_exclusions([LABEL], ["//tensorflow/python/..."])
    ] == stale_targets


def test_wildcard_for_all_tests_does_not_exclude_checks(exclusion_dirs):
    exclusion_dirs.write_entries({"targets": "//verify/io:all"})
    records = [TestResult("//verify/io:read", Status.FAILED), TestResult("//verify/ops:matmul", Status.FAILED)]
    results = map(Policy.load(BUILD, NODE, command_line=["//..."]).apply_exclusions, records)
    assert [(record.status, record.outcome) for record in results] == [("failed", "untested"), ("failed", "failed")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reasons": "x"}, "Did you mean 'reason'"),
        ({"reason": " "}, "`reason` is missing"),
        ({"targets": []}, "`targets` is missing"),
        ({"targets": "a_test"}, "not a Bazel label"),
        ({"expect": "xfail"}, "Did you mean 'fail'"),
        ({"expect": "skip", "cases": "T.a"}, "requires expect"),
        ({"cases": "testA"}, "Class.method"),
        ({"root": True}, "Write when.root"),
        ({"when": {"tensorflw": "2"}}, "Did you mean 'tensorflow'"),
        ({"when": {"tensorflow": 2.10}}, "in quotes"),
        ({"when": {"tensorflow": "2.4-2.8"}}, "not a range"),
        ({"when": {"cpu_lacks": "asmid"}}, "Did you mean 'asimd'"),
        ({"when": {"cpu_has": "avx2"}}, "knows for aarch64"),
        ({"when": {"root": "no"}}, "true or false"),
    ],
)
def test_invalid_entry_for_other_architecture_names_file_and_entry(exclusion_dirs, change, message):
    exclusion_dirs.write_entries({"id": "mine", "targets": LABEL, **change}, file="site/aarch64.toml")
    with pytest.raises(EbtfError, match=rf"aarch64.toml, entry 1 \(mine\).*{message}"):
        resolve_entry_id()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[[test]]\n", "format = 1"),
        (b"format = 2\n", "upgrade"),
        (b"format = 1\n[test]\n", "double brackets"),
        (b"format = 1\n[[tests]]\n", "Did you mean 'test'"),
        (b"format = 1\nx =\n", "line 2"),
        ("format = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_damaged_file_is_rejected(exclusion_dirs, text, message):
    (exclusion_dirs.site / "common.toml").write_bytes(text)
    with pytest.raises(EbtfError, match=f"common.toml.*{message}"):
        resolve_entry_id()


@pytest.mark.parametrize("name", ["x86.toml", "aarch64.tml", "common.toml.txt", "ppc64le", "site.TOML"])
def test_misnamed_file_is_rejected(exclusion_dirs, name):
    exclusion_dirs.write_entries({"targets": LABEL}, file=f"site/{name}")
    with pytest.raises(EbtfError, match="would never be read"):
        resolve_entry_id()


def test_backup_and_readme_files_are_ignored(exclusion_dirs):
    for name in ("README.md", "common.toml~", "common.toml.bak", ".common.toml.swp"):
        exclusion_dirs.write_entries({"targets": LABEL}, file=f"site/{name}")
    assert resolve_entry_id() is None


def test_missing_site_directory_is_rejected(exclusion_dirs):
    exclusion_dirs.site.rmdir()
    with pytest.raises(EbtfError, match="EBTF_EXCLUSIONS"):
        resolve_entry_id()


def test_loading_does_not_import_tomlkit():
    code = "import sys, ebtf.exclusions.store as s; s.load_entries(); sys.exit('tomlkit' in sys.modules)"
    assert run_offline(sys.executable, "-c", code, env={"EBTF_EXCLUSIONS": ""}).returncode == 0
