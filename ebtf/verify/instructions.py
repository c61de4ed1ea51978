"""Check that TensorFlow was compiled for the instruction set extensions that were requested, and that this CPU has.

The binaries do not show this, because oneDNN and other libraries contain code for every CPU and dispatch at run time.
At start-up, however, TensorFlow logs the extensions that the CPU supports and that it was not compiled for.
"""

import re
import signal
from collections.abc import Collection, Sequence
from pathlib import Path

from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.core.worker_process import describe_exit_code
from ebtf.host.node import Node
from ebtf.util import logs

LABEL = "//verify/audit:instructions"
CPU_SUPPORT_LABEL = "//verify/audit:cpu_support"
# Newer extensions are omitted, because some TensorFlow versions log them as unused even if they are enabled.
LOGGED_INSTRUCTIONS = ("SSE4.1", "SSE4.2", "AVX", "AVX2", "FMA", "AVX512F")
# Compilers use these without intrinsics. Later x86 extensions are omitted, because old kernels do not list them.
INSTRUCTIONS_BY_MACRO = {
    "__SSE4_1__": "SSE4.1",
    "__SSE4_2__": "SSE4.2",
    "__AVX__": "AVX",
    "__AVX2__": "AVX2",
    "__FMA__": "FMA",
    "__AVX512F__": "AVX512F",
    **{f"__{name}__": name for name in ("AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL", "AVX512VBMI")},
    **{f"__{name}__": name for name in ("BMI2", "F16C", "FMA4", "SSE4A")},
    "__ARM_FEATURE_SVE": "SVE",
    "__ARM_FEATURE_SVE2": "SVE2",
}
_UNUSED_INSTRUCTIONS_MESSAGE = re.compile(
    r"(?:not compiled to use|instructions in performance-critical operations|enable the following instructions):(.*)"
)
_UNSUPPORTED_INSTRUCTIONS_MESSAGE = re.compile(r"compiled to use (\S+) instructions, but these aren't available")
_MAX_LOG_BYTES = 1 << 20


def get_enabled_instructions(macro_definitions: str) -> list[str]:
    """Return the extensions that a compiler enables, given `macro_definitions`, the output of its `-dM -E`."""
    return [name for macro, name in INSTRUCTIONS_BY_MACRO.items() if f"#define {macro} " in macro_definitions]


def find_machine_flags(bazel_options: Sequence[str]) -> list[str]:
    """Return the -march and -mno-* compiler flags in `bazel_options`."""
    options = [option for option in bazel_options if option.startswith(("--copt=", "--cxxopt=", "--per_file_copt="))]
    return [flag for option in options for flag in re.findall(r"[=@,](-m(?:no-|arch=)[\w.-]+)", option)]


def get_cpu_flag(instruction_name: str) -> str:
    """Return the name of the extension `instruction_name` in /proc/cpuinfo and in archspec."""
    return instruction_name.lower().replace(".", "_")


def read_unused_instructions(log_path: Path) -> list[str]:
    """Return the extensions that TensorFlow's output in `log_path` reports as supported but not compiled for."""
    if not log_path.is_file():
        return []
    match = _UNUSED_INSTRUCTIONS_MESSAGE.search(logs.read_excerpt(log_path, _MAX_LOG_BYTES))
    if not match:
        return []
    tokens = re.split("[ ,]", match[1])
    return [name for name in LOGGED_INSTRUCTIONS if name in tokens]


def audit_instructions(build: BuildInfo, node: Node, import_log: Path) -> TestResult:
    """Return a result that fails if `import_log` reports as unused an extension that `build` and `node` both have."""
    requested = [name for name in LOGGED_INSTRUCTIONS if name in build.instructions]
    expected = [name for name in requested if get_cpu_flag(name) in node.features]
    if not expected:
        message = "the compiler flags of this build are unknown, or enable no x86 extension that this CPU supports"
        return TestResult(label=LABEL, status=Status.SKIPPED, message=message)
    missing = [name for name in read_unused_instructions(import_log) if name in expected]
    if missing:
        message = f"TensorFlow was compiled without {', '.join(missing)}, which the toolchain's flags enable"
        return TestResult(label=LABEL, status=Status.FAILED, message=message)
    return TestResult(label=LABEL, status=Status.PASSED, message=f"compiled for {', '.join(expected)}")


def audit_cpu_support(
    build: BuildInfo, cpu_flags: Collection[str], records: Sequence[TestResult], import_log: Path
) -> TestResult:
    """Return a result that fails if `build` uses an extension that is not in `cpu_flags`, which is empty if unknown.

    The evidence is `build.instructions`, TensorFlow's own error in `import_log`, and crashes in the checks' `records`.
    """
    missing = [name for name in build.instructions if cpu_flags and get_cpu_flag(name) not in cpu_flags]
    if not missing and import_log.is_file():
        missing = _UNSUPPORTED_INSTRUCTIONS_MESSAGE.findall(logs.read_excerpt(import_log, _MAX_LOG_BYTES))
    illegal_instruction_message = describe_exit_code(-signal.SIGILL)
    crashed_labels = [record.label for record in records if record.message == illegal_instruction_message]
    remedy = "Use a module for this node type, or rebuild with an --optarch value that suits every node"
    if missing:
        message = f"TensorFlow was compiled for {', '.join(missing)}, which this CPU lacks. {remedy}"
        return TestResult(CPU_SUPPORT_LABEL, Status.FAILED, message=message)
    if crashed_labels:
        message = f"{crashed_labels[0]} executed an instruction that this CPU lacks. {remedy}"
        return TestResult(CPU_SUPPORT_LABEL, Status.FAILED, message=message)
    if records[0].status is not Status.PASSED:
        return TestResult(CPU_SUPPORT_LABEL, Status.SKIPPED, message="TensorFlow's import failed")
    return TestResult(CPU_SUPPORT_LABEL, Status.PASSED)


def read_cpu_flags(node: Node) -> set[str]:
    """Return the CPU flags of `node`, which is this one. `node.features` has only those of its microarchitecture."""
    field_name = {"x86_64": "flags", "aarch64": "Features"}.get(node.arch)
    match = field_name and re.search(rf"^{field_name}\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(match[1].split()) if match else set()
