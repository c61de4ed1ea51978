"""Run Bazel's loading, fetching and analysis phases on all targets, so that errors appear before the compilation."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ebtf.bazel.build_errors import get_event_label, is_build_failure
from ebtf.bazel.client import get_parsed_options
from ebtf.compile import code_generators, compiler_flags, downloads, git_downloads, pip_downloads, rules
from ebtf.compile.cache.option_inputs import OptionInputs
from ebtf.compile.config import BuildConfig
from ebtf.compile.import_check import raise_on_missing_imports, resolve_test_imports
from ebtf.compile.option_tracking import collect_test_options, get_testopts, track_option_inputs, write_build_salts
from ebtf.core.errors import EbtfError, format_truncated_list
from ebtf.core.source import get_wheel_target
from ebtf.core.versions import is_supported_python
from ebtf.diagnose.context import DiagnosisContext
from ebtf.diagnose.diagnosis import diagnose_log
from ebtf.exclusions import Policy
from ebtf.suite.discovery.selection import Selection, select_tests
from ebtf.suite.model import TestTarget
from ebtf.suite.parameters import TestParameters
from ebtf.suite.runner.device import BuildTree


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """The result of Bazel's analysis: the selected tests and the targets to build, or an error message."""

    tree: BuildTree
    selection: Selection | None = None  # None if tests are disabled
    error_message: str = ""
    has_failed_download: bool = False  # whether that is the cause of `error_message`
    download_variables: dict[str, str] = field(default_factory=dict)  # these direct pip and git to the download caches
    targets: list[str] = field(default_factory=list)  # the wheel, followed by the tests to compile with it
    query_targets: list[str] = field(default_factory=list)  # the same for aquery, which does not expand a test suite
    options: list[str] = field(default_factory=list)  # as parsed by Bazel, including those from every bazelrc
    option_inputs: OptionInputs = field(default_factory=OptionInputs)  # the files that the build options refer to

    @property
    def unfetched_dependencies(self) -> list[str]:
        """The Python dependencies of the tests that Bazel could not fetch."""
        return self.selection.unloaded_dependencies if self.selection else []


def run_analysis(
    config: BuildConfig, tree: BuildTree, parameters: TestParameters, download_caches: list[Path], log_file: Path
) -> Analysis:
    """Select the tests that `parameters` request, and analyse them and the wheel in `tree`.

    The network is used only if `download_caches` are incomplete. Bazel's output is written to `log_file`.
    Raise EbtfError if Bazel reports an error, or if a Python module that a test needs is missing.
    """
    variables = configure_stored_downloads(download_caches, tree, log_file)
    # The salts and `bazel test` change the configuration. After the analysis, each would make Bazel repeat it.
    cached_tree = tree.with_variables(variables)
    test_options = collect_test_options(config, cached_tree, parameters, log_file)
    parsed_options = cached_tree.bazel.expand_options("build", tree.options, log_file)
    write_build_salts(config, parsed_options)

    tree = replace(tree, parsed_options=parsed_options)
    analysis = _analyse_with_retargeted_generators(config, tree, parameters, variables, log_file)
    selection = analysis.selection
    if selection and not parameters.ignore_failure:
        raise_on_missing_imports(selection.missing_imports, _load_policy(config, selection))
    if analysis.error_message:
        raise EbtfError(analysis.error_message)

    build_options = analysis.options or tree.options
    analysis = replace(
        analysis,
        tree=replace(analysis.tree, parsed_options=build_options),
        option_inputs=track_option_inputs(
            config, build_options, test_options if _list_build_tree_tests(selection) else []
        ),
    )
    compiler_flags.raise_on_used_flags(config.context, analysis.tree, log_file)
    test_labels = _list_precompiled_tests(config, selection, parameters)
    rules.write_test_suite(config.context.source.root, test_labels)
    targets = [get_wheel_target(config.context.version)]
    if test_labels:
        targets.append(rules.TEST_SUITE_LABEL)
    return replace(analysis, targets=targets, query_targets=[targets[0], *test_labels])


