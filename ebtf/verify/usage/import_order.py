"""Check that the other native packages of the environment can be imported before and after TensorFlow.

Two libraries that export the same symbols, such as two copies of LLVM, often crash in only one order. Each import of
TensorFlow takes seconds, so all packages are tried in one process for each order, and separately only after a failure.
"""

from dataclasses import dataclass

from ebtf.core.records import CaseResult, Status, TestResult
from ebtf.verify.usage.inventory import GCS_PLUGIN_PACKAGE, TENSORFLOW_PACKAGES, Inventory
from ebtf.verify.usage.launcher import Launcher
from ebtf.verify.usage.packages import find_native_packages
from ebtf.verify.usage.results import add_cases, create_case, create_result

TENSORFLOW = "tensorflow"
IGNORED_PACKAGES = (*TENSORFLOW_PACKAGES, GCS_PLUGIN_PACKAGE)


@dataclass(frozen=True)
class _ImportFailure:
    """Why a sequence of imports failed."""

    message: str
    module_name: str  # the module that was being imported, or "" if the failure came later


def check_import_order(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Return a result with a case for each native package on the search path of `inventory`."""
    names = [name for name in find_native_packages(inventory.search_path) if name not in IGNORED_PACKAGES]
    if not names:
        return create_result(Status.SKIPPED, "the environment has no other native package")
    required_names = {name for item in inventory.required_distributions for name in item.import_names}
    cases = _ConflictSearch(launcher, required_names).check_packages(names)
    return add_cases(create_result(Status.PASSED), sorted(cases, key=lambda case: case.name))


class _ConflictSearch:
    """Finds the packages that conflict with TensorFlow. Those in `required_names` must also import on their own."""

    def __init__(self, launcher: Launcher, required_names: set[str]) -> None:
        self._launcher = launcher
        self._required_names = required_names
        self._failures: dict[tuple[str, ...], _ImportFailure | None] = {}

    def check_packages(self, names: list[str]) -> list[CaseResult]:
        """Return a case for each of `names`, or one for all of them if they only fail together."""
        failure = self._try_imports(*names, TENSORFLOW) or self._try_imports(TENSORFLOW, *names)
        if not failure:
            return [create_case(name, "") for name in names]
        if failure.module_name not in names and (own_failure := self._try_imports(TENSORFLOW)):
            return [create_case(TENSORFLOW, f"tensorflow fails without any other package: {own_failure.message}")]
        if len(names) == 1:
            return [self._describe_conflict(names)]
        suspects = [failure.module_name] if failure.module_name in names else names[: len(names) // 2]
        cases = self._check_suspects(suspects) + self.check_packages([name for name in names if name not in suspects])
        if all(case.status is Status.PASSED for case in cases):
            cases.append(self._describe_conflict(names))
        return cases

    def _check_suspects(self, names: list[str]) -> list[CaseResult]:
        """Like `check_packages`, but do not import TensorFlow for a single package that fails on its own."""
        if len(names) == 1 and self._try_imports(*names):
            return [self._describe_conflict(names)]
        return self.check_packages(names)

    def _describe_conflict(self, names: list[str]) -> CaseResult:
        """Return the case for `names`, which fail in at least one order."""
        case_name = ", ".join(names)
        if own_failure := self._try_imports(*names):
            is_required = self._required_names.issuperset(names)
            message = f"`import {case_name}` fails without TensorFlow: {own_failure.message}"
            return CaseResult(case_name, Status.FAILED if is_required else Status.SKIPPED, message=message)
        descriptions = []
        for order in ([TENSORFLOW, *names], [*names, TENSORFLOW]):
            failure = self._try_imports(*order)
            descriptions.append(f"`import {', '.join(order)}` {f'fails ({failure.message})' if failure else 'works'}")
        return create_case(case_name, "; ".join(descriptions))

    def _try_imports(self, *names: str) -> _ImportFailure | None:
        """Import `names` in order in a new process, and return the failure, if any. Each order runs only once."""
        if names not in self._failures:
            result, module_name = self._launcher.run_steps("imports.import_modules", names=names)
            is_success = result.status is Status.PASSED
            self._failures[names] = None if is_success else _ImportFailure(result.message, module_name)
        return self._failures[names]
