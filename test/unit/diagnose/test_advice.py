"""Failure signatures match only their own errors, and their advice depends on the configuration of the build."""

import sys
from operator import itemgetter
from pathlib import Path

import pytest
import tomli

from ebtf.diagnose.advice import load_signatures
from ebtf.diagnose.context import DiagnosisContext
from ebtf.diagnose.diagnosis import diagnose_log
from ebtf.diagnose.patch_catalog import get_release

SIGNATURES = load_signatures()
EXAMPLES = {signature["id"]: signature["example"] for signature in SIGNATURES}
CAPTURED_CASES = tomli.loads(Path(__file__).with_name("captured.toml").read_text())["case"]

ACTION_FAILED = "ERROR: /b/BUILD:1:1: Compiling a.cc failed: (Exit 1): gcc failed: error executing command\n"
BUILD_FAILED = "Target //a:b failed to build\nFAILED: Build did NOT complete successfully\n"


@pytest.fixture
def diagnose_text(tmp_path):
    def diagnose_text(text, context=None):
        (tmp_path / "log").write_text(text)
        return diagnose_log(tmp_path / "log", context)

    return diagnose_text


def make_bazel_log(action_output):
    """Return the output of a Bazel build in which an action printed `action_output` and failed."""
    return f"{ACTION_FAILED}{action_output}\n{BUILD_FAILED}"


def make_easybuild_log(error, *info_messages, command="gcc -c a.cc"):
    """Return an EasyBuild log with `info_messages`, followed by a Bazel build in which `command` printed `error`."""
    bazel_log = make_bazel_log(f"  (cd /b/execroot && \\\n  exec env - \\\n  {command})\n{error}")
    records = [
        *(f"INFO {message}" for message in info_messages),
        "INFO Starting build step",
        f"WARNING Shell command FAILED (exit code 1)\n{bazel_log}",
        "ERROR EasyBuild encountered an error: x",
    ]
    return "".join(f"== 2021-01-05 10:00:00,000 run.py:1 {record}\n" for record in records)


def make_module_message(name):
    """Return the log message that shows that the module `name` is loaded."""
    return f"Environment variable EBROOT{name} set to /apps/{name} (previously undefined)"


@pytest.mark.parametrize("signature", SIGNATURES, ids=itemgetter("id"))
def test_signature_does_not_match_its_near_miss(diagnose_text, signature):
    log_text = make_bazel_log(signature["near_miss"].removeprefix("ERROR: "))
    assert diagnose_text(log_text).signature_id != signature["id"]


def test_every_signature_has_https_link():
    assert {signature["link"].partition("://")[0] for signature in SIGNATURES} == {"https"}


def test_patches_named_by_signatures_exist_in_easybuild():
    patch_directory = Path(sys.prefix, "easybuild/easyconfigs/t/TensorFlow")
    newest_release = max(get_release(path.name) for path in patch_directory.glob("TensorFlow-*.eb"))
    tables = [table for signature in SIGNATURES for table in [signature, *signature.get("instead", [])]]
    names = [name for table in tables for name in table.get("patches", []) if get_release(name) <= newest_release]
    filenames = {f"TensorFlow-{name}.patch" for name in names}
    assert filenames
    assert filenames - {path.name for path in patch_directory.iterdir()} == set()


NSYNC_HEADER_ERROR = "platform/default/mutex.cc:20:10: fatal error: nsync_cv.h: No such file or directory"
NSYNC_LINK_ERROR = "/usr/bin/ld.gold: error: cannot find -lnsync_cpp"
NCCL_LOAD_ERROR = "ImportError: libnccl.so.2: cannot open shared object file: No such file or directory"
FLATBUFFERS_IMPORT_ERROR = "ModuleNotFoundError: No module named 'flatbuffers'"
MCPU_WARNING = "cc1: warning: switch '-mcpu=neoverse-v1' conflicts with '-march=armv8.2-a+dotprod' switch\n"
EIGEN_PATCH_MESSAGE = "Applying patch TensorFlow-2.15.1_fix-AVX512-eigen-compilation.patch"
REPOSITORY_COMMAND_FAILED = "ERROR: Error in fail: Repository command failed\n"
UNCLOSED_FILE_WARNING = (
    "script.py:123: ResourceWarning: unclosed file <_io.TextIOWrapper name='cudnn.h'>\n"
    "  lines = open(path).readlines()\n"
    "ResourceWarning: Enable tracemalloc to get the object allocation traceback\n"
)
ESCAPE_DEPRECATION_WARNING = "script.py:124: DeprecationWarning: invalid escape sequence \\d\n"

