"""The audit of shared libraries, on small libraries that the tests compile and on a real wheel."""

import random
import re
import struct
import subprocess
import sys

import pytest
from fakes import write_file

from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.verify.audit import audit_libraries
from ebtf.verify.elf import SharedLibrary

# Entry types in a .nv_fatbin section.
PTX = 1
MACHINE_CODE = 2
PATCHED_CTYPES = """import ctypes, os
def open_library(name, open_original=ctypes.CDLL):
    path = os.path.join(os.getenv("LIBRARY_PATH", "/"), name)
    return open_original(path if os.path.exists(path) else name)
ctypes.CDLL = open_library
"""
CUDA_11_LIBRARIES = [
    "libcudart.so.11.0",
    "libcublas.so.11",
    "libcufft.so.10",
    "libcusolver.so.11",
    "libcusparse.so.11",
    "libcupti.so.11.4",
]


def compile_library(path, symbol="placeholder", link_arguments=(), fatbin=b""):
    """Compile a shared library at `path` that defines `symbol` and has `fatbin` as its GPU code. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"void {symbol}(void) {{}}\n"
    if fatbin:
        initializer = ",".join(map(str, fatbin))
        source += f'__attribute__((section(".nv_fatbin"))) const char code[] = {{{initializer}}};\n'
    flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{path.name},--no-as-needed"]
    subprocess.run(["gcc", "-o", path, *flags, *link_arguments, "-xc", "-"], input=source, text=True, check=True)
    return path


def pack_fatbin_container(*entries):
    """Return a fat binary container with `entries`, each a tuple of entry type, architecture and payload size."""
    payload = b""
    for entry_type, architecture, size in entries:
        payload += struct.pack("<HHIQ12xI32x", entry_type, 0x101, 64, size, architecture) + bytes(size)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(payload)) + payload


@pytest.fixture
def framework_path(tmp_path):
    """The path of TensorFlow's main library in the audited installation."""
    return tmp_path / "tensorflow" / "libtensorflow_framework.so.2"


@pytest.fixture
def run_check(tmp_path):
    """A function that audits the installation in `tmp_path`, and returns the result of one check."""

    def get_check_result(check_name, env=None, loaded_paths=(), **build_options):
        build = BuildInfo(version="2.4.0", python=sys.executable, location=str(tmp_path), **build_options)
        records = audit_libraries(build, env or {}, loaded_paths)
        return {record.label: record for record in records}[f"//verify/audit:{check_name}"]

    return get_check_result


@pytest.mark.parametrize("option_name", ["zlib", "zlib_archive"])
def test_linked_system_library_passes(run_check, framework_path, tmp_path, option_name):
    compile_library(framework_path, link_arguments=[compile_library(tmp_path / "libz.so.1")])
    record = run_check("zlib", system_libs=[option_name])
    assert (record.status, record.message) == (Status.PASSED, "links libz.so.1")


@pytest.mark.parametrize("option_name", ["zlib", "zlib_archive"])
def test_system_library_fails_if_tensorflow_defines_its_symbol(run_check, framework_path, tmp_path, option_name):
    compile_library(framework_path, "inflateEnd", [compile_library(tmp_path / "libz.so.1")])
    record = run_check("zlib", system_libs=[option_name])
    assert record.status is Status.FAILED
    assert record.message == (
        f"{option_name} is listed in TF_SYSTEM_LIBS, but libtensorflow_framework.so.2 defines inflateEnd: "
        "the bundled version was compiled in"
    )


@pytest.mark.parametrize("option_name", ["zlib", "zlib_archive"])
def test_unlinked_system_library_fails(run_check, framework_path, option_name):
    compile_library(framework_path)
    record = run_check("zlib", system_libs=[option_name])
    assert record.status is Status.FAILED
    assert f"{option_name} is listed in TF_SYSTEM_LIBS, but no TensorFlow library links libz:" in record.message


