"""Reading the compiler flags and the CUDA settings from the log of an installation by EasyBuild's easyblock."""

import bz2
import os
import platform

import pytest

from ebtf.easybuild.build_log import BuildLog

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are those of x86")


def format_log(build_stats="", **variables):
    lines = [f"Environment variable {key} set to {value} (previously undefined)" for key, value in variables.items()]
    return "\n".join([*lines, f"INFO Build stats: {build_stats}"]).encode()


@pytest.fixture
def log_directory(tmp_path):
    (tmp_path / "easybuild").mkdir()
    return tmp_path / "easybuild"


@needs_x86
@pytest.mark.parametrize(
    ("flags", "build_stats", "bazel_options", "expected"),
    [
        ("-O2 -march=native", "OrderedDict([('cpu_arch_name', 'skylake_avx512')])", [], {"AVX", "AVX2", "AVX512F"}),
        ("-O2 -march=native", "OrderedDict({'cpu_arch_name': 'haswell'})", [], {"AVX", "AVX2"}),
        ("-O2 -march=native", "{'cpu_arch_name': 'skylake_avx512'}", ["--copt=-mno-avx512f"], {"AVX", "AVX2"}),
        ("-O2 -march=native", "{'cpu_arch_name': 'UNKNOWN'}", [], {"AVX"}),
        ("-O2 -march=haswell", "{'cpu_arch_name': 'skylake_avx512'}", [], {"AVX", "AVX2"}),
        ("-O2 -march=x86-64 -mtune=generic", "{'cpu_arch_name': 'haswell'}", [], set()),
    ],
)
def test_instructions_are_those_of_build_node(log_directory, flags, build_stats, bazel_options, expected):
    (log_directory / "easybuild-TensorFlow-1.log").write_bytes(format_log(build_stats, CC_OPT_FLAGS=flags))
    instructions = BuildLog.load(log_directory.parent).get_instructions(bazel_options, os.environ)
    assert {"AVX", "AVX2", "AVX512F"}.intersection(instructions) == expected


@pytest.mark.parametrize(
    "variables",
    [{"TF_CUDA_COMPUTE_CAPABILITIES": "8.0,10.0,9.0a"}, {"HERMETIC_CUDA_COMPUTE_CAPABILITIES": "sm_80,sm_100,sm_90a"}],
)
def test_capabilities_come_from_compressed_log_before_module_only_run(log_directory, variables):
    content = bz2.compress(format_log(CC_OPT_FLAGS="-O2", **variables))
    (log_directory / "easybuild-TensorFlow-1.log.bz2").write_bytes(content)
    (log_directory / "easybuild-TensorFlow-2.log").write_bytes(format_log())
    assert BuildLog.load(log_directory.parent).get_capabilities() == ["8.0", "10.0", "9.0a"]


def test_damaged_log_gives_no_settings(log_directory):
    (log_directory / "easybuild-TensorFlow-1.log.bz2").write_bytes(bz2.compress(format_log(CC_OPT_FLAGS="-O2"))[:-9])
    assert BuildLog.load(log_directory.parent) == BuildLog()
