"""A fake CUDA toolkit, cuDNN and NCCL that satisfy TensorFlow's ./configure and the preflight checks.

The fake nvcc does not compile anything. Usage as a script: fake_cuda.py OUTPUT_DIRECTORY [CUDA_VERSION]
"""

import subprocess
import sys
from pathlib import Path

# For each CUDA release: the GPU architectures and the maximum major version of GCC that its nvcc supports.
RELEASES = {
    "8.0": ("20 21 30 32 35 37 50 52 53 60 61 62", 5),
    "10.1": ("30 32 35 37 50 52 53 60 61 62 70 72 75", 8),
    "11.4": ("35 37 50 52 53 60 61 62 70 72 75 80 86 87", 11),
    "11.8": ("35 37 50 52 53 60 61 62 70 72 75 80 86 87 89 90", 11),
    "12.6": ("50 52 53 60 61 62 70 72 75 80 86 87 89 90 90a", 13),
    "13.0": ("75 80 86 87 88 89 90 90a 100 100a 100f 103 103a 103f 110 110a 110f 120 120a 120f 121 121a 121f", 15),
}
NVCC_TEMPLATE = """#!/bin/bash
host=gcc
while [ $# -gt 0 ]; do
    case $1 in
    --version) echo "Cuda compilation tools, release {release}, V{version}"; exit;;
    --help) printf '%s\\n' "For example 'sm_10'." "Allowed values for this option:  {allowed_values}."; exit;;
    -ccbin) host=$2;;
    -E) preprocess=1;;
    arch=compute_*)
        architecture=${{1##*sm_}}
        if [[ " {architectures} " != *" $architecture "* ]]; then
            echo "nvcc fatal   : Unsupported gpu architecture 'compute_$architecture'" >&2
            exit 1
        fi;;
    esac
    shift
done
[[ $NVCC_APPEND_FLAGS != *-allow-unsupported-compiler* ]] || exit 0
[ -z "$preprocess" ] || exec "$host" -E -o /dev/null "${{0%/*}}/../include/crt/host_config.h"
"""
HOST_CONFIG_TEMPLATE = """#if __GNUC__ > {max_gcc_version}
#error -- unsupported GNU version! gcc versions later than {max_gcc_version} are not supported!
#endif
"""


def create_toolkit(root, version="10.1.243", accepts_any_gcc=True):
    """Create a fake CUDA toolkit of `version` in the directory `root`, and return that directory.

    If `accepts_any_gcc` is false, nvcc rejects the same GCC versions as the real release.
    """
    root = Path(root)
    major, minor, *_ = version.split(".")
    release = f"{major}.{minor}"
    architectures, max_gcc_version = RELEASES[release]
    for link_name, target in {"include": "targets/x86_64-linux/include", "lib64": "targets/x86_64-linux/lib"}.items():
        (root / target).mkdir(parents=True)
        (root / link_name).symlink_to(target)

    allowed_values = ",".join(f"'sm_{architecture}'" for architecture in architectures.split())
    nvcc_script = NVCC_TEMPLATE.format(
        release=release, version=version, architectures=architectures, allowed_values=allowed_values
    )
    _write_file(root / "bin/nvcc", nvcc_script).chmod(0o755)
    for program in ("bin2c", "cuobjdump", "fatbinary", "nvlink", "ptxas"):
        _write_file(root / "bin" / program, "#!/bin/sh\n").chmod(0o755)
    _write_file(root / "bin/crt/link.stub")
    _write_file(root / "nvvm/libdevice" / ("libdevice.compute_20.10.bc" if major == "8" else "libdevice.10.bc"))
    host_config = "" if accepts_any_gcc else HOST_CONFIG_TEMPLATE.format(max_gcc_version=max_gcc_version)
    _write_file(root / "include/crt/host_config.h", host_config)
    _write_file(root / "include/cuda.h", f"#define CUDA_VERSION {int(major) * 1000 + int(minor) * 10}\n")
    _write_file(root / "extras/CUPTI/include/cupti.h")
    _write_file(root / "lib64/libcudart_static.a", "!<arch>\n")
    _create_shared_library(root / "extras/CUPTI/lib64", "cupti", release)
    _create_shared_library(root / "lib64", "cudart", release)
    _create_shared_library(root / "lib64/stubs", "cuda", "1")
    headers = {"cublas": "cublas_api.h", "cusolver": "cusolver_common.h"}
    for name in ("cublas", "cufft", "curand", "cusolver", "cusparse"):
        _write_version_header(root / "include" / headers.get(name, f"{name}.h"), f"{name.upper()}_VER", version)
        _create_shared_library(root / "lib64", name, major)
    _create_shared_library(root / "lib64", "cublasLt", major)
    # EasyBuild adds these links.
    (root / "lib").symlink_to("lib64")
    for file in (root / "extras/CUPTI").glob("*/*"):
        (root / file.parent.name / file.name).symlink_to(file.absolute())
    return root


def create_cudnn(root, version="7.6.4.38"):
    """Create a fake cuDNN of `version` in the directory `root`, and return that directory."""
    root = Path(root)
    major = version.split(".")[0]
    _write_file(root / "include/cudnn.h")
    version_header = "cudnn.h" if int(major) < 8 else "cudnn_version.h"
    _write_version_header(root / "include" / version_header, "CUDNN", version, "PATCHLEVEL")
    _create_shared_library(root / "lib64", "cudnn", major)
    (root / "lib").symlink_to("lib64")
    return root


def create_nccl(root, version="2.4.8"):
    """Create a fake NCCL of `version` in the directory `root`, and return that directory."""
    root = Path(root)
    _write_version_header(root / "include/nccl.h", "NCCL", version)
    _create_shared_library(root / "lib", "nccl", version.split(".")[0])
    return root


def _write_file(path, text=""):
    """Write `text` to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def _write_version_header(path, macro_stem, version, patch_suffix="PATCH"):
    """Write a header to `path` that defines `version` as `macro_stem`_MAJOR, _MINOR and _`patch_suffix`."""
    parts = zip(("MAJOR", "MINOR", patch_suffix), version.split("."), strict=False)
    _write_file(path, "".join(f"#define {macro_stem}_{part} {number}\n" for part, number in parts))


def _create_shared_library(directory, name, version):
    """Create an empty lib`name`.so.`version` in `directory`, and an unversioned link to it."""
    directory.mkdir(parents=True, exist_ok=True)
    soname = f"lib{name}.so.{version}"
    # Bazel reads the SONAME. ld requires an input file, so it is given an empty archive.
    empty_archive = _write_file(directory / "empty.a", "!<arch>\n")
    subprocess.run(["ld", "-shared", "-soname", soname, "-o", directory / soname, empty_archive], check=True)
    empty_archive.unlink()
    (directory / f"lib{name}.so").symlink_to(soname)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    print(
        create_toolkit(output_directory / "CUDA", *sys.argv[2:]),
        create_cudnn(output_directory / "cuDNN"),
        create_nccl(output_directory / "NCCL"),
        sep="\n",
    )