# For each test ID: the log, text that the advice must contain, and text that it must not contain.
ADVICE_VARIANTS = {
    "header-of-dependency": (
        make_easybuild_log(NSYNC_HEADER_ERROR, make_module_message("NSYNC")),
        "reinstall the module",
        "add one",
    ),
    "library-of-dependency": (
        make_easybuild_log(NSYNC_LINK_ERROR, make_module_message("NSYNC")),
        "reinstall the module",
        "add one",
    ),
    "library-without-dependency": (make_easybuild_log(NSYNC_LINK_ERROR), "cannot find libnsync_cpp", "reinstall"),
    "shared-library-without-dependency": (
        make_easybuild_log(NCCL_LOAD_ERROR),
        "cannot find libnccl.so.2",
        "dependency",
    ),
    "shared-library-of-dependency": (
        make_easybuild_log(NCCL_LOAD_ERROR, make_module_message("NCCL")),
        "which a dependency should provide",
        "add one",
    ),
    "filtered-ld-library-path": (
        make_easybuild_log(NCCL_LOAD_ERROR, make_module_message("NCCL"), "filter-env-vars = LD_LIBRARY_PATH"),
        "is filtered out",
        "--rpath",
    ),
    "arm-with-mcpu-warning": (
        make_easybuild_log(MCPU_WARNING + EXAMPLES["arm-architecture"]),
        "-mcpu conflicts with",
        "too old",
    ),
    "arm-without-mcpu-warning": (
        make_easybuild_log(EXAMPLES["arm-architecture"]),
        "target architecture lacks",
        "-mcpu conflicts with",
    ),
    "assembler-with-binutils": (
        make_easybuild_log(EXAMPLES["old-assembler"], make_module_message("BINUTILS")),
        "whether the system assembler is still used",
        "Add the toolchain's binutils",
    ),
    "hermetic-python": (
        make_easybuild_log(
            FLATBUFFERS_IMPORT_ERROR, make_module_message("FLATBUFFERSMINPYTHON"), "installing TensorFlow/2.15.1-foss"
        ),
        "does not find packages through EBPYTHONPREFIXES",
        "add it",
    ),
    "pkg-resources": (make_easybuild_log(EXAMPLES["no-pkg-resources"]), "setuptools version before 82", "Bazel"),
    "dependency-outside-bazel": (
        f"== 2021-01-05 10:00:00,000 run.py:1 INFO {make_module_message('FLATBUFFERSMINPYTHON')}\n"
        f"== 2021-01-05 10:00:00,000 run.py:1 ERROR Sanity check failed\n{FLATBUFFERS_IMPORT_ERROR}",
        "If its files are missing",
        "Bazel",
    ),
    "action-without-path": (make_easybuild_log(EXAMPLES["no-python"]), "runs its script without PATH", "--action_env"),
    "action-with-path": (
        make_easybuild_log(EXAMPLES["no-python"], command="  PATH=/bin \\\n  a.py"),
        "Add a program named python",
        "Patch that rule",
    ),
    "patch-for-same-version": (
        make_easybuild_log(EXAMPLES["eigen-fp16"], "TensorFlow/2.18.1"),
        "2.18.1_fix-AVX512-eigen-compilation-gcc13",
        "2.15.1",
    ),
    "pybind11-patch-for-2.20": (
        make_easybuild_log(EXAMPLES["pybind11-visibility"], "TensorFlow/2.20.0"),
        "2.20.0_fix-pybind11-symbol-visibility",
        "2.21.0",
    ),
    "patch-for-failed-action": (
        make_easybuild_log(EXAMPLES["old-libstdc++"], "TensorFlow/2.21.0", command="bazel-out/protoc_minimal"),
        "2.21.0_fix-shell-env-for-protobuf",
        "2.15.1",
    ),
    "system-library-in-2.21": (
        make_easybuild_log("ld: libtensorflow_cc.so.2: undefined reference to `DGifOpen'", "TensorFlow/2.21.0"),
        "2.21.0_fix-system-lib-linking",
        "ported",
    ),
    "target-of-system-library": (
        make_easybuild_log(EXAMPLES["system-library-stub"][7:], command="TF_SYSTEM_LIBS=curl,com_google_protobuf a"),
        "is in TF_SYSTEM_LIBS",
        "EasyBuild has a patch",
    ),
    "system-library-set-in-configure-step": (
        make_easybuild_log(EXAMPLES["no-system-build-file"][7:], "Environment variable TF_SYSTEM_LIBS set to absl_py"),
        "Remove absl_py from TF_SYSTEM_LIBS",
        "created no files",
    ),
    "library-name-after-system-libraries": (
        make_easybuild_log(EXAMPLES["system-library-stub"][7:], command="TF_SYSTEM_LIBS=curl cat com_google_protobuf"),
        "lacks the target",
        "is in TF_SYSTEM_LIBS",
    ),
    "libstdc++-outside-bazel": (
        "ImportError: /lib64/libstdc++.so.6: version `GLIBCXX_3.4.21' not found (required by /tensorflow-2.15.1/b.so)",
        "first on LD_LIBRARY_PATH",
        "Bazel",
    ),
    "patchelf-not-installed": (make_easybuild_log(EXAMPLES["patchelf"]), "Add patchelf", "has a patch"),
    "unquoted-option-value": ("cc1plus: error: bad value (native) for -march= switch", "support native.", "patch"),
    "protobuf-7-label": (
        make_easybuild_log("AttributeError: 'google._upb._message.FieldDescriptor' object has no attribute 'label'"),
        "protobuf removed in version 7",
        "float_format",
    ),
    "warning-hidden-by-default": (
        REPOSITORY_COMMAND_FAILED + ESCAPE_DEPRECATION_WARNING,
        "Set PYTHONWARNINGS=ignore",
        "Python version",
    ),
    "several-warnings-hidden-by-default": (
        REPOSITORY_COMMAND_FAILED + ESCAPE_DEPRECATION_WARNING + UNCLOSED_FILE_WARNING,
        "Set PYTHONWARNINGS=ignore",
        "Python version",
    ),
    "warning-of-newer-python": (
        REPOSITORY_COMMAND_FAILED + "script.py:124: SyntaxWarning: invalid escape sequence '\\d'\n",
        "Use a Python version",
        "by default",
    ),
    "patch-already-applied": (
        make_easybuild_log(EXAMPLES["eigen-fp16"], EIGEN_PATCH_MESSAGE),
        "both patches",
        "has a patch for",
    ),
}


