"""`ebtf verify` on modules of EasyBuild's easyblock: by name, by prefix, by easyconfig and with --all."""

import json
import shutil
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import support
from module_site import ModuleSite

from ebtf.core.results import RunResults

ARCHIVED_TOOLCHAIN = "toolchain = {'name': 'fosscuda', 'version': '2019b'}\nosdependencies = ['no-such-package']\n"


@pytest.fixture
def site(tmp_path):
    return ModuleSite(tmp_path)


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    """`ebtf verify --all` on sound modules, and on one with each kind of fault."""
    site = ModuleSite(tmp_path_factory.mktemp("batch"))
    site.install("archived", easyconfig_lines=ARCHIVED_TOOLCHAIN)
    site.install("bad-easyconfig", easyconfig_lines="def (\n")
    site.install("custom", easyconfig_lines="easyblock = 'Tarball'\n")
    shutil.rmtree(site.install("deleted"))
    site.install("failing", checks="pass fail")
    sound_prefix = site.install("sound")
    site.install("shadowed", f"prepend-path PYTHONPATH {sound_prefix}/lib")
    site.install("unloadable", "module load removed/1")
    result = site.run_ebtf("verify", "--all", "--output", "all")
    runs = {path.name.removeprefix("TensorFlow-2.4.0-"): RunResults.load(path) for path in site.root.glob("all/*/")}
    return SimpleNamespace(site=site, result=result, runs=runs)


@pytest.mark.xdist_group("batch")
class TestBatch:
    def test_only_broken_modules_fail(self, batch):
        assert batch.result.returncode == 1
        assert {name: [record.label for record in run.failures] for name, run in batch.runs.items()} == {
            "archived": [],
            "bad-easyconfig": ["//verify:easyconfig"],
            "custom": [],
            "deleted": ["//verify:module"],
            "failing": ["//verify/fake:1-fail"],
            "shadowed": ["//verify:module"],
            "sound": [],
            "unloadable": ["//verify:module"],
        }
        assert "FAILED: 3 of 8 modules passed" in batch.result.stdout

    @pytest.mark.parametrize(
        ("name", "expected_text"),
        [("deleted", "finds no package tensorflow"), ("shadowed", "2.4.0-sound/lib, not"), ("unloadable", "removed/1")],
    )
    def test_failure_names_cause(self, batch, name, expected_text):
        assert expected_text in batch.runs[name].failures[0].message

    @pytest.mark.parametrize("name", ["sound", "archived"])
    def test_build_has_what_easyconfig_requests(self, batch, name):
        build = batch.runs[name].build
        assert (build.module, build.features) == (f"TensorFlow/2.4.0-{name}", ["xla"])
        assert build.extensions == {"absl-py": ["absl"], "data-only": []}

    def test_stderr_has_only_progress(self, batch):
        expected_lines = [f"== [{n}/8] TensorFlow/2.4.0-{name}" for n, name in enumerate(sorted(batch.runs), start=1)]
        assert batch.result.stderr.splitlines() == expected_lines

    def test_junit_suites_are_named_by_module(self, batch):
        suites = ElementTree.parse(batch.site.root / "all/junit.xml").getroot()
        assert [suite.get("name").split()[0] for suite in suites] == sorted(r.subject for r in batch.runs.values())

    def test_report_of_output_directory_has_same_verdict(self, batch):
        result = batch.site.run_ebtf("report", "all")
        assert result.returncode == 1
        assert result.stdout.endswith("FAILED: 3 of 8 modules passed\n")


def test_second_run_lists_changes_without_since(site):
    for name in ("kept", "regressed", "removed"):
        site.install(name)
    assert site.verify("--all")[0] == 0
    site.install("regressed", checks="pass fail")
    (site.module_tree / "TensorFlow/2.4.0-removed").unlink()
    exit_code, report = site.verify("--all")
    changes = [(change.split()[0], change.partition(": ")[2][:29]) for change in report["changes"]]
    assert exit_code == 1
    assert changes == [
        ("TensorFlow/2.4.0-regressed", "previously passed, now FAILED"),
        ("TensorFlow/2.4.0-regressed", "newly failing: //verify/fake:"),
        ("TensorFlow/2.4.0-removed", "no result in this run; previo"),
    ]


