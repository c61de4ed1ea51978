"""Turn the easyblock's environment variables into Bazel options."""

import os
import subprocess

STORED = """
TF_CUBLAS_VERSION TF_CUDA_CLANG TF_CUDA_COMPUTE_CAPABILITIES TF_CUDA_PATHS TF_CUDA_VERSION TF_CUDNN_VERSION
TF_DOWNLOAD_CLANG TF_ENABLE_XLA TF_NCCL_VERSION TF_NEED_CUDA TF_NEED_OPENCL TF_NEED_ROCM TF_NEED_TENSORRT
TF_SET_ANDROID_WORKSPACE TF_SYSTEM_LIBS GCC_HOST_COMPILER_PATH GCC_HOST_COMPILER_PREFIX PYTHON_BIN_PATH
"""

lines = [f'build --action_env {name}="{os.environ[name]}"' for name in STORED.split() if os.environ.get(name)]
lines += [f"build:opt --copt={flag}" for flag in os.environ["CC_OPT_FLAGS"].split()]
lines += ["test --flaky_test_attempts=3", "test --test_size_filters=small,medium"]
if subprocess.check_output(["bazel", "--version"]).split()[1] >= b"7":
    lines.append("common --noenable_bzlmod")
with open(".tf_configure.bazelrc", "w") as file:
    file.write("\n".join(lines) + "\n")
