"""Python packages that only tests need: supply those that ebtf depends on, and detect the others before the run."""

import importlib.metadata
import importlib.util
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ebtf.core.probe import find_missing_modules
from ebtf.core.results import BuildInfo
from ebtf.suite.discovery.imports import find_required_modules
from ebtf.suite.model import Suite, TestTarget

# Dependencies of ebtf that consist of one file, which every supported Python can import. TensorFlow's test_util
# imports portpicker inside a function, so the static analysis cannot tell which tests need it.
SUPPLIED_MODULES = ("portpicker",)
# The requirements of TensorFlow's wheel whose top-level module has another name.
_MODULE_BY_DISTRIBUTION = {"absl_py": "absl", "google_pasta": "pasta", "grpcio": "grpc", "protobuf": "google"}


def find_supplied_modules() -> dict[str, Path]:
    """Return the source file of each of `SUPPLIED_MODULES` that is installed beside ebtf, by module name."""
    specs = map(importlib.util.find_spec, SUPPLIED_MODULES)
    return {spec.name: Path(spec.origin) for spec in specs if spec and spec.origin}


def resolve_test_dependencies(
    suite: Suite, tests: Sequence[TestTarget], python: str, env: Mapping[str, str], supply_directory: Path
) -> dict[str, list[str]]:
    """Return, by label, the test-only modules that each of `tests` imports and that `python` cannot find in `env`.

    A missing module that ebtf supplies is copied to `supply_directory` instead. A module that is a part or a
    requirement of the installation is never returned: its absence is a fault, so its tests must run and fail.
    """
    modules_by_label = {test.label: _find_top_level_imports(suite, test) for test in tests}
    supplied_modules = find_supplied_modules()
    missing_modules = find_missing_modules(python, env, set(supplied_modules).union(*modules_by_label.values()))
    for name in missing_modules & supplied_modules.keys():
        shutil.copyfile(supplied_modules[name], supply_directory / f"{name}.py")
    if "tensorflow" in missing_modules:
        return {}

    missing_modules -= supplied_modules.keys() | _get_required_modules(suite.build)
    missing_modules -= {name.partition(".")[0] for name in suite.renamed_packages}
    return {
        label: sorted(modules & missing_modules)
        for label, modules in modules_by_label.items()
        if modules & missing_modules
    }


def _find_top_level_imports(suite: Suite, test: TestTarget) -> set[str]:
    """Return the top-level modules that `test` of `suite` imports unconditionally from the common search path."""
    if "PYTHONPATH" in test.env:
        return set()
    try:
        modules = find_required_modules(suite.files_directory, test.main_file, test.files)
    except OSError:  # the test fails with the same error when it runs
        return set()
    # A test may add a directory of its own files to sys.path.
    local_names = {part.removesuffix(".py") for path in test.files for part in path.split("/")} - {"tensorflow"}
    return {name.partition(".")[0] for name in modules} - local_names


def _get_required_modules(build: BuildInfo) -> set[str]:
    """Return the top-level modules of the easyconfig's extensions and of the wheel's requirements, for `build`."""
    names: set[str] = set()
    for distribution in importlib.metadata.distributions(path=[build.location]):
        if re.match(r"tensorflow|tf.nightly", distribution.metadata.get("Name", ""), re.IGNORECASE):
            requirements = [text for text in distribution.requires or [] if not re.search(r"\bextra *==", text)]
            names.update(re.split(r"[^\w.-]", text)[0].lower().replace("-", "_") for text in requirements)
    extension_modules = {module.partition(".")[0] for modules in build.extensions.values() for module in modules}
    return extension_modules | {_MODULE_BY_DISTRIBUTION.get(name, name) for name in names}