def test_killed_batch_leaves_failing_results(site):
    site.install("a")
    site.install("b", easyconfig_lines="__import__('os').kill(__import__('os').getpid(), 9)\n")
    site.install("c")
    site.run_ebtf("verify", "--all", "--output", "all")
    report = json.loads(site.run_ebtf("report", "all", "--json").stdout)
    assert [run["passed"] for run in report["runs"]] == [True, False, False]


def test_module_condition_limits_exclusion(site):
    site.install("a", checks="pass fail")
    site.install("b", checks="pass fail")
    site.run_ebtf("exclusions", "add", "//verify/fake:1-fail", "--when", "module=TensorFlow/*-a", "--reason", "known")
    _, report = site.verify("TensorFlow/2.4.0-a", "TensorFlow/2.4.0-b")
    assert [run["passed"] for run in report["runs"]] == [True, False]


def test_unknown_name_among_several_fails_and_others_run(site):
    site.install("a")
    exit_code, report = site.verify("TensorFlow/9", "TensorFlow/2.4.0-a")
    assert (exit_code, [run["passed"] for run in report["runs"]]) == (1, [False, True])


def test_single_unloadable_module_exits_with_failure(site):
    site.install("a", "module load removed/1")
    exit_code, report = site.verify("TensorFlow/2.4.0-a")
    assert (exit_code, report["build"]["module"]) == (1, "TensorFlow/2.4.0-a")


def test_prefix_is_verified_through_its_module_without_modulepath(site):
    site.install("a")
    exit_code, report = site.verify(site.install("b"), MODULEPATH="")
    assert (exit_code, report["build"]["module"]) == (0, "TensorFlow/2.4.0-b")


def test_repeated_easyconfig_option_verifies_each_module(site):
    prefixes = [site.install("a"), site.install("b", checks="fail", easyconfig_lines="osdependencies = ['none-such']")]
    arguments = [f"--easyconfig={next(prefix.glob('easybuild/*.eb'))}" for prefix in prefixes]
    _, report = site.verify(*arguments, EASYBUILD_PREFIX=site.root, EASYBUILD_MODULE_SYNTAX="Tcl")
    assert [(run["build"]["module"], run["passed"]) for run in report["runs"]] == [
        ("TensorFlow/2.4.0-a", True),
        ("TensorFlow/2.4.0-b", False),
    ]
    assert report["runs"][1]["counts"]["passed"] > 0


@pytest.mark.parametrize("argument", ["--all", "--easyconfig=X.eb"])
def test_missing_easybuild_exits_with_usage_error(site, argument):
    site.install("a")
    code = "import sys; sys.modules['easybuild.framework'] = None; from ebtf.cli import main; sys.exit(main())"
    result = support.run_offline(sys.executable, "-c", code, "verify", argument, env=site.env, cwd=site.root)
    assert result.returncode == 2
    assert "module load EasyBuild" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["verify", "TensorFlow/9"], "neither a module on $MODULEPATH nor an installation directory"),
        (["speed", "--all"], "--all found no TensorFlow module"),
        (["verify", "--all", "--python", "python"], "--python cannot be combined"),
        (["test", "--all", "--list"], "one module at a time"),
    ],
)
def test_invalid_selection_exits_with_usage_error(site, arguments, expected_message):
    result = site.run_ebtf(*arguments)
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert not (site.root / "ebtf-results").exists()


def test_invalid_exclusion_file_is_usage_error_not_failure_of_each_module(site):
    site.install("a")
    (site.root / "exclusions/common.toml").write_text("[[")
    result = site.run_ebtf("verify", "--all")
    assert result.returncode == 2
    assert "common.toml" in result.stderr


def test_exclusions_import_finds_easyconfig_by_name(site):
    result = site.run_ebtf("exclusions", "import", "TensorFlow-2.13.0-foss-2023a.eb", "--dry-run")
    assert "//tensorflow/" in result.stdout, result.stderr
    assert '"2.13.0"' in result.stdout
