"""The options and the vector instructions of a build, according to the real compiler."""

from dataclasses import replace

import pytest
from fakes import write_file

from ebtf.compile.config import CUDA_TOOLCHAIN_OPTION, create_build_config, get_requested_instructions
from ebtf.compile.context import Dependency


@pytest.mark.parametrize(
    ("bazel_option", "expected"),
    [("--copt=-O2", ["AVX2", "FMA", "AVX512F"]), ("--per_file_copt=.*@-O2,-mno-avx512f", ["AVX2", "FMA"])],
)
def test_requested_instructions_combine_cxxflags_and_options(create_context, tmp_path, bazel_option, expected):
    context = create_context(tmp_path)
    context.env["CXXFLAGS"] = "-O2 -march=skylake-avx512"
    instructions = get_requested_instructions(context, [bazel_option])
    assert [name for name in instructions if name in ("AVX2", "FMA", "AVX512F")] == expected


def test_cuda_build_with_local_compiler_selects_toolchain_of_nvcc(create_context, tmp_path):
    context = create_context(tmp_path)
    write_file(context.source.root / ".bazelrc", "common:clang_local --repo_env USE_HERMETIC_CC_TOOLCHAIN=0\n")
    cpu_config = create_build_config(context, "", "")
    cuda_config = replace(cpu_config, build=replace(cpu_config.build, cuda="12.8.0"))
    assert CUDA_TOOLCHAIN_OPTION not in cpu_config.bazel_options
    assert cuda_config.bazel_options[:2] == ["--config=clang_local", CUDA_TOOLCHAIN_OPTION]


def test_cuda_module_without_ld_library_path_is_put_on_rpath(create_context, tmp_path):
    context = create_context(tmp_path)
    for name in ("cuDNN", "NCCL"):
        (tmp_path / name / "lib").mkdir(parents=True)
        (tmp_path / name / "lib64").symlink_to("lib")
        context.dependencies[name] = Dependency(name, "1", tmp_path / name)
    context.env["LD_LIBRARY_PATH"] = str(tmp_path / "NCCL/lib")
    options = create_build_config(context, "", "").bazel_options
    assert [option for option in options if "rpath" in option] == [f"--linkopt=-Wl,-rpath,{tmp_path}/cuDNN/lib"]
