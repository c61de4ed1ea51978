"""Check that TensorFlow's shared libraries and the easyconfig's extensions load."""

from pathlib import Path

from ebtf.core.records import CaseResult, Status, TestResult
from ebtf.verify.usage.inventory import GCS_PLUGIN_PACKAGE, TENSORFLOW_PACKAGES, Inventory
from ebtf.verify.usage.launcher import Launcher
from ebtf.verify.usage.results import add_cases

LITE_DIRECTORY = Path("tensorflow/lite/python")
LITE_INTERPRETER = LITE_DIRECTORY / "interpreter_wrapper/_pywrap_tensorflow_interpreter_wrapper.so"


def check_extensions(inventory: Inventory, launcher: Launcher) -> TestResult:
    """Load each shared library in TensorFlow's package, and import each extension of the easyconfig."""
    location = inventory.location
    paths = [path.relative_to(location) for name in TENSORFLOW_PACKAGES for path in (location / name).rglob("*.so")]
    skip_reasons = {str(path): _get_skip_reason(path, location) for path in sorted(paths)}
    extensions = inventory.build.extensions
    result = launcher.run_function(
        "extensions.check_extensions",
        location=location,
        libraries=[path for path, reason in skip_reasons.items() if not reason],
        import_names={name: names for name, names in extensions.items() if names and GCS_PLUGIN_PACKAGE not in names},
    )
    skipped_cases = [CaseResult(path, Status.SKIPPED, message=text) for path, text in skip_reasons.items() if text]
    return add_cases(result, skipped_cases)


def _get_skip_reason(path: Path, location: Path) -> str:
    """Return why the library at `path`, relative to `location`, is not meant to be loaded, or "" if it is."""
    if path.parts[1] == "include":
        return "a copy of another package's library among the headers"
    if path.name == "_xla_ops.so":
        return "TensorFlow's main library already registers these ops"
    if path.parent == LITE_DIRECTORY and (location / LITE_INTERPRETER).exists():
        return "part of a second build of TensorFlow Lite, which TensorFlow does not use"
    return ""