@pytest.fixture
def module_zlib_path(framework_path, tmp_path):
    """The libz.so.1 of a zlib module in `tmp_path / "zlib"`, which TensorFlow links."""
    path = compile_library(tmp_path / "zlib/lib/libz.so.1")
    compile_library(framework_path, link_arguments=[path])
    return str(path.resolve())


def test_system_library_loaded_from_module_passes(run_check, module_zlib_path, tmp_path):
    env = {"EBROOTZLIB": str(tmp_path / "zlib")}
    record = run_check("zlib", env, loaded_paths=[module_zlib_path], system_libs=["zlib"])
    assert record.status is Status.PASSED


def test_system_library_loaded_from_outside_module_fails(run_check, module_zlib_path, tmp_path):
    env = {"EBROOTZLIB": str(tmp_path / "zlib")}
    record = run_check("zlib", env, loaded_paths=["/usr/lib/libz.so.1.2.7"], system_libs=["zlib"])
    assert record.status is Status.FAILED
    assert record.message == f"/usr/lib/libz.so.1.2.7 is loaded instead of the dependency's {module_zlib_path}"


@pytest.fixture
def static_jsoncpp_env(framework_path, tmp_path):
    """The environment of a JsonCpp module with a static library, whose code TensorFlow contains."""
    compile_library(framework_path, "_ZN4Json5ValueD1Ev")
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libjsoncpp.a").touch()
    return {"EBROOTJSONCPP": str(tmp_path)}


def test_static_only_dependency_is_skipped(run_check, static_jsoncpp_env):
    record = run_check("jsoncpp", static_jsoncpp_env, system_libs=["jsoncpp_git"])
    assert record.status is Status.SKIPPED
    assert "libjsoncpp.a is a static library" in record.message


def test_compiled_in_dependency_fails_if_module_also_has_shared_library(run_check, static_jsoncpp_env, tmp_path):
    compile_library(tmp_path / "lib64/libjsoncpp.so")
    record = run_check("jsoncpp", static_jsoncpp_env, system_libs=["jsoncpp_git"])
    assert record.status is Status.FAILED
    assert "defines _ZN4Json5ValueD1Ev" in record.message


@pytest.mark.parametrize("soname", ["libcurl.so.4", "libssl.so.1.1"])
def test_ssl_check_fails_with_both_boringssl_and_openssl(run_check, framework_path, tmp_path, soname):
    compile_library(framework_path, "CBS_init")
    compile_library(tmp_path / "tensorflow/python/_pywrap.so", link_arguments=[compile_library(tmp_path / soname)])
    record = run_check("one_ssl")
    assert record.status is Status.FAILED
    assert record.message.startswith(f"libtensorflow_framework.so.2 exports BoringSSL, and {soname} loads OpenSSL.")


@pytest.mark.parametrize(("symbol", "soname"), [("CBS_init", "libz.so.1"), ("placeholder", "libcurl.so.4")])
def test_ssl_check_passes_with_one_ssl_library(run_check, framework_path, tmp_path, symbol, soname):
    compile_library(framework_path, symbol)
    compile_library(tmp_path / "tensorflow/python/_pywrap.so", link_arguments=[compile_library(tmp_path / soname)])
    assert run_check("one_ssl").status is Status.PASSED


@pytest.fixture
def gpu_library(framework_path):
    """A TensorFlow library with machine code for 7.0, 9.0 and 10.0, and only PTX for 8.0."""
    first_container = pack_fatbin_container((MACHINE_CODE, 70, 8), (PTX, 80, 16))
    second_container = pack_fatbin_container((MACHINE_CODE, 90, 0), (MACHINE_CODE, 100, 8))
    return compile_library(framework_path, fatbin=first_container + bytes(16) + second_container)


def test_capabilities_with_machine_code_pass(run_check, gpu_library):
    record = run_check("capabilities", capabilities=["7.0", "9.0a", "10.0"])
    assert (record.status, record.message) == (Status.PASSED, "the libraries contain machine code for 7.0, 9.0, 10.0")


