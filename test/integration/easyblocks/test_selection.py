"""Which tests are selected, where they run, and which selections are rejected before the compilation."""

import fakes
import pytest
import support
from modern_site import build_wheel_content
from sites import STANDALONE_EASYCONFIG, Site, make_unittest_source

from ebtf.core.records import BUILD_TREE, Status
from ebtf.suite.filters import DEFAULT_TARGETS

FAILS_ON_FIRST_ATTEMPT = """#include <cstdio>
#include <sys/stat.h>
int main() {{ if (mkdir("{}", 0700)) return 0; puts("F a.cc:1] Check failed: port is free"); return 1; }}
"""


@pytest.fixture(scope="module")
def installed_site(tmp_path_factory):
    """A site that installed with manual tests, a flaky test, and a test that imports a build dependency."""
    tmp_path = tmp_path_factory.mktemp("selection")
    site = Site(tmp_path)
    for name in ("listed_test", "unlisted_test", "in_manual_suite_test", "no_longer_listed_test"):
        site.add_test(name, make_unittest_source(good="pass"), tags=["manual"])
    site.append_to_source("tensorflow/python/BUILD", 'test_suite(name = "suite", tests = [":listed_test"])\n')
    site.append_to_source(
        "tensorflow/python/BUILD", 'test_suite(name = "s", tests = [":in_manual_suite_test"], tags = ["manual"])\n'
    )
    site.append_to_source("tensorflow/python/BUILD", 'test_suite(name = "out", tests = [":no_longer_listed_test"])\n')
    for suite_name in ("removed", "restored"):
        site.add_test(f"{suite_name}_member_test", make_unittest_source(good="pass"))
        rule = f'test_suite(name = "{suite_name}", tests = [":{suite_name}_member_test"])\n'
        site.append_to_source("tensorflow/python/BUILD", rule)
    negative_patterns = [f"-//tensorflow/python:{name}" for name in ("out", "removed", "restored_member_test")]
    site.set_parameters(test_targets=[*DEFAULT_TARGETS, *negative_patterns, "//tensorflow/python:restored"])
    site.set_parameters(testopts="--test_size_filters=small")
    site.add_test("once_test", FAILS_ON_FIRST_ATTEMPT.format(tmp_path / "once"))
    site.add_test("tool_test", "import minitool\n" + make_unittest_source(good="pass"))
    fakes.write_file(tmp_path / "tools/minitool.py", "")
    site.write_module("tools", "1", tmp_path, PYTHONPATH="tools")
    site.edit_easyconfig("('Bazel', 'demo')", "('Bazel', 'demo'), ('tools', 'demo')")
    site.set_parameters(preconfigopts="export TF_SYSTEM_LIBS= && ")

    site.output = site.assert_success().stdout
    return site


@pytest.mark.xdist_group("selection")
def test_manual_test_is_selected_only_through_selected_suite(installed_site):
    records = installed_site.load_records()
    assert {name for name in records if "listed" in name or "manual" in name} == {"listed_test"}


@pytest.mark.xdist_group("selection")
def test_suite_in_test_targets_removes_or_restores_its_members(installed_site):
    records = installed_site.load_records()
    assert records["removed_member_test"].status is Status.SKIPPED
    assert records["restored_member_test"].status is Status.PASSED


@pytest.mark.xdist_group("selection")
def test_test_that_passes_on_retry_is_flaky(installed_site):
    records = installed_site.load_records()
    assert records["once_test"].status is Status.FLAKY
    assert (
        records["once_test"].message
        == "Passed when rerun serially. First attempt: F a.cc:1] Check failed: port is free"
    )


@pytest.mark.xdist_group("selection")
def test_test_that_imports_build_dependency_runs_in_build_tree(installed_site):
    records = installed_site.load_records()
    assert (records["tool_test"].status, records["tool_test"].tested_against) == (Status.PASSED, BUILD_TREE)