@pytest.mark.parametrize(
    ("log_text", "expected_text", "unexpected_text"), ADVICE_VARIANTS.values(), ids=ADVICE_VARIANTS.keys()
)
def test_advice_variant_depends_on_build_information_in_log(diagnose_text, log_text, expected_text, unexpected_text):
    diagnosis = diagnose_text(log_text)
    advice_text = f"{diagnosis.cause} {diagnosis.remedy}"
    assert expected_text in advice_text
    assert unexpected_text not in advice_text


@pytest.mark.parametrize(
    "error",
    [
        "gcc: error: unrecognized command-line option '-fsome-clang-option'",
        "clang: error: unknown argument: '-fsome-option'",
        "a.cc:1:2: internal compiler error: in emit_move_insn",
        "a.cc:1:2: fatal error: absent.h: No such file or directory",
        "a.cc:1:2: error: 'StrCat' is not a member of 'absl'",
        "ld: a.o: undefined reference to `absl::lts_20230125::Mutex::Unlock()'",
        "ld: a.o: undefined reference to `google::protobuf::Message::Clear()'",
        "ModuleNotFoundError: No module named 'absent'",
        "no such target '@zlib//:absent'",
        "Error in download: Error downloading [https://example.org/a]: Premature EOF",
        "free(): invalid pointer",
    ],
)
def test_catch_all_signature_has_cause_but_no_remedy(diagnose_text, error):
    diagnosis = diagnose_text(make_bazel_log(error))
    assert diagnosis.cause
    assert (diagnosis.remedy, diagnosis.link) == ("", "")


@pytest.mark.parametrize(
    "error",
    [
        "NotImplementedError: Cannot convert a symbolic Tensor (loss/mul:0) to a numpy array.",
        "ImportError: numpy.core.multiarray failed to import",
        "ImportError: libtensorflow_framework.so.1: cannot open shared object file",
        "ImportError: op.so: undefined symbol: _ZN10tensorflow11kDeviceNameE",
        "TypeError: expected tensorflow.TensorShapeProto got tensorflow.TensorShapeProto.",
        "Error in fail: Invalid compute capability: 12.0",
        "Error in fail: _tf_http_archive rule //external:zlib must create a directory",
        "Error: no such attribute 'patch_file' in 'tf_repository' rule",
        "/usr/include/sys/a.h:1:2: error: 'uint32_t' does not name a type",
        "a.c:1:2: error: implicit declaration of function 'f' [-Werror=implicit-function-declaration]",
        "ld: a.o: relocation R_X86_64_PC32 against undefined hidden symbol `f'; recompile with -fPIC",
        "Error: pthread_create failed (EPERM)",
        "OSError: [Errno 36] File name too long: 'a'",
    ],
)
def test_error_that_shares_text_with_known_error_has_no_remedy(diagnose_text, error):
    assert diagnose_text(f"{error}\n").remedy == ""