def test_capability_with_only_ptx_fails(run_check, gpu_library):
    record = run_check("capabilities", capabilities=["7.0", "8.0"])
    assert record.status is Status.FAILED
    assert record.message == (
        "cuda_compute_capabilities includes 8.0, but the libraries contain machine code for 7.0, 9.0, 10.0"
    )


@pytest.mark.parametrize("seed", range(5))
def test_shared_library_reads_capabilities_of_random_containers(framework_path, seed):
    generator = random.Random(seed)
    fatbin = b""
    expected = set()
    for _ in range(3):
        entries = [
            (generator.choice([PTX, MACHINE_CODE]), generator.randrange(30, 130), 8 * generator.randrange(9))
            for _ in range(4)
        ]
        padding = bytes(8 * generator.randrange(3))
        fatbin += pack_fatbin_container(*entries) + padding
        expected |= {
            f"{architecture / 10:.1f}" for entry_type, architecture, _ in entries if entry_type == MACHINE_CODE
        }
    compile_library(framework_path, fatbin=fatbin)
    assert expected
    assert SharedLibrary.read(framework_path, symbols=[]).capabilities == expected


def test_files_check_fails_without_libraries(run_check, tmp_path):
    record = run_check("files")
    assert (record.status, record.message) == (Status.FAILED, f"{tmp_path} contains no TensorFlow shared library")


def test_files_check_fails_on_truncated_library(run_check, framework_path):
    content = compile_library(framework_path).read_bytes()
    framework_path.write_bytes(content[:3000])
    record = run_check("files")
    assert record.status is Status.FAILED
    assert f"{framework_path} is not a valid shared library" in record.message


def test_audit_of_real_wheel_detects_bundled_libraries_and_missing_gpu_code(tensorflow_2_4_python):
    (location,) = tensorflow_2_4_python.parents[1].glob("lib/python3.*/site-packages")
    system_libs = ["boringssl", "png", "six_archive"]
    build = BuildInfo(version="2.4.0", location=str(location), capabilities=["7.0"], system_libs=system_libs)
    records = audit_libraries(build, env={}, loaded_paths=[])
    assert {record.label.partition(":")[2]: record.status for record in records} == {
        "files": Status.PASSED,
        "png": Status.FAILED,
        "ssl": Status.FAILED,
        "executable_stack": Status.PASSED,
        "one_ssl": Status.PASSED,
        "capabilities": Status.FAILED,
    }


@pytest.fixture
def cuda_directory(framework_path, tmp_path):
    """The CUDA 11 libraries, in TensorFlow's RUNPATH. cuFFT links a driver library that is not in any search path."""
    directory = tmp_path / "cuda"
    driver_path = compile_library(tmp_path / "driver/libcuda.so.1")
    compile_library(framework_path, link_arguments=[f"-Wl,-rpath,{directory}"])
    for soname in CUDA_11_LIBRARIES:
        compile_library(directory / soname, link_arguments=[driver_path] if "cufft" in soname else [])
    return directory


def test_cuda_library_check_passes_without_driver(run_check, cuda_directory):
    record = run_check("cuda_libraries", cuda="11.4.1")
    assert (record.status, record.message) == (Status.PASSED, f"loads {', '.join(CUDA_11_LIBRARIES)}")


def test_cuda_library_check_fails_without_cudart(run_check, cuda_directory):
    (cuda_directory / "libcudart.so.11.0").unlink()
    record = run_check("cuda_libraries", cuda="11.4.1")
    assert record.status is Status.FAILED
    assert "jobs would not use their GPUs: libcudart.so.11.0" in record.message


def test_cuda_library_check_ignores_library_path_that_patched_ctypes_searches(run_check, cuda_directory, tmp_path):
    write_file(tmp_path / "python/sitecustomize.py", PATCHED_CTYPES)
    (cuda_directory / "libcudart.so.11.0").rename(tmp_path / "libcudart.so.11.0")
    env = {"PYTHONPATH": str(tmp_path / "python"), "LIBRARY_PATH": str(tmp_path)}
    assert run_check("cuda_libraries", env, cuda="11.4.1").status is Status.FAILED