@pytest.mark.xdist_group("selection")
def test_system_libs_in_preconfigopts_take_precedence(installed_site):
    assert "system libraries: none" in installed_site.output
    assert "bundled: snappy (the easyconfig sets TF_SYSTEM_LIBS without it)" in installed_site.output


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"test_tag_filters_cpu": "no_such_tag"}, "No test is selected"),
        (
            {"test_targets": ["//tensorflow/python:math_opz_test"]},
            "cannot load all of //tensorflow/python:math_opz_test",
        ),
        ({"testopts": "--test_timout=5"}, "rejects the test options"),
    ],
    ids=["tag", "target", "option"],
)
def test_misspelled_selection_is_rejected_before_compilation(tmp_path, parameters, message):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    site.set_parameters(**parameters)
    site.assert_rejected(message)
    assert not site.has_compiled_objects()


def test_missing_import_is_rejected_before_compilation(tmp_path):
    site = Site(tmp_path)
    site.append_to_source("tensorflow/python/test_data.py", "import from_a_helper\n")
    site.add_test(
        "optional_test",
        "try:\n    import optional\nexcept ImportError:\n    pass\n" + make_unittest_source(good="pass"),
    )
    site.add_test("excluded_test", "import excluded\n")
    site.set_parameters(test_targets=["-//tensorflow/python:excluded_test"], prebuildopts="true && ")
    result = site.assert_rejected("from_a_helper: imported by //tensorflow/python:math_ops_test\nAdd those")
    assert "optional" not in result.stdout
    assert "excluded_test" not in result.stdout
    assert not site.has_compiled_objects()


def test_unmet_extension_requirement_is_rejected_before_compilation(tmp_path):
    site = Site(tmp_path)
    for name, requirements in {"board": ["absent", "later", "tensorflow"], "later": []}.items():
        (tmp_path / f"sources/{name}-1-py3-none-any.whl").write_bytes(build_wheel_content(name, "", requirements))
    options = {"source_tmpl": "%(name)s-1-py3-none-any.whl"}
    site.edit_easyconfig("exts_list = [", f"exts_list = [('board', '1', {options}),")
    site.edit_easyconfig("    }),\n]", f"    }}), ('later', '1', {options})]")
    site.edit_easyconfig("sanity_pip_check = False", "")
    site.assert_rejected("after compilation:\n        board 1 requires absent, which is not installed.\n    Add")
    assert not site.has_compiled_objects()


def test_many_analysis_errors_are_truncated(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    broken = '[cc_test(name = "broken%d_test" % n, size = "small", deps = [":gone"]) for n in range(181)]\n'
    site.append_to_source("tensorflow/core/BUILD", broken)
    result = site.assert_rejected("and 178 more. Nothing has been compiled yet.")
    assert max(map(len, result.stdout.splitlines())) < 600


def test_repository_rule_error_is_printed_with_cause(tmp_path):
    site = Site(tmp_path, form=STANDALONE_EASYCONFIG)
    rule = "def _run(ctx):\n    fail('Repository command failed\\nno numpy here')\n\nprobe = repository_rule(_run)\n"
    site.append_to_source("tensorflow/probe.bzl", rule)
    site.append_to_source("WORKSPACE", 'load("//tensorflow:probe.bzl", "probe")\nprobe(name = "probe")\n')
    site.append_to_source("tensorflow/c/BUILD", 'load("@probe//:rules.bzl", "anything")\n')
    site.assert_rejected(
        "Repository command failed no numpy here\n",
    )


def test_dry_run_of_current_easybuild_easyconfig_prints_tests_and_exclusions(tmp_path):
    site = Site(tmp_path)
    command = site.bin / "eb", "TensorFlow-2.18.1-foss-2024a.eb", "-x", site.get_hook_option()
    result = support.run_offline(*command, env=site.env)
    assert "no attribute" not in result.stdout
    assert "-//tensorflow/c/eager:c_api_test_gpu" in result.stdout.partition("bazel test")[2]
    assert "  exclusion " in result.stdout
