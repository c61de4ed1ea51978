"""The usage checks that only read the installed packages' metadata and files."""

import os
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ebtf.core.errors import MAX_LISTED_NAMES, format_truncated_list
from ebtf.core.records import CaseResult, Status, TestResult
from ebtf.verify.usage.inventory import TENSORFLOW_PACKAGES, Inventory
from ebtf.verify.usage.packages import Distribution, is_importable_from
from ebtf.verify.usage.results import add_cases, create_case, create_result

# `python -m venv` and virtualenv install these into every environment.
SEED_PACKAGES = ("pip", "setuptools", "wheel")


def check_requirements(inventory: Inventory) -> TestResult:
    """Check that each requirement is installed, has a matching version, and still has its files."""
    if not inventory.required_distributions:
        return create_result(Status.SKIPPED, "TensorFlow was installed without metadata")
    errors = {item.name: _describe_missing_files(item) for item in inventory.required_distributions}
    for dependent, requirement in inventory.requirements:
        name = canonicalize_name(requirement.name)
        errors[name] = errors.get(name) or _describe_unmet_requirement(dependent, requirement, inventory)
    result = add_cases(create_result(Status.PASSED), [create_case(name, error) for name, error in errors.items()])
    if len(result.failed_cases) < 2:
        return result
    message = "; ".join(case.message for case in result.failed_cases[:MAX_LISTED_NAMES])
    return add_cases(create_result(Status.FAILED, message), result.cases)


def _describe_unmet_requirement(dependent: str, requirement: Requirement, inventory: Inventory) -> str:
    """Return why `requirement` of `dependent` is not met in `inventory`, or "" if it is."""
    description = f"{dependent} requires {requirement.name}{requirement.specifier}"
    distribution = inventory.get_distribution(requirement.name)
    if not distribution:
        return f"{description}, which is not installed"
    try:
        is_match = requirement.specifier.contains(Version(distribution.version), prereleases=True)
    except InvalidVersion:
        is_match = not requirement.specifier
    return "" if is_match else f"{description}, but {distribution.location} has version {distribution.version}"


def _describe_missing_files(distribution: Distribution) -> str:
    """Return a message that names the missing packages of `distribution`, or any missing file of TensorFlow."""
    location = distribution.location
    missing_paths = [name for name in distribution.import_names if not is_importable_from(location, name)]
    # A conda package is assembled after pip has written the list of files.
    if not missing_paths and (distribution.source.read_text("INSTALLER") or "").strip() != "conda":
        files = [path for path in distribution.files if path.parts[0] in TENSORFLOW_PACKAGES]
        missing_files = [path for path in files if not os.path.exists(location / path)]
        missing_paths = sorted({str(_find_outermost_missing_path(location, path)) for path in missing_files})
    if not missing_paths:
        return ""
    return f"{distribution.name} is incomplete: {location} lacks {format_truncated_list(missing_paths)}"


def _find_outermost_missing_path(location: Path, path: PurePosixPath) -> PurePosixPath:
    """Return the shortest prefix of the missing `path` that does not exist in `location`."""
    return next((parent for parent in reversed(path.parents) if not os.path.exists(location / parent)), path)


def check_shadowing(inventory: Inventory) -> TestResult:
    """Check that no other copy of a required package precedes the installation's own on the search path."""
    cases = []
    for name in sorted(inventory.required_names.difference(SEED_PACKAGES)):
        copies = [item for item in inventory.distributions if item.name == name]
        # TensorFlow's own directory overrides its dependencies, so a copy that it shadows is not the expected one.
        own_copies = [item for item in copies if item.location == inventory.location]
        dependency_copies = [item for item in copies if item.location not in inventory.user_directories]
        if expected := next(iter(own_copies or dependency_copies), None):
            cases.append(_check_first_copy(expected, copies, inventory))
    if not cases:
        return create_result(Status.SKIPPED, "TensorFlow has no installed requirement")
    return add_cases(create_result(Status.PASSED), cases)


def _check_first_copy(expected: Distribution, copies: list[Distribution], inventory: Inventory) -> CaseResult:
    """Return a case that fails if Python finds a package of `expected` elsewhere, unless it has the same version."""
    for location in inventory.search_path[: inventory.search_path.index(expected.location)]:
        if any(is_importable_from(location, name) for name in expected.import_names):
            version = next((item.version for item in copies if item.location == location), "of an unknown version")
            message = (
                f"{expected.name} {version} in {location} shadows the installation's "
                f"{expected.name} {expected.version} in {expected.location}"
            )
            return CaseResult(
                expected.name, Status.PASSED if version == expected.version else Status.FAILED, message=message
            )
    return create_case(expected.name, "")
