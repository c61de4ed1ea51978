"""Results about a module as a whole: it could not be examined, or its easyconfig could not be read."""

from pathlib import Path

from ebtf.core.errors import EbtfError, UnsupportedEasyconfigError
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.util import logs

MODULE_LABEL = "//verify:module"
EASYCONFIG_LABEL = "//verify:easyconfig"
UNKNOWN_VERSION = "unknown"


def create_failed_run(module_name: str, message: str, output_directory: Path, log_text: str = "") -> RunResults:
    """Return a run that fails with `message`, for `module_name`. `log_text` is written to `output_directory`."""
    log_path = "error.log" if log_text else ""
    if log_text:
        (output_directory / log_path).write_text(logs.sanitize_text(log_text), encoding="utf-8")
    record = TestResult(MODULE_LABEL, Status.FAILED, message=message, log_path=log_path)
    return _create_run(module_name, record, output_directory)


def create_pending_run(module_name: str, output_directory: Path) -> RunResults:
    """Return the failing placeholder for a run of `module_name` that has not finished."""
    message = "The run was interrupted before it finished this module."
    record = TestResult(MODULE_LABEL, Status.NOT_RUN, message=message, details={"pending": True})
    return _create_run(module_name, record, output_directory)


def _create_run(module_name: str, record: TestResult, output_directory: Path) -> RunResults:
    build = BuildInfo(UNKNOWN_VERSION, module=module_name)
    return RunResults(build=build, node=Node.detect(), records=[record], output_directory=output_directory)


def create_easyconfig_results(error: EbtfError | None) -> list[TestResult]:
    """Return the result for an easyconfig that was not read because of `error`, or none if `error` is None."""
    if not error:
        return []
    if isinstance(error, UnsupportedEasyconfigError):
        return [TestResult(EASYCONFIG_LABEL, Status.SKIPPED, message=str(error))]
    return [TestResult(EASYCONFIG_LABEL, Status.FAILED, message=f"EasyBuild cannot read the easyconfig: {error}")]
