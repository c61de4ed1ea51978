"""The stored test suite: the selected test targets, and the files that the Python tests require."""

import shlex
import shutil
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.records import BUILD_TREE, INSTALLED
from ebtf.core.results import METADATA_DIRECTORY, BuildInfo
from ebtf.suite.discovery.packages import TestPackages
from ebtf.suite.filters import TEST_SIZES
from ebtf.suite.settings import ExecutionSettings
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import SchemaError, from_json_value, json_keys

FORMAT_VERSION = 4
FORMAT_1_RENAMED_PACKAGES = {"xla": "tensorflow/compiler/xla", "tsl": "tensorflow/tsl"}


def _validate_size(size: str) -> None:
    """Raise SchemaError unless `size` is a Bazel test size."""
    if size not in TEST_SIZES:
        raise SchemaError(f"expected one of {', '.join(TEST_SIZES)}")


@json_keys(
    label="label",
    devices="devices",
    size="size",
    shard_count="shards",
    tags="tags",
    flaky="flaky",
    build_tree_reason="needs_tree",
    main_file="main",
    args="args",
    env="env",
    files="files",
    forkable="forkable",
    rule_kind="kind",
)
@dataclass
class TestTarget:
    """One selected test target, with the inputs that are required to run it."""

    __test__ = False  # not a pytest class

    label: str
    devices: list[str]  # "cpu", "gpu" or both
    _: KW_ONLY
    size: Annotated[str, _validate_size] = "small"
    shard_count: int = 1
    tags: list[str] = field(default_factory=list)
    flaky: bool = False  # the attribute of that name in its BUILD file
    build_tree_reason: str = ""  # why it cannot run against the installation; empty if it can
    main_file: str = ""
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # like main_file, relative to Suite.files_directory
    forkable: bool = False  # whether the fork server may run it
    rule_kind: str = ""  # such as py_test

    @property
    def tested_against(self) -> str:
        """The TensorFlow that this test runs against: INSTALLED or BUILD_TREE."""
        return BUILD_TREE if self.build_tree_reason else INSTALLED


@json_keys(
    build="build",
    tests="tests",
    search_patterns="scope",
    discovered_labels="labels",
    skip_patterns="skips",
    settings="settings",
    notes="notes",
    renamed_packages="renamed",
    files_directory=None,
)
@dataclass(kw_only=True)
class Suite:
    """The selected tests of one build, with their settings and files."""

    build: BuildInfo
    tests: list[TestTarget]
    search_patterns: list[str]  # the target patterns that were queried
    discovered_labels: list[str]  # every test that search_patterns match, selected or not
    skip_patterns: list[str] = field(default_factory=list)  # the negative patterns of the easyconfig's test_targets
    settings: ExecutionSettings = field(default_factory=ExecutionSettings)
    notes: list[str] = field(default_factory=list)
    renamed_packages: dict[str, str] = field(default_factory=dict)  # see TestPackages.find_renamed_packages
    files_directory: Path = Path()  # the source tree until the suite is saved; then the suite's own directory

    @property
    def packages_directory(self) -> Path:
        """The directory of a stored suite that contains the Python packages that only its tests require."""
        return self.files_directory.with_name("packages")

    def save_with_installation(self, installation: Installation, packages: TestPackages) -> None:
        """Store the suite in `installation`, with those of `packages` that the installation does not provide."""
        self.renamed_packages = packages.find_renamed_packages(Path(installation.build.location))
        packages_directory = installation.metadata_directory / "suite" / "packages"
        if copied_modules := packages.copy_missing(installation, packages_directory):
            self.notes.append(f"Python packages copied from Bazel for the tests only: {', '.join(copied_modules)}.")
        self.save(installation.metadata_directory)

    def save(self, metadata_directory: Path) -> None:
        """Write suite.json and the test files below `metadata_directory`, and update `files_directory`."""
        suite_directory = metadata_directory / "suite"
        relative_paths = {path for test in self.tests for path in test.files}
        for relative_path in relative_paths:
            target_path = suite_directory / "files" / relative_path
            target_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.files_directory / relative_path, target_path)
        save_json(suite_directory / "suite.json", FORMAT_VERSION, self)
        self.files_directory = suite_directory / "files"

    @classmethod
    def load(cls, path: Path) -> Suite:
        """Read the suite at `path`: an installation directory, or a directory that contains suite.json."""
        for suite_directory in (path, path / METADATA_DIRECTORY / "suite"):
            suite_file = suite_directory / "suite.json"
            if suite_file.is_file():
                suite = load_json(suite_file, FORMAT_VERSION, "a suite", cls, _migrate_suite)
                suite.files_directory = suite_directory.absolute() / "files"
                return suite
        raise EbtfError(
            f"{path} has no stored test suite: it was installed without tests, or by another easyblock. "
            "Use `ebtf test --source DIR --python PY`."
        )


def _migrate_suite(content: dict[str, Any]) -> None:
    """Edit the parsed `content` of a suite.json of any format to match the keys of `Suite`."""
    content.setdefault("renamed", FORMAT_1_RENAMED_PACKAGES)
    # Formats 1 and 2 have no settings, only an argument list for each device.
    arguments_by_device = from_json_value(dict[str, list[str]], content.pop("options", {}))
    options = {device: shlex.join(arguments) for device, arguments in arguments_by_device.items()}
    content.setdefault("settings", {"options": options})