def attempt_analysis(config: BuildConfig, tree: BuildTree, parameters: TestParameters, log_file: Path) -> Analysis:
    """Select the tests and analyse `tree` once. An EbtfError is not raised, but returned in `error_message`."""
    selection = None
    try:
        selection = select_build_tests(config, tree, parameters, log_file)
        options = _analyse_targets(config, tree, selection, parameters, log_file)
    except EbtfError as error:
        download_message = downloads.describe_failed_downloads(log_file)
        return Analysis(
            tree=tree,
            selection=selection,
            error_message=download_message or str(error),
            has_failed_download=bool(download_message),
        )
    return Analysis(tree=tree, selection=selection, options=options)


def select_build_tests(
    config: BuildConfig, tree: BuildTree, parameters: TestParameters, log_file: Path
) -> Selection | None:
    """Return the tests in `tree` that the easyconfig's `parameters` request, or None if tests are disabled."""
    if parameters.skip_reason:
        return None
    test_filter = parameters.create_filter(config.build, config.python_version)
    parsed_options = tree.parsed_options or tree.bazel.expand_options("build", tree.options, log_file)
    bazel = tree.bazel.with_parsed_options(parsed_options)
    selection = select_tests(bazel, config.context.source, test_filter, config.build, log_file)
    if not is_supported_python(config.python_version):
        for test in selection.suite.tests:
            test.build_tree_reason = f"Python {config.python_version} is too old for the test launcher"
    return replace(selection, missing_imports=resolve_test_imports(config.context, selection))


def configure_stored_downloads(download_caches: list[Path], tree: BuildTree, log_file: Path) -> dict[str, str]:
    """Return the variables with which pip and git in `tree` read from `download_caches`.

    Their configuration files are written to the directory of `log_file`.
    """
    return {
        **pip_downloads.configure_stored_packages(download_caches, log_file.with_name("pip.conf")),
        **git_downloads.configure_stored_clones(download_caches, log_file.with_name("config"), tree.bazel.env),
    }


def _analyse_with_retargeted_generators(
    config: BuildConfig, tree: BuildTree, parameters: TestParameters, variables: dict[str, str], log_file: Path
) -> Analysis:
    """Analyse `tree` with the code generators in the target configuration.

    Restore the source and analyse it again if the framework is still compiled twice, or after an error that the edit
    may have caused, which is any but a failed download.
    """
    source_edit = code_generators.retarget_generators(tree.bazel, tree.parsed_options)
    analysis = _analyse_with_download_caches(config, tree, parameters, variables, log_file)
    if not source_edit or analysis.has_failed_download:
        return analysis
    analysed_tree = analysis.tree.with_variables(analysis.download_variables)
    wheel_label = get_wheel_target(config.context.version)
    if analysis.error_message or code_generators.has_exec_framework(analysed_tree, wheel_label, log_file):
        source_edit.revert()
        return _analyse_with_download_caches(config, tree, parameters, variables, log_file)
    return analysis


def _analyse_with_download_caches(
    config: BuildConfig, tree: BuildTree, parameters: TestParameters, variables: dict[str, str], log_file: Path
) -> Analysis:
    """Analyse `tree` with the `variables` that select the download caches, and again without if a fetch fails."""

    def attempt_with_caches() -> Analysis:
        analysis = attempt_analysis(config, tree.with_variables(variables), parameters, log_file)
        return replace(analysis, download_variables=variables)

    cached_analysis = attempt_with_caches()
    if not variables or not (cached_analysis.unfetched_dependencies or downloads.find_failed_repositories(log_file)):
        return cached_analysis
    online_analysis = attempt_analysis(config, tree, parameters, log_file.with_stem(f"{log_file.stem}-online"))
    if not online_analysis.has_failed_download:
        return online_analysis
    # Without a network, that attempt also fails to download what the caches have, and deletes Bazel's copies of it.
    return cached_analysis if cached_analysis.error_message else attempt_with_caches()


