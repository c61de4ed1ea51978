"""Load the installation and the test suite for `ebtf test`: stored, from a source tree, or from an easyconfig."""

import argparse
import os
import shutil
from dataclasses import replace
from pathlib import Path

from ebtf.bazel.client import require_executable
from ebtf.cli.tensorflow_loader import load_stored_build, probe_module, select_bazel
from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.modules import LoadedModule
from ebtf.core.probe import probe_tensorflow
from ebtf.core.results import METADATA_DIRECTORY
from ebtf.core.source import SourceTree
from ebtf.core.versions import parse_version
from ebtf.host.node import Node
from ebtf.suite.discovery.source_tree import TestDiscovery, validate_packages
from ebtf.suite.filters import TestFilter, create_test_filter
from ebtf.suite.model import Suite
from ebtf.suite.settings import ExecutionSettings

DEFAULT_TEST_SIZES = "small"
DEFAULT_PATTERN = "//tensorflow/python/..."


def load_stored_suite(installation: Installation, requested_bazel: str | None) -> tuple[Installation, Suite]:
    """Return `installation`, set up to use `requested_bazel` if given, and its stored test suite."""
    select_bazel(installation, requested_bazel)
    suite = Suite.load(installation.prefix)
    return installation, replace(suite, build=replace(suite.build, module=installation.build.module))


def find_stored_suite(module: LoadedModule, args: argparse.Namespace) -> Path | None:
    """Return the prefix of `module` if it has a stored test suite, unless `args` asks to discover the tests again."""
    if module.easyconfig or args.source or args.download or args.query_option or not module.prefix:
        return None
    return module.prefix if (module.prefix / METADATA_DIRECTORY / "suite").is_dir() else None


def link_stored_suite(
    module: LoadedModule, prefix: Path, requested_bazel: str | None, output_directory: Path
) -> tuple[Installation, Suite]:
    """Return the suite that is stored in `prefix`, and its installation with the variables that `module` sets now.

    Both are put into `output_directory`, so that Slurm tasks and `ebtf triage` use the same environment.
    """
    stored = Installation.load(prefix)
    build = probe_module(module, stored.build).build
    installation = replace(stored, prefix=output_directory, build=build, variables=module.variables)
    installation.save()
    (installation.metadata_directory / "suite").symlink_to(stored.metadata_directory / "suite")
    return load_stored_suite(installation, requested_bazel)


def create_suite_from_source(
    args: argparse.Namespace, patterns: list[str], node: Node, output_directory: Path
) -> tuple[Installation, Suite]:
    """Return the TensorFlow of `args.python`, and a suite of the tests in `args.source` that match `patterns`.

    The suite is selected for the architecture of `node`, and stored in `output_directory`.
    """
    source = SourceTree(args.source.absolute())
    validate_packages(source, patterns)
    require_executable(args.bazel or "bazel", os.environ)
    probe_result = probe_tensorflow(args.python or "python", os.environ)
    installation = Installation.from_external(probe_result.build, output_directory)
    select_bazel(installation, args.bazel or shutil.which("bazel"))

    size_options = [f"--test_size_filters={args.sizes or DEFAULT_TEST_SIZES}"]
    test_filter = create_test_filter(
        probe_result.build,
        probe_result.python_version,
        node.arch,
        patterns or [DEFAULT_PATTERN],
        {"cpu": args.tags},
        {"cpu": size_options, "gpu": size_options},
    )
    discovery = _create_discovery(args, installation, source, probe_result.python_version)
    return installation, _store_python_tests(discovery, test_filter, installation, ExecutionSettings())


def create_suite_from_easyconfig(
    args: argparse.Namespace, module: LoadedModule, output_directory: Path
) -> tuple[Installation, Suite]:
    """Return the TensorFlow of `module`, and a suite of its easyconfig's tests stored in `output_directory`."""
    from ebtf.easybuild.installed import load_bazel_variables, read_installed_easyconfig  # slow to import

    stored_build = load_stored_build(module)
    installation = Installation(output_directory, stored_build, module.variables)

    def select_easyconfig_bazel(version: str) -> None:
        nonlocal installation
        if version and (variables := load_bazel_variables(module, version)):
            installation = installation.with_bazel_from(variables)
        select_bazel(installation, args.bazel)
        require_executable(installation.bazel, installation.get_bazel_environment())

    with read_installed_easyconfig(
        module, args.eb_option, with_source=not args.source, select_bazel=select_easyconfig_bazel
    ) as easyconfig:
        probe_result = probe_module(module, stored_build if stored_build.version else easyconfig.build)
        build = probe_result.build
        installation = replace(installation, build=build)

        parameters = easyconfig.parameters
        if parameters.skip_reason:  # the easyconfig disables its tests, but the user has now requested them
            parameters = replace(parameters, targets=parameters.targets or None, tag_filters={})
        test_filter = parameters.create_filter(build, probe_result.python_version)
        settings = parameters.settings.with_variables(installation.variables)
        source = easyconfig.source or SourceTree(args.source.absolute())
        discovery = _create_discovery(args, installation, source, probe_result.python_version)
        return installation, _store_python_tests(discovery, test_filter, installation, settings)


def _create_discovery(
    args: argparse.Namespace, installation: Installation, source: SourceTree, python_version: str
) -> TestDiscovery:
    """Return the test discovery for `source`. Raise EbtfError if `installation` has a different minor version."""
    build = installation.build
    if parse_version(build.version)[:2] != parse_version(source.version)[:2]:
        raise EbtfError(
            f"The source tree is TensorFlow {source.version}, but {build.python} imports TensorFlow {build.version}. "
            "Pass a source tree of the same minor version to --source."
        )
    return TestDiscovery(
        source=source,
        bazel_executable=installation.bazel,
        env={"PYTHON_BIN_PATH": build.python, **installation.get_bazel_environment()},
        log_path=installation.prefix / "query.log",
        python_version=python_version,
        allow_download=args.download or bool(args.query_option),
        bazel_options=args.query_option,
    )


def _store_python_tests(
    discovery: TestDiscovery, test_filter: TestFilter, installation: Installation, settings: ExecutionSettings
) -> Suite:
    """Store the Python tests of `discovery` that match `test_filter` with `installation`, and return their suite.

    `installation.prefix` is the output directory, which can then be passed to `ebtf test` like any installation.
    """
    with discovery.select_tests(test_filter.restrict_to_python(), installation.build) as selection:
        suite = replace(selection.suite, settings=settings)
        suite.save_with_installation(installation, selection.packages)
    installation.save()
    return suite