def test_cuda_library_check_passes_with_duplicate_run_path_entries(run_check, framework_path):
    run_path = ":".join(["$ORIGIN/cuda"] * 4000)  # over 128 KiB once $ORIGIN is expanded
    compile_library(framework_path, link_arguments=[f"-Wl,-rpath,{run_path}"])
    for name in ("cudart.so.12", "cublas.so.12", "cufft.so.11", "cusolver.so.11", "cusparse.so.12", "cupti.so.12"):
        compile_library(framework_path.parent / f"cuda/lib{name}")
    assert run_check("cuda_libraries", cuda="12.5.1").status is Status.PASSED


def test_cuda_library_check_fails_without_cupti(run_check, cuda_directory):
    (cuda_directory / "libcupti.so.11.4").unlink()
    (cuda_directory / "libcupti.so").touch()  # an invalid file, which hides any CUPTI of this machine
    record = run_check("cuda_libraries", cuda="11.4.1")
    assert record.status is Status.FAILED
    assert "could not use the profiler or NCCL: libcupti.so.11.4" in record.message


def test_cuda_library_check_accepts_unversioned_cupti(run_check, cuda_directory):
    (cuda_directory / "libcupti.so.11.4").rename(cuda_directory / "libcupti.so")
    assert run_check("cuda_libraries", cuda="11.4.1").status is Status.PASSED


def test_cuda_library_check_takes_cudnn_version_from_module(run_check, cuda_directory):
    record = run_check("cuda_libraries", {"EBVERSIONCUDNN": "8.2.2.26"}, cuda="11.4.1")
    assert record.status is Status.FAILED
    assert "libcudnn.so.8" in record.message


@pytest.mark.parametrize(
    ("features", "symbol", "expected_missing"),
    [
        pytest.param([], "ncclAllReduce", ["cudnn.so.9", "nccl.so.2"], id="stub_in_wheel"),
        pytest.param(["cudnn", "nccl"], "ncclAllReduce", ["cudnn.so.9", "nccl.so.2"], id="stub_in_build"),
        pytest.param([], "ncclAllReduce_NCCL_SOCKET_IFNAME", ["cudnn.so.9"], id="static_in_wheel"),
        pytest.param(["cudnn"], "ncclAllReduce_NCCL_SOCKET_IFNAME", ["cudnn.so.9"], id="static_in_build"),
        pytest.param(["cudnn"], "placeholder", ["cudnn.so.9"], id="no_nccl"),
    ],
)
def test_cuda_library_check_reads_header_versions(
    run_check, cuda_directory, tmp_path, features, symbol, expected_missing
):
    compile_library(tmp_path / "tensorflow/libtensorflow_cc.so.2", symbol)
    include_directory = tmp_path / "tensorflow/include"
    cuda_header = '#define TF_CUDA_VERSION "11.4.1"\n#define TF_CUDNN_VERSION "9"\n'
    write_file(include_directory / "third_party/gpus/cuda/cuda_config.h", cuda_header)
    write_file(include_directory / "external/local_config_nccl/nccl_config.h", '#define TF_NCCL_VERSION "2"\n')
    record = run_check("cuda_libraries", cuda="unknown", features=features)
    assert record.status is Status.FAILED
    assert re.findall(r"lib(\w+\.so\.\d+): cannot open", record.message) == expected_missing


def test_stack_check_names_library_with_executable_stack(run_check, framework_path, tmp_path):
    compile_library(framework_path)
    compile_library(tmp_path / "tensorflow/python/_pywrap.so", link_arguments=["-Wl,-z,execstack"])
    record = run_check("executable_stack")
    assert record.status is Status.FAILED
    assert record.message.startswith("An executable stack is requested by _pywrap.so, ")