def _analyse_targets(
    config: BuildConfig, tree: BuildTree, selection: Selection | None, parameters: TestParameters, log_file: Path
) -> list[str]:
    """Analyse the wheel and the build-tree tests in `selection`, and return the options that Bazel parsed.

    Raise EbtfError if the analysis fails for the wheel or for a test that must pass.
    """
    wheel_label = get_wheel_target(config.context.version)
    required_tests, optional_labels = _partition_tests(config, selection, parameters)
    required_labels = {wheel_label, *required_tests}
    if selection and (testopts := get_testopts(config, parameters)):
        tree.bazel.check_test_options(testopts, log_file)

    options = [*tree.options, "--nobuild", "--keep_going"]
    events = list(tree.bazel.stream_events("build", options, sorted(required_labels | optional_labels), log_file))
    if _has_succeeded(events):
        return get_parsed_options(events)
    failed_labels = {get_event_label(event) for event in events if is_build_failure(event)}
    failed_required_labels = failed_labels & required_labels
    if not failed_required_labels and failed_labels & optional_labels:
        return get_parsed_options(events)

    reported_labels = sorted(failed_required_labels, key=lambda label: (label != wheel_label, label))  # wheel first
    label_list = format_truncated_list(reported_labels or [wheel_label])
    diagnosis_context = DiagnosisContext.from_environment(config.context.version, config.context.env)
    diagnosis_context.patches = config.context.patches
    diagnosis_context.robot_path = config.context.robot_path
    explanation = diagnose_log(log_file, diagnosis_context) or f"Log: {log_file}"
    raise EbtfError(f"Bazel cannot build {label_list}. Nothing has been compiled yet.\n{explanation}")


def _has_succeeded(events: list[dict]) -> bool:
    """Return whether the build `events` of a Bazel command report exit code 0, for which Bazel omits the code."""
    exit_codes = (event["finished"].get("exitCode", {}) for event in events if "finished" in event)
    return any(not exit_code.get("code") for exit_code in exit_codes)


def _partition_tests(
    config: BuildConfig, selection: Selection | None, parameters: TestParameters
) -> tuple[set[str], set[str]]:
    """Return the labels of the build-tree tests in `selection` that must build, and of those that may fail to.

    A test that is skipped on every device is in neither set. With --ignore-test-failure no test must build.
    """
    policy = _load_policy(config, selection)
    required_labels = set()
    optional_labels = set()
    for test in _list_build_tree_tests(selection):
        exclusions = (policy.resolve_exclusion(test.label, device) for device in test.devices)
        if all(exclusion and exclusion.expect == "skip" for exclusion in exclusions):
            continue
        if not parameters.ignore_failure and policy.must_pass(test.label, test.devices):
            required_labels.add(test.label)
        else:
            optional_labels.add(test.label)
    return required_labels, optional_labels


def _list_precompiled_tests(config: BuildConfig, selection: Selection | None, parameters: TestParameters) -> list[str]:
    """Return the labels to compile with the wheel: the build-tree tests in `selection` that must pass on this node."""
    if not selection or parameters.ignore_failure:
        return []
    policy = _load_policy(config, selection)
    node_devices = {"cpu", "gpu"} if config.node.gpus else {"cpu"}
    labels = []
    for test in _list_build_tree_tests(selection):
        devices = sorted(node_devices.intersection(test.devices))
        if devices and policy.must_pass(test.label, devices):
            labels.append(test.label)
    return labels


def _list_build_tree_tests(selection: Selection | None) -> list[TestTarget]:
    """Return the tests in `selection` that run in the build tree, and not against the installation."""
    return [test for test in selection.suite.tests if test.build_tree_reason] if selection else []


def _load_policy(config: BuildConfig, selection: Selection | None) -> Policy:
    """Load the exclusions for the build and the node in `config`, with the skip patterns of `selection`."""
    return Policy.load(config.build, config.node, selection.suite.skip_patterns if selection else ())