@pytest.mark.parametrize(
    "earlier_output",
    [
        "2024-01-05 10:00:00.1: W gpu_backend_lib.cc:530] Can't find libdevice directory ${CUDA_DIR}/nvvm/libdevice\n",
        "tensorflow 2.0.0 requires opt-einsum, which is not installed.\n" + "progress\n" * 50,
    ],
    ids=["logged-warning", "distant-message"],
)
def test_earlier_nonfatal_message_does_not_select_signature(diagnose_text, earlier_output):
    diagnosis = diagnose_text(f"{earlier_output}KeyError: 'a'\n")
    assert (diagnosis.error, diagnosis.signature_id) == ("KeyError: 'a'", "")


def test_remedy_for_terminated_bazel_server_covers_interruption_and_oom_kill(diagnose_text):
    remedy = diagnose_text(EXAMPLES["bazel-killed"]).remedy
    assert "If the build was interrupted" in remedy
    assert "OOM kill" in remedy


def test_remedy_does_not_recommend_option_already_in_context(diagnose_text):
    context = DiagnosisContext(settings="--linkopt=-lrt --host_linkopt=-lrt")
    diagnosis = diagnose_text(ACTION_FAILED + EXAMPLES["librt"], context)
    assert "-lrt is already set" in diagnosis.remedy


@pytest.mark.parametrize(("version", "has_remedy"), [("2.4.0", True), ("2.9.1", True), ("2.10.0", False)])
def test_undefined_constexpr_member_has_remedy_in_releases_that_use_cxx14(diagnose_text, version, has_remedy):
    context = DiagnosisContext(tensorflow_version=version)
    diagnosis = diagnose_text(make_bazel_log(EXAMPLES["constexpr-member"]), context)
    assert ("Build with optimisation" in diagnosis.remedy) == has_remedy


@pytest.mark.parametrize("case", CAPTURED_CASES, ids=itemgetter("tool"))
def test_captured_clang_and_nvcc_output_yields_root_cause_error(diagnose_text, case):
    diagnosis = diagnose_text(ACTION_FAILED + case["output"] + BUILD_FAILED)
    assert case["error"] in diagnosis.error
    assert diagnosis.signature_id == case["signature_id"]


@pytest.mark.parametrize(
    ("action_output", "expected_signature_id"),
    [
        ("a.h:1:2: error: no function template matches specialization 'ThreadLoadVolatilePointer'", "cuda-cub"),
        ("a.cc:1:2: error: variable or field 'f' declared void\n" + EXAMPLES["missing-cstdint"], "missing-cstdint"),
        ("a.cc:1:2: error: variable or field 'f' declared void\na.cc:1:9: error: 'T' was not declared", ""),
    ],
)
def test_signature_matches_alternative_wording(diagnose_text, action_output, expected_signature_id):
    assert diagnose_text(make_bazel_log(action_output)).signature_id == expected_signature_id


def test_diagnosis_shows_action_output_without_recognized_error(diagnose_text):
    output_lines = [*(f"step {number}" for number in range(8)), "generator stopped"]
    diagnosis = diagnose_text(make_bazel_log("\n".join(output_lines)))
    assert "generator stopped" in str(diagnosis)


LONG_PATH = "/".join(["subdir"] * 40)
MISSING_OUTPUT_ERROR = "ERROR: /b/BUILD:1:1: output 'a.o' was not created"


@pytest.mark.parametrize(
    ("log_text", "expected_text"),
    [
        ("ImportError: /a/b.so:\nundefined symbol: _Z1f\n", "undefined symbol"),
        ("    f(a=1)\nTypeError: no argument a\n\nERROR: It failed\n", "TypeError: no argument a"),
        (f"INFO: From Compiling a.cc:\nKilled\n{MISSING_OUTPUT_ERROR}\n{BUILD_FAILED}", "Killed"),
        (
            make_bazel_log(f"ImportError: {'so ' * 60}/{LONG_PATH}/a.so: undefined symbol: {'_Z' * 60}"),
            "undefined symbol",
        ),
        (make_bazel_log("a.cc:1:2: note: no known conversion"), "no known conversion"),
    ],
    ids=["without-traceback", "before-summary", "before-bazel-error", "in-long-line", "note-only"],
)
def test_diagnosis_shows_error_at_unusual_position(diagnose_text, log_text, expected_text):
    assert expected_text in str(diagnose_text(log_text))
