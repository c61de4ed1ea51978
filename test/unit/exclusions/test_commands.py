import io

import pytest

from ebtf.core.results import BuildInfo
from ebtf.exclusions import lint, store
from ebtf.suite.model import Suite

LABEL = "//tensorflow/python:a_test"


def test_add_stores_entry_for_architecture_and_version(exclusion_dirs, run_command):
    run_command(
        "add", f"-{LABEL}", "--reason", "Hangs.", "--arch", "POWER", "--when", "tensorflow>=2.4", "--when", "root=True"
    )
    (entry,) = run_command("list", "--arch", "ppc64le", "--tensorflow", "2.4.0", "--json")["entries"]
    assert (entry["targets"], entry["expect"], entry["when"]) == (
        [LABEL],
        "skip",
        {"tensorflow": [">=2.4"], "root": True},
    )
    assert "Hangs." in run_command("list", "--arch", "Power")
    assert not run_command("list", "--arch", "ppc64le", "--tensorflow", "2.3", "--json")["entries"]
    assert not run_command("list", "--arch", "amd64", "--json")["entries"]
    run_command("remove", f"'{LABEL}',")
    assert not store.load_entries()


def test_add_reads_bazel_summary_from_stdin(exclusion_dirs, run_command, monkeypatch):
    summary = (
        f"INFO: Build completed\n//tensorflow:ok  PASSED in 1s\n{LABEL}  FAILED in 2s\n  /tmp/test.log\nExecuted 2\n"
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(summary))
    assert run_command("add", "-", "--reason", "Why.", "--json")["added"][0]["targets"] == [LABEL]


def test_add_warns_if_entry_is_overridden(exclusion_dirs, run_command):
    run_command("add", LABEL, "--reason", "Why.")
    assert "always overrides" in run_command("add", LABEL, "--reason", "Why.", "--expect", "flaky")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["add", LABEL, "--reason", "x", "--arch", "aarch46"], "Did you mean 'aarch64'"),
        (["add", LABEL, "--reason", "x", "--when", "root"], "KEY=VALUE"),
        (["add", LABEL, "--reason", ""], "`reason` is missing"),
        (["list", "--tensorflow", ">=2"], "not a version"),
        (["remove", "nothing"], "No entry has the ID or target nothing"),
        (["remove", "7"], "No entry has the ID or target 7"),
        (["import", "missing.eb"], "missing.eb"),
    ],
)
def test_invalid_call_writes_no_file(exclusion_dirs, run_command, args, message):
    assert message in run_command(*args, exit_code=2)
    assert not list(exclusion_dirs.site.glob("*.toml"))


def test_add_requires_and_creates_site_directory(exclusion_dirs, run_command, monkeypatch):
    monkeypatch.delenv("EBTF_EXCLUSIONS")
    assert "export EBTF_EXCLUSIONS" in run_command("add", LABEL, "--reason", "x", exit_code=2)
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(exclusion_dirs.site.parent / "new" / "place"))
    run_command("add", LABEL, "--reason", "x")
    assert len(store.load_entries()) == 1


def test_shipped_entry_is_overridden_instead_of_removed(exclusion_dirs, run_command):
    exclusion_dirs.write_entries({"id": "theirs", "targets": LABEL}, file="shipped/common.toml")
    assert f"add {LABEL} --expect pass" in run_command("remove", "theirs", exit_code=2)
    run_command("add", LABEL, "--expect", "pass", "--reason", "Works here.", "--id", "ours")
    assert "overridden by ours" in run_command("list")


def test_explain_gives_reason_for_each_ineffective_entry(exclusion_dirs, run_command):
    exclusion_dirs.write_entries({"id": "shipped", "targets": LABEL}, file="shipped/common.toml")
    exclusion_dirs.write_entries({"id": "power", "targets": LABEL}, file="site/ppc64le.toml")
    exclusion_dirs.write_entries(
        {"id": "wide", "targets": "//tensorflow/..."},
        {"id": "old", "targets": LABEL, "when": {"tensorflow": "<2"}},
        {"id": "gpu", "targets": LABEL, "when": {"device": "gpu"}},
        {"id": "winner", "targets": LABEL, "expect": "flaky", "when": {"cuda": "11"}},
        {"id": "unrelated", "targets": "//tensorflow/core:all"},
    )
    (test,) = run_command("explain", LABEL, "--arch", "arm64", "--tensorflow", "2.4", "--json")["tests"]
    assert test["exclusion"]["origin"] == str(exclusion_dirs.site / "common.toml")
    assert {match["entry"]["id"]: match["why"] for match in test["entries"]} == {
        "winner": "applies if: cuda 11",
        "wide": "is overridden by winner, whose target is more specific",
        "shipped": "is overridden by winner, whose layer (site) takes precedence",
        "power": "is for ppc64le",
        "old": "requires: tensorflow <2",
        "gpu": "requires: device gpu",
    }


