"""The audit of x86 instruction set extensions, on the start-up messages of several TensorFlow versions."""

import pytest

from ebtf.core import records
from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.host.node import Node
from ebtf.verify.instructions import audit_cpu_support, audit_instructions, get_enabled_instructions

AVX2_MACROS = "#define __AVX__ 1\n#define __AVX2__ 1\n"


@pytest.fixture
def run_audit(tmp_path):
    def audit_log(macro_definitions, log_text):
        (tmp_path / "import.log").write_text(log_text)
        build = BuildInfo(version="2.4.0", instructions=get_enabled_instructions(macro_definitions))
        node = Node(name="node1", arch="x86_64", features=["avx", "avx2", "avx512f"])
        return audit_instructions(build, node, tmp_path / "import.log")

    return audit_log


@pytest.mark.parametrize(
    "log_text",
    [
        "Your CPU supports instructions that this TensorFlow binary was not compiled to use: AVX2 FMA",
        "to use the following CPU instructions in performance-critical operations:  AVX2 AVX512F FMA",
        "To enable the following instructions: AVX512F AVX2, in other operations, rebuild",
    ],
)
def test_audit_fails_if_requested_extension_is_unused(run_audit, log_text):
    record = run_audit(AVX2_MACROS, log_text)
    assert record.status is Status.FAILED
    assert record.message == "TensorFlow was compiled without AVX2, which the toolchain's flags enable"


def test_audit_passes_if_only_unrequested_extensions_are_unused(run_audit):
    record = run_audit(AVX2_MACROS, "To enable the following instructions: AVX512F AVX_VNNI, in other operations")
    assert (record.status, record.message) == (Status.PASSED, "compiled for AVX, AVX2")


def test_audit_is_skipped_if_no_extension_was_requested(run_audit):
    record = run_audit("", "To enable the following instructions: AVX512F AVX2, in other operations")
    assert record.status is Status.SKIPPED


@pytest.mark.parametrize(
    ("instructions", "import_message", "log_text", "expected_message"),
    [
        (["AVX", "AVX512VL", "SSE4A"], "", "", "TensorFlow was compiled for AVX512VL, SSE4A, which this CPU lacks"),
        (
            [],
            "crashed: Aborted",
            "The TensorFlow library was compiled to use AMX_TILE instructions, but these aren't available",
            "TensorFlow was compiled for AMX_TILE, which this CPU lacks",
        ),
        ([], "crashed: Illegal instruction", "", "//verify/runtime:import executed an instruction that this CPU lacks"),
    ],
)
def test_cpu_support_fails_with_missing_extension(tmp_path, instructions, import_message, log_text, expected_message):
    (tmp_path / "import.log").write_text(log_text)
    status = Status.FAILED if import_message else Status.PASSED
    import_result = records.TestResult("//verify/runtime:import", status, message=import_message)
    build = BuildInfo("2.4.0", instructions=instructions)
    record = audit_cpu_support(build, {"avx"}, [import_result], tmp_path / "import.log")
    assert record.status is Status.FAILED
    assert record.message.startswith(expected_message)


@pytest.mark.parametrize("cpu_flags", [{"avx", "sse4_1"}, set()])
def test_cpu_support_passes_if_flags_match_or_are_unknown(tmp_path, cpu_flags):
    import_result = records.TestResult("//verify/runtime:import", Status.PASSED)
    build = BuildInfo("2.4.0", instructions=["SSE4.1", "AVX"])
    assert audit_cpu_support(build, cpu_flags, [import_result], tmp_path / "import.log").status is Status.PASSED
