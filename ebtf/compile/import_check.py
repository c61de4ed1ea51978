"""Check before the compilation that the modules which the Python tests import will be available."""

from collections import defaultdict

from ebtf.compile.context import BuildContext
from ebtf.core.errors import EbtfError, format_truncated_list
from ebtf.core.probe import find_missing_modules
from ebtf.exclusions import Policy
from ebtf.suite.discovery.imports import find_required_modules
from ebtf.suite.discovery.selection import Selection
from ebtf.suite.model import Suite, TestTarget
from ebtf.suite.runner.dependencies import find_supplied_modules


def resolve_test_imports(context: BuildContext, selection: Selection) -> dict[str, list[TestTarget]]:
    """Return `{module: importing tests}` for the modules that tests in `selection` need and that nothing provides.

    A test that imports a module which only the build environment of `context` has is set to run in the build tree.
    """
    if context.pip_downloads_requirements:  # the packages of the installation are not known yet
        return {}
    provided_modules = {"tensorflow", *selection.packages.module_names, *find_supplied_modules()}
    for extension in context.extensions:
        provided_modules.update(map(_get_top_level_name, extension.modules))
    tests_by_module = _group_tests_by_import(selection.suite)

    external_modules = tests_by_module.keys() - provided_modules
    missing_at_runtime = find_missing_modules(context.python, context.runtime_environment, external_modules)
    missing_in_bazel = missing_at_runtime - selection.packages.build_tree_modules
    unavailable_modules = find_missing_modules(context.python, context.env, missing_in_bazel)
    for module in sorted(missing_at_runtime - unavailable_modules):
        for test in tests_by_module[module]:
            test.build_tree_reason = f"it imports {module}, which is available only during the build"
    return {module: tests_by_module[module] for module in sorted(unavailable_modules)}


def raise_on_missing_imports(missing_imports: dict[str, list[TestTarget]], policy: Policy) -> None:
    """Raise EbtfError if `missing_imports`, from `resolve_test_imports`, has a test that must pass under `policy`."""
    lines = []
    for module, tests in missing_imports.items():
        required_labels = [test.label for test in tests if policy.must_pass(test.label, test.devices)]
        if required_labels:
            lines.append(f"    {module}: imported by {format_truncated_list(required_labels)}")
    if lines:
        cause = "Tests import modules that neither the easyconfig nor Bazel provides. Nothing has been compiled yet."
        raise EbtfError("\n".join([cause, *lines, "Add those packages to exts_list, or exclude the tests."]))


def _group_tests_by_import(suite: Suite) -> dict[str, list[TestTarget]]:
    """Return `{top-level module: importing tests}` for the tests in `suite` that run against the installation."""
    tests_by_module = defaultdict(list)
    for test in suite.tests:
        if not test.build_tree_reason:
            modules = find_required_modules(suite.files_directory, test.main_file, test.files)
            for module in set(map(_get_top_level_name, modules)):
                tests_by_module[module].append(test)
    return tests_by_module


def _get_top_level_name(module: str) -> str:
    return module.partition(".")[0]