def test_lint_reports_all_invalid_entries_and_files(exclusion_dirs, run_command):
    exclusion_dirs.write_entries(
        {"targets": "x"}, {"targets": LABEL, "expct": "skip"}, {"targets": "//tensorflw/core:a"}
    )
    exclusion_dirs.write_entries(file="site/x86.toml")
    kinds = [finding["kind"] for finding in run_command("lint", "--json", exit_code=1)["findings"]]
    assert kinds == ["invalid", "invalid", "invalid", "misspelt"]


@pytest.mark.parametrize(
    ("entries", "kinds"),
    [
        ([{}, {"expect": "flaky"}], ["contradictory"]),
        ([{"when": {"tensorflow": "2.4,2.5"}}], ["contradictory"]),
        ([{"when": {"cpu_has": "avx", "cpu_lacks": "avx"}}], ["contradictory"]),
        ([{}, {"when": {"root": True}}], ["shadowed"]),
        ([{"when": {"root": True}}, {}], ["shadowed"]),
        ([{}, {"targets": "//tensorflow/..."}], ["shadowed"]),
        ([{"expect": "pass"}], ["stale"]),
        ([{}, {"expect": "pass", "when": {"root": True}}], []),
        ([{"expect": "flaky"}, {"targets": "//tensorflow/..."}], []),
        ([{"cases": "T.a"}, {"cases": "T.b"}], []),
        ([{"when": {"device": "cpu"}}, {"expect": "flaky", "when": {"device": "gpu"}}], []),
    ],
)
def test_lint_distinguishes_conflicts_from_exceptions(exclusion_dirs, run_command, entries, kinds):
    exclusion_dirs.write_entries(*({"targets": LABEL, **entry} for entry in entries))
    assert [finding["kind"] for finding in run_command("lint", "--json", exit_code=len(kinds))["findings"]] == kinds


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"targets": "//tensorflow/python:b_test"}, "may now be //tensorflow/python/ops:b_test_cpu"),
        ({"targets": "//tensorflow/python:a_tset"}, "Did you mean 'a_test'"),
        ({"targets": "//tensorflow/pyhton/..."}, "Did you mean 'tensorflow/python'"),
        ({"targets": LABEL}, f"{LABEL}_gpu is not"),
        ({"targets": f"{LABEL}_gpu", "when": {"system_libs": "zlib_archive"}}, "no system library"),
    ],
)
def test_lint_checks_entries_against_existing_tests(exclusion_dirs, entry, message):
    exclusion_dirs.write_entries(entry, {"targets": "//tensorflow/python:old_test", "when": {"tensorflow": "<2"}})
    tests = lint.TestInventory(
        [LABEL, f"{LABEL}_gpu", "//tensorflow/python/ops:b_test_cpu"], ["//..."], "2.4.0", ["zlib"]
    )
    entries = store.load_entries()
    (finding,) = lint.find_lint_problems(entries, entries, tests)
    assert message in finding.message


def test_shipped_files_pass_lint_and_have_links_and_versions(run_command, monkeypatch):
    monkeypatch.delenv("EBTF_EXCLUSIONS", raising=False)
    run_command("lint", "--shipped")
    entries = store.load_entries()
    assert {entry.arch for entry in entries} == {"common", "x86_64", "aarch64", "ppc64le"}
    assert len({entry.id for entry in entries}) == len(entries)
    for entry in entries:
        assert entry.link.startswith("https://") and "tensorflow" in entry.when, entry.id


def test_stored_suite_supplies_labels_build_and_skip_patterns(exclusion_dirs, run_command, tmp_path):
    skipped = "//tensorflow/python:b_test"
    Suite(
        build=BuildInfo("2.4.0", cuda="11.1"),
        tests=[],
        search_patterns=["//tensorflow/python/..."],
        discovered_labels=[LABEL, skipped],
        skip_patterns=[skipped],
    ).save(tmp_path / "ebtf")
    exclusion_dirs.write_entries(
        {"targets": [f"{LABEL}s", "//tensorflow/core:unsearched_test"]},
        {"targets": skipped, "expect": "pass"},
        {"targets": LABEL, "when": {"cuda": "10"}},
    )
    findings = run_command("lint", "--suite", tmp_path, "--json", exit_code=1)["findings"]
    assert [(finding["kind"], finding["target"]) for finding in findings] == [
        ("shadowed", skipped),
        ("stale", f"{LABEL}s"),
    ]
    assert "requires: cuda 10" in run_command("explain", LABEL, "--suite", tmp_path)
    assert "layer (easyconfig) takes precedence" in run_command("explain", skipped, "--suite", tmp_path)
