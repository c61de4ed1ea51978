"""Build configurations that sites have reported as failing, and similar ones that work, with the expected findings.

A scenario is a list of steps that modify a `FakeSite`. A site is described in EasyBuild's terms, so that a benchmark
can also run the real `eb` on it.
"""

import io
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import fake_cuda

from ebtf.compile.context import BuildContext, Dependency
from ebtf.core.source import SourceTree

CAPABILITY_RULE = """def compute_capabilities(repository_ctx):
    for name in get_host_environ(repository_ctx, _TF_CUDA_COMPUTE_CAPABILITIES).split(","):
        if len(name.split("_")[-1].replace(".", "")) != 2:
            auto_configure_fail("Invalid compute capability")
"""
NSYNC_FILES = {
    "third_party/systemlibs/syslibs_configure.bzl": 'VALID_LIBS = ["nsync"]\n',
    "third_party/systemlibs/nsync.BUILD": "".join(
        f'cc_library(\n    name = "{name}",\n    linkopts = ["-l{name}"],\n)\n' for name in ("nsync", "nsync_cpp")
    ),
    "tensorflow/workspace.bzl": (
        'tf_http_archive(\n    name = "nsync",\n    system_build_file = "//third_party/systemlibs:nsync.BUILD",\n)\n'
    ),
    "tensorflow/mutex/BUILD": 'cc_library(name = "mutex", deps = ["@nsync//:nsync_cpp"])\n',
}


@dataclass(kw_only=True)
class FakeSite:
    """The modules, source files and easyconfig parameters of a build, with fake tools under `directory`."""

    directory: Path
    version: str = "2.4.0"
    files: dict = field(default_factory=dict)  # {path: text} to append to files of the miniature source tree
    modules: dict = field(default_factory=dict)  # {name: (version, root)} of the easyconfig's dependencies
    parameters: dict = field(default_factory=dict)  # easyconfig parameters
    parallel: int = 0  # the value of --parallel, or 0 if it is not set
    env: dict = field(default_factory=dict)
    launcher: list = field(default_factory=list)  # a command prefix that applies mounts or resource limits

    def __post_init__(self):
        self.builddir = self.directory / "build"
        self.builddir.mkdir()
        self.env["PATH"] = f"{self.directory / 'bin'}:{os.environ['PATH']}"
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        self.install_bazel("3.7.1")

    def write_file(self, relative_path, text):
        """Write `text` to the executable file `relative_path`, and return its absolute path."""
        path = self.directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def compile_c_source(self, relative_path, source_code, *flags):
        """Compile `source_code` with `flags` to `relative_path`, and return the absolute path of the output."""
        path = self.directory / relative_path
        subprocess.run(["gcc", "-xc", "-", "-o", path, *flags], input=source_code, text=True, check=True)
        return path

    def install_bazel(self, version, helper="/bin/true"):
        """Install a fake Bazel `version`. Like the real one, it is also a zip archive, which contains `helper`."""
        archive_data = io.BytesIO()
        with zipfile.ZipFile(archive_data, "w") as archive:
            archive.writestr("build-label.txt", version)
            archive.write(helper, "process-wrapper")
        executable = self.write_file("bin/bazel", f"#!/bin/sh\necho bazel {version}\nexit\n")
        with executable.open("ab") as stream:
            stream.write(archive_data.getvalue())

    def create_build_context(self):
        """Write the source tree, and return the `BuildContext` that the easyblock would create for this site."""
        source_directory = self.directory / "source"
        (source_directory / "tensorflow").mkdir(parents=True)
        for relative_path, text in {"configure.py": "", **self.files}.items():
            self.write_file(source_directory / relative_path, text)
        parameters = dict(self.parameters)
        return BuildContext(
            source=SourceTree(source_directory),
            version=self.version,
            env={**os.environ, **self.env},
            builddir=self.builddir,
            installdir=self.directory / "software/TensorFlow",
            dependencies={name: Dependency(name, version, root) for name, (version, root) in self.modules.items()},
            python=sys.executable,
            capabilities=parameters.pop("cuda_compute_capabilities", []),
            runtime_environment={**os.environ, **self.env},
            shell_prefix=parameters.pop("preconfigopts", ""),
            jobs=self.parallel or 48,
            has_explicit_job_count=bool(self.parallel),
            **parameters,
        )


def create_site(directory, *steps):
    """Return a `FakeSite` in `directory`, modified by each of `steps`."""
    site = FakeSite(directory=directory)
    for apply_step in steps:
        apply_step(site)
    return site


# A step is a function that modifies a site. Each function below is a step if it takes `site`, or else returns a step.


def set_attributes(**attributes):
    def apply_step(site):
        for name, value in attributes.items():
            setattr(site, name, {**getattr(site, name), **value} if isinstance(value, dict) else value)

    return apply_step


def add_source_file(path, text):
    return set_attributes(files={path: text})


def set_parameters(**parameters):
    return set_attributes(parameters=parameters)


def remove_file(path):
    return lambda site: (site.directory / path).unlink()


def add_program(name, script):
    return lambda site: site.write_file(f"bin/{name}", f"#!/bin/sh\n{script}\n")


def add_cuda(version, *capabilities, accepts_any_gcc=True):
    def apply_step(site):
        site.modules["CUDA"] = (version, fake_cuda.create_toolkit(site.directory / "CUDA", version, accepts_any_gcc))
        site.modules["cuDNN"] = ("8.2.1", fake_cuda.create_cudnn(site.directory / "cuDNN", "8.2.1"))
        site.modules["NCCL"] = ("2.4.8", fake_cuda.create_nccl(site.directory / "NCCL"))
        site.parameters["cuda_compute_capabilities"] = list(capabilities)
        site.files["third_party/gpus/cuda_configure.bzl"] = CAPABILITY_RULE

    return apply_step


DRIVER_SOURCE = """
int cuInit(void) { return %d; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDriverGetVersion(int *version) { *version = %d; return 0; }
"""


def add_gpu(capability, init_status=0, driver_version=11000):
    def apply_step(site):
        add_program("nvidia-smi", f"echo 'GPU-1, Fake, 16000, Default, {capability}'")(site)
        site.compile_c_source("bin/libcuda.so.1", DRIVER_SOURCE % (init_status, driver_version), "-shared", "-fPIC")
        site.env["LD_LIBRARY_PATH"] = str(site.directory / "bin")
        site.env["CUDA_VISIBLE_DEVICES"] = "0"

    return apply_step


def set_gcc_version(major):
    return add_program("gcc", f'PATH=${{PATH#*:}} exec gcc -w -U__GNUC__ -D__GNUC__={major} "$@"')


def set_bazel_version(version):
    return lambda site: site.install_bazel(version)


def add_bazel_with_dynamic_helper(has_rpath):
    def apply_step(site):
        site.compile_c_source("libruntime.so", "int start(void) { return 0; }", "-shared", "-fPIC")
        flags = [f"-L{site.directory}", "-lruntime"]
        if has_rpath:
            flags.append(f"-Wl,-rpath,{site.directory}")
        helper = site.compile_c_source("helper", "int start(void); int main(void) { return start(); }", *flags)
        site.install_bazel("3.7.1", helper)
        site.env["LD_LIBRARY_PATH"] = str(site.directory)

    return apply_step


def add_protobuf(protoc_version, header_version, package_version):
    def apply_step(site):
        site.files["third_party/systemlibs/syslibs_configure.bzl"] = 'VALID_LIBS = ["com_google_protobuf"]\n'
        site.write_file(
            "protobuf/include/google/protobuf/stubs/common.h", f"#define GOOGLE_PROTOBUF_VERSION {header_version}\n"
        )
        site.write_file("python/google/__init__.py", "")
        site.write_file("python/google/protobuf.py", f"__version__ = '{package_version}'\n")
        site.env["PYTHONPATH"] = str(site.directory / "python")
        if protoc_version:
            site.modules["protobuf"] = (protoc_version, site.directory / "protobuf")
            add_program("protoc", f"echo libprotoc {protoc_version}")(site)

    return apply_step


def add_nsync(root="nsync", header="", libraries=("nsync_cpp",)):
    """TensorFlow uses nsync_cpp but not nsync. `root` is None without $EBROOTNSYNC, and `header` None if missing."""

    def apply_step(site):
        site.files.update(NSYNC_FILES)
        site.modules["nsync"] = ("1.24.0", root and site.directory / root)
        (site.directory / "nsync/lib").mkdir(parents=True)
        if header is not None:
            site.write_file("nsync/include/nsync_cv.h", header)
        for name in libraries:
            site.compile_c_source(f"nsync/lib/lib{name}.so", "int nsync;", "-shared", "-fPIC")

    return apply_step


def add_nsync_to_default_search_paths(site):
    nsync_root = site.directory / "nsync"
    add_program("g++", f'PATH=${{PATH#*:}} exec g++ -I{nsync_root}/include -L{nsync_root}/lib "$@"')(site)


def link_nsync_with_zstd(*zstd_flags, version="2.18.1"):
    """TensorFlow `version` bundles zstd, and the system library links a libzstd that was built with `zstd_flags`."""

    def apply_step(site):
        site.version = version
        site.files["tensorflow/workspace2.bzl"] = "# net_zstd\n"
        source_code = "void ZSTD_freeDDict(void) {} void ZSTD_decompress(void) { ZSTD_freeDDict(); }"
        zstd_path = site.compile_c_source("libzstd.so.1", source_code, "-shared", "-fPIC", *zstd_flags)
        flags = ["-shared", "-fPIC", "-xnone", "-Wl,--no-as-needed", zstd_path]
        site.compile_c_source("nsync/lib/libnsync_cpp.so", "int nsync;", *flags)

    return apply_step


def exclude_exported_symbols_audit(site):
    entry = '[[test]]\ntargets = ["//verify/audit:exported_symbols"]\nexpect = "fail"\nreason = "Accepted."\n'
    site.env["EBTF_EXCLUSIONS"] = str(site.write_file("exclusions/common.toml", f"format = 1\n{entry}").parent)


def add_nsync_to_cplus_include_path(site):
    site.env["CPLUS_INCLUDE_PATH"] = str(site.write_file("other/nsync_cv.h", "").parent)


def add_nsync_to_module_search_paths(site):
    site.env.update(CPATH=str(site.directory / "nsync/include"), LIBRARY_PATH=str(site.directory / "nsync/lib"))


def remove_huge_page_support(site):
    site.version = "1.7.0"
    site.files.update({"configure.py": "# TF_NEED_JEMALLOC\n", "third_party/jemalloc.BUILD": "#define JEMALLOC_THP\n"})
    site.write_file("include/sys/mman.h", "int madvise(void *, unsigned long, int);\n")
    site.env["CPATH"] = str(site.directory / "include")


def set_job_memory(memory_mb):
    return set_attributes(env={"SLURM_MEM_PER_NODE": str(memory_mb)})


def set_process_limit(max_processes):
    return set_attributes(launcher=["unshare", "--map-user=54321", "prlimit", f"--nproc={max_processes}"])


def mount_tmpfs(options, subdirectory="build"):
    def apply_step(site):
        (site.directory / subdirectory).mkdir(exist_ok=True)
        script = 'mount -t tmpfs -o "$1" tmpfs "$2" && shift 2 && exec "$@"'
        site.launcher = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
            options,
            site.directory / subdirectory,
        ]

    return apply_step


def disable_file_locks(site):
    source_code = """
        #include <dlfcn.h>
        #include <errno.h>
        #include <asm/fcntl.h>
        #define DENY(name) int name(int fd, int command, void *argument) { \\
            if (command == F_SETLK || command == F_SETLKW) { errno = ENOLCK; return -1; } \\
            return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, #name))(fd, command, argument); }
        DENY(fcntl) DENY(fcntl64)
    """
    site.env["LD_PRELOAD"] = str(
        site.compile_c_source("nolock.so", source_code, "-D_GNU_SOURCE", "-shared", "-fPIC", "-ldl")
    )


def add_cpp_files(file_count):
    return set_attributes(files={f"tensorflow/kernel{index}.cc": "" for index in range(file_count)})


REQUIRES_BAZEL_3 = add_source_file(
    "configure.py", "_TF_MIN_BAZEL_VERSION = '3.1.0'\n_TF_MAX_BAZEL_VERSION = '3.99.0'\n"
)
OPTIONAL_BAZEL_3_LIMIT = add_source_file(
    "configure.py", "_TF_MAX_BAZEL_VERSION = '3.99.0'\n# TF_IGNORE_MAX_BAZEL_VERSION\n"
)
REQUIRES_LIBDEVICE_10 = add_source_file("third_party/gpus/cuda_configure.bzl", "# libdevice.10.bc\n")
ACCEPTS_OLD_LIBDEVICE = add_source_file(
    "third_party/gpus/cuda_configure.bzl", "# libdevice.10.bc libdevice.compute_20.10.bc\n"
)
BUNDLES_PROTOBUF_3_9 = add_source_file("tensorflow/workspace.bzl", '# strip_prefix = "protobuf-3.9.2"\n')
SYSTEM_CURL = add_source_file("third_party/systemlibs/syslibs_configure.bzl", 'VALID_LIBS = ["boringssl", "curl"]\n')
FIND_CUDA_CONFIG = "third_party/gpus/find_cuda_config.py"
MISSING_CUPTI = add_source_file(
    FIND_CUDA_CONFIG, "raise SystemExit('Could not find any cupti.h in any subdirectory:\\n lib\\nof:\\n /cuda')"
)
REQUIRES_NUMPY = add_source_file("third_party/py/python_configure.bzl", "# numpy\n")
CUDA_11 = add_cuda("11.4.1", "7.0")
CUDA_11_8_WITH_GCC_12 = [add_cuda("11.8.0", "7.0", accepts_any_gcc=False), set_gcc_version(12)]


SYSTEM_ABSL = add_source_file("third_party/systemlibs/syslibs_configure.bzl", 'VALID_LIBS = ["absl_py"]\n')
ABSL_WITHOUT_BUILD_FILE = add_source_file("tensorflow/workspace2.bzl", 'tf_http_archive(\n    name = "absl_py",\n)\n')
CUDA_11_STUB = add_source_file("tensorflow/stream_executor/cuda/cuda_runtime_11_0.inc", "")
CUDA_12_STUB = add_source_file("tensorflow/tsl/cuda/cuda_runtime_12_0.inc", "")
CUDNN_7_STUB = add_source_file("tensorflow/stream_executor/cuda/cudnn_7_6.inc", "")
NCCL_2_4_8_HEADER = add_source_file(
    FIND_CUDA_CONFIG,
    "import os\nif os.environ.get('TF_NCCL_VERSION', '2.4.8') != '2.4.8':\n"
    "    raise SystemExit('Could not find any nccl.h matching version ' + os.environ['TF_NCCL_VERSION'])",
)
PIP_PACKAGE = "tensorflow/tools/pip_package"
CALLS_PATCHELF = add_source_file(
    f"{PIP_PACKAGE}/build_pip_package.sh", "[ -z $rpath ] || patchelf --shrink-rpath a.so\n"
)
CALLS_BDIST_WHEEL = add_source_file(
    f"{PIP_PACKAGE}/build_pip_package.sh", "# patchelf\n: python setup.py bdist_wheel\n"
)
PATCHELF = add_program("patchelf", "")


def set_nccl_module_version(version):
    return lambda site: site.modules.update(NCCL=(version, site.modules["NCCL"][1]))


def hide_patchelf(site):
    """Make every patchelf outside `site.directory` unusable, by mounting /dev/null over it."""
    site.launcher = [
        *("unshare", "--map-root-user", "--mount", "bash", "-c"),
        'for file in $(type -aP patchelf | grep -v "^$0"); do mount --bind /dev/null "$file"; done; exec "$@"',
        site.directory,
    ]


def add_wheel_rule(text):
    return set_attributes(
        files={f"{PIP_PACKAGE}/build_pip_package.py": "'patchelf'", f"{PIP_PACKAGE}/utils/tf_wheel.bzl": text}
    )


def add_requirements(*requirements, filename="setup.py"):
    setup_script = f"import setuptools\nsetuptools.setup(install_requires={list(requirements)})\n"
    return add_source_file(f"{PIP_PACKAGE}/{filename}", setup_script)


HERMETIC_CUDA = [add_cuda("12.6.0", "9.0"), add_source_file("configure.py", "# HERMETIC_CUDA_COMPUTE_CAPABILITIES")]
INTEGER_CAPABILITIES = [
    set_parameters(cuda_compute_capabilities=["8.0", "9.0a"]),
    add_source_file("tensorflow/core/common_runtime/gpu/gpu_device.cc", "auto all = {TF_CUDA_COMPUTE_CAPABILITIES};"),
]
DOWNLOADED_RULE = add_source_file("WORKSPACE", 'load("@rules_ml_toolchain//gpu:cuda_configure.bzl", "cuda_configure")')
CLANG_FLAG = "-fno-experimental-sanitize-metadata=all"
CLANG_FLAG_IN_RULE = add_source_file("xla/cc_to_llvm_ir.bzl", f'flags = ["-fno-builtin", "{CLANG_FLAG}"] + copts')


def set_capability_list(expression):
    """Return a step that adds a repository rule, which writes `expression` into the C++ list of capabilities."""
    rule = f'values = ", ".join([\n    {expression}\n    for cc in capabilities\n])'
    return add_source_file("third_party/gpus/cuda/hermetic/cuda_configure.bzl", rule)


def hide_setuptools(site):
    site.env["PYTHONPATH"] = str(site.write_file("python/setuptools.py", "raise ImportError").parent)


def hide_numpy(site):
    site.env["PYTHONPATH"] = str(site.write_file("python/numpy.py", "raise ImportError('no numpy')").parent)


@dataclass
class Scenario:
    """A build configuration, and the result that the preflight checks must report for it."""

    name: str
    outcome: str  # "reject" for one fatal finding, "warn" for one warning, or "pass" for no finding
    message_pattern: str  # must match the finding
    steps: list

    def create_site(self, directory):
        """Return a `FakeSite` in `directory` with this configuration."""
        return create_site(directory, *self.steps)


# fmt: off
SCENARIOS = [Scenario(name, outcome, message_pattern, steps) for name, outcome, message_pattern, *steps in [
    ("default", "pass", ""),
    ("default-cuda", "pass", "", CUDA_11),
    ("7.0-with-cuda-13", "reject", r"cannot compile for 7.0\..*support: 7.5, 8.0", add_cuda("13.0.88", "7.0")),
    ("9.0-with-cuda-11.4", "reject", r"cannot compile for 9.0\..*8.6, 8.7\.", add_cuda("11.4.1", "9.0")),
    ("capability-2.0", "reject", "2.4.0 cannot be built for 2.0", add_cuda("8.0.61", "2.0")),
    ("9.0a-with-2.4", "reject", "2.4.0 cannot be built for 9.0a", add_cuda("12.6.0", "9.0a")),
    ("9.0a-with-2.18", "reject", r"built for 9.0a\. .* use 9.0, .* 8.9, 9.0\.",
        *HERMETIC_CUDA, *INTEGER_CAPABILITIES, set_capability_list('cc.split("_")[1]')),
    ("9.0a-with-patched-2.18", "pass", "",
        *HERMETIC_CUDA, *INTEGER_CAPABILITIES, set_capability_list('cc.split("_")[1].rstrip("a")')),
    ("9.0a-with-2.20", "reject", "use 9.0,", *HERMETIC_CUDA, *INTEGER_CAPABILITIES, DOWNLOADED_RULE),
    ("no-cupti", "reject", "has no cupti.h", CUDA_11, remove_file("CUDA/extras/CUPTI/include/cupti.h")),
    ("cupti-only-in-extras", "reject", "LOCAL_CUDA_PATH, .* has no include/cupti.h",
        *HERMETIC_CUDA, remove_file("CUDA/include/cupti.h")),
    ("cudnn-only-in-lib64", "reject", "LOCAL_CUDNN_PATH, .* has no lib/libcudnn",
        *HERMETIC_CUDA, remove_file("cuDNN/lib")),
    ("incomplete-local-path", "reject", "LOCAL_NCCL_PATH, /absent, has no include/nccl.h",
        *HERMETIC_CUDA, add_source_file(".tf_configure.bazelrc", 'build:cuda --repo_env LOCAL_NCCL_PATH="/absent"')),
    ("clang-flag", "reject", r"xla/cc_to_llvm_ir.bzl contains the flag -fno-exp.*\n.*2.21.0_remove-llvm-flag.patch",
        CLANG_FLAG_IN_RULE),
    ("clang-flag-edited-by-shell", "pass", "",
        CLANG_FLAG_IN_RULE, set_parameters(preconfigopts="sed -i /sanitize/d xla/cc_to_llvm_ir.bzl && ")),
    ("clang-flag-in-bazelrc", "reject", ".bazelrc contains the flag -Wthread-safety,", add_source_file(
        ".bazelrc", 'build:linux --copt="-Wthread-safety"\nbuild:cuda_clang --copt=-Qunused-arguments')),
    ("clang-flag-in-select", "pass", "",
        add_source_file("tensorflow/BUILD", f'cc_library(copts = select({{":clang": ["{CLANG_FLAG}"]}}))')),
    ("no-capability", "warn", "build is for 3.5, 5.0, 6.0, 7.0, 8.0", add_cuda("11.4.1")),
    ("capability-in-shell", "warn", "overrides 7.0",
        CUDA_11, set_parameters(preconfigopts="export TF_CUDA_COMPUTE_CAPABILITIES=6.0 && ")),
    ("older-gpu", "warn", "for 7.0, .* capability 6.1.*kernel image is invalid", CUDA_11, add_gpu("6.1")),
    ("later-generation-gpu", "warn", "capability 8.0.*PTX", CUDA_11, add_gpu("8.0")),
    ("same-generation-gpu", "pass", "", CUDA_11, add_gpu("7.5")),
    ("driver-too-old", "reject", "driver .* supports CUDA 10.2", CUDA_11, add_gpu("7.0", driver_version=10020)),
    ("driver-broken", "reject", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", CUDA_11, add_gpu("7.0", init_status=803)),
    ("gpu-with-unknown-capability", "pass", "", CUDA_11, add_gpu("[N/A]")),
    ("1.7-with-cuda-8", "reject", r"(?s)requires libdevice.10.bc.*CUDA 9.0",
        add_cuda("8.0.61", "6.0"), set_attributes(version="1.7.0"), REQUIRES_LIBDEVICE_10),
    ("1.11-with-cuda-8", "pass", "",
        add_cuda("8.0.61", "6.0"), set_attributes(version="1.11.0"), ACCEPTS_OLD_LIBDEVICE),
    ("gcc-12-with-cuda-11.8", "reject", "CUDA 11.8.0 rejects gcc: .* later than 11", *CUDA_11_8_WITH_GCC_12),
    ("gcc-12-allowed", "pass", "",
        *CUDA_11_8_WITH_GCC_12, set_attributes(env={"NVCC_APPEND_FLAGS": "-allow-unsupported-compiler"})),
    ("gcc-12-allowed-by-patch", "pass", "",
        *CUDA_11_8_WITH_GCC_12,
        add_source_file("third_party/gpus/crosstool/clang/bin/wrapper.tpl", "--allow-unsupported-compiler")),
    ("gcc-11-with-cuda-11.8", "pass", "", add_cuda("11.8.0", "7.0", accepts_any_gcc=False), set_gcc_version(11)),
    ("cudnn-without-header", "reject", "/cuDNN has no include/cudnn.h", CUDA_11, remove_file("cuDNN/include/cudnn.h")),
    ("nccl-without-header", "reject", "/NCCL has no include/nccl.h", CUDA_11, remove_file("NCCL/include/nccl.h")),
    ("cudnn-path-overridden", "warn", "cudnn.h",
        CUDA_11, remove_file("cuDNN/include/cudnn.h"), set_parameters(preconfigopts="CUDNN_INSTALL_PATH=/opt/cudnn ")),
    ("no-cudnn", "reject", "requires cuDNN", CUDA_11, lambda site: site.modules.pop("cuDNN")),
    ("no-nvcc", "reject", "Cannot run .*/nvcc", CUDA_11, remove_file("CUDA/bin/nvcc")),
    ("incomplete-toolkit", "reject", "Could not find any cupti.h under /cuda", CUDA_11, MISSING_CUPTI),
    ("find-cuda-config-crashes", "warn", "ZeroDivisionError", CUDA_11, add_source_file(FIND_CUDA_CONFIG, "1 / 0")),
    ("2.4-with-cuda-12", "reject", "supports CUDA up to 11.x, .* with 12.6.0", add_cuda("12.6.0", "7.0"), CUDA_11_STUB),
    ("2.4-with-cuda-11.4", "pass", "", CUDA_11, CUDA_11_STUB),
    ("2.13-with-cuda-12", "pass", "", add_cuda("12.6.0", "7.0"), CUDA_11_STUB, CUDA_12_STUB),
    ("2.2-with-cudnn-8", "reject", "supports cuDNN up to 7.x", CUDA_11, CUDNN_7_STUB),
    ("nccl-of-another-version", "reject", "matching version 2.8.3",
        CUDA_11, NCCL_2_4_8_HEADER, set_nccl_module_version("2.8.3")),
    ("nccl-version-overridden", "warn", "2.8.3",
        CUDA_11, NCCL_2_4_8_HEADER, set_nccl_module_version("2.8.3"),
        set_parameters(preconfigopts="export TF_NCCL_VERSION=2.4.8 && ")),
    ("nccl-with-a-revision", "pass", "", CUDA_11, NCCL_2_4_8_HEADER, set_nccl_module_version("2.4.8-1")),
    ("no-patchelf", "reject", "not found on .PATH", CALLS_PATCHELF, hide_patchelf),
    ("no-patchelf-and-a-library-path", "reject", "not found on .PATH",
        CALLS_PATCHELF, hide_patchelf, set_parameters(preconfigopts="export LD_LIBRARY_PATH=/opt/lib && ")),
    ("no-patchelf-and-edited-requirements", "reject", "not found on .PATH",
        CALLS_PATCHELF, hide_patchelf, set_parameters(preconfigopts=f"sed -i /libclang/d {PIP_PACKAGE}/setup.py && ")),
    ("patchelf", "pass", "", CALLS_PATCHELF, PATCHELF),
    ("patchelf-not-on-action-path", "reject", "fix-patchelf.patch", add_wheel_rule(""), PATCHELF, hide_patchelf),
    ("patchelf-on-action-path", "pass", "", add_wheel_rule("use_default_shell_env = True"), PATCHELF),
    ("no-bdist-wheel", "reject", "bdist_wheel", CALLS_BDIST_WHEEL, hide_setuptools),
    ("bdist-wheel", "pass", "", CALLS_BDIST_WHEEL, hide_patchelf),
    ("requirement-missing", "reject", "requires libclang>=13, which no extension", add_requirements("libclang >= 13")),
    ("requirement-in-template", "reject", r"pytest<1, but the provided version is \d",
        add_requirements(["pytest < 1"], filename="setup.py.tpl")),
    ("requirement-edited-by-shell", "warn", "requires absent, which no extension or dependency provides\\.",
        add_requirements("libclang >= 13", "absent"), set_parameters(preconfigopts="sed -i /libclang/d setup.py && ")),
    ("requirement-unchecked", "warn", "libclang", add_requirements("libclang"), set_parameters(sanity_pip_check=False)),
    ("requirements-met", "pass", "", add_requirements("PyTest >= 1", "enum34; python_version < '3.4'")),
    ("jemalloc-without-huge-pages", "reject", "MADV_HUGEPAGE",
        remove_huge_page_support, set_parameters(with_jemalloc=True)),
    ("no-huge-pages", "pass", "", remove_huge_page_support),
    ("protobuf-3.17-with-2.5", "warn", "before 3.16",
        add_protobuf("3.17.3", 3017003, "3.17.3"), set_attributes(version="2.5.0")),
    ("protobuf-3.17-patched", "pass", "",
        add_protobuf("3.17.3", 3017003, "3.17.3"),
        add_source_file("tensorflow/core/kernels/example_parsing_ops.cc", "// status.message()")),
    ("protobuf-older", "warn", "written for protobuf 3.9.2",
        add_protobuf("3.6.1", 3006001, "3.6.1"), BUNDLES_PROTOBUF_3_9),
    ("protobuf-3.10", "pass", "", add_protobuf("3.10.0", 3010000, "3.10.0"), BUNDLES_PROTOBUF_3_9),
    ("protobuf-23", "pass", "", add_protobuf("23.0", 4023000, "4.23.0"), set_attributes(version="2.13.0")),
    ("protobuf-21", "pass", "", add_protobuf("3.21.9", 3021009, "4.21.9"), set_attributes(version="2.13.0")),
    ("protoc-version-mismatch", "reject", "3.14.0 for protoc, 3.10.0 for the headers",
        add_protobuf("3.14.0", 3010000, "3.10.0")),
    ("protobuf-python-version-mismatch", "reject", "3.14.0 for the Python", add_protobuf("3.10.0", 3010000, "3.14.0")),
    ("protobuf-python-4-with-bundled", "warn", "rejects the code",
        add_protobuf(None, 0, "4.21.9"), BUNDLES_PROTOBUF_3_9),
    ("curl-with-boringssl", "reject", "curl without boringssl",
        SYSTEM_CURL, set_parameters(preconfigopts="TF_SYSTEM_LIBS=curl ")),
    ("curl-with-openssl", "pass", "",
        SYSTEM_CURL, set_parameters(preconfigopts='export TF_SYSTEM_LIBS="curl,boringssl" && ')),
    ("curl-added", "pass", "", SYSTEM_CURL, set_parameters(preconfigopts="TF_SYSTEM_LIBS=curl,$TF_SYSTEM_LIBS ")),
    ("absl-without-build-file", "reject", "absl_py, but .* no BUILD file",
        SYSTEM_ABSL, ABSL_WITHOUT_BUILD_FILE, set_parameters(preconfigopts="TF_SYSTEM_LIBS=absl_py ")),
    ("absl-selected-automatically", "pass", "", SYSTEM_ABSL, ABSL_WITHOUT_BUILD_FILE),
    ("nsync-module-empty", "reject", r"(?s)include nsync_cv.h .* or link -lnsync_cpp .*Reinstall nsync",
        add_nsync(header=None, libraries=())),
    ("nsync-header-incomplete", "reject", "nsync_cpp.h: No such file", add_nsync(header='#include "nsync_cpp.h"\n')),
    ("nsync-without-c++-library", "reject", "cannot link -lnsync_cpp", add_nsync(libraries=["nsync"])),
    ("library-loads-zstd", "reject", "nsync loads .*/libzstd.so.1, ", add_nsync(), link_nsync_with_zstd()),
    ("library-loads-symbolic-zstd", "pass", "", add_nsync(), link_nsync_with_zstd("-Wl,-Bsymbolic-functions")),
    ("library-loads-zstd-in-2.13", "pass", "", add_nsync(), link_nsync_with_zstd(version="2.13.0")),
    ("library-loads-hidden-zstd", "pass", "",
        add_nsync(), link_nsync_with_zstd(), add_source_file("tensorflow/tf_framework_version_script.lds", "ZSTD*;")),
    ("library-loads-zstd-with-exclusion", "warn", "libzstd",
        add_nsync(), link_nsync_with_zstd(), exclude_exported_symbols_audit),
    ("nsync-complete", "pass", "", add_nsync()),
    ("nsync-with-compiler-that-ignores-library-path", "pass", "",
        add_nsync(), add_program("g++", 'PATH=${PATH#*:} exec env -u LIBRARY_PATH g++ "$@"')),
    ("nsync-on-path-that-bazel-passes-on", "pass", "", add_nsync(header=None), add_nsync_to_cplus_include_path),
    ("nsync-rootless-and-missing", "reject", "sets no .EBROOT.* development package", add_nsync(root=None)),
    ("nsync-rootless-and-present", "pass", "", add_nsync(root=None), add_nsync_to_default_search_paths),
    ("nsync-on-paths-that-bazel-drops", "reject", "nsync_cv.h", add_nsync(root=None), add_nsync_to_module_search_paths),
    ("nsync-empty-but-bundled", "pass", "", add_nsync(header=None), set_parameters(preconfigopts="TF_SYSTEM_LIBS='' ")),
    ("nsync-on-path-from-shell", "warn", "nsync_cv.h",
        add_nsync(header=None), set_parameters(preconfigopts="export CPATH=/opt/include && ")),
    ("nsync-on-path-from-buildopts", "warn", "nsync_cv.h",
        add_nsync(header=None), set_parameters(buildopts="--copt=-I/opt/include")),
    ("no-numpy", "reject", "no numpy", REQUIRES_NUMPY, hide_numpy),
    ("bazel-too-old", "reject", "3.1.0 to 3.99.0, .* version 2.0.0", REQUIRES_BAZEL_3, set_bazel_version("2.0.0")),
    ("bazel-too-new", "reject", "3.1.0 to 3.99.0, .* version 4.0.0", REQUIRES_BAZEL_3, set_bazel_version("4.0.0")),
    ("bazel-script-too-new", "reject", "is version 4.0.0",
        REQUIRES_BAZEL_3, add_program("bazel", "echo 'bazel 4.0.0- (@non-git)'")),
    ("bazel-too-new-for-1.13", "reject", "0.19.0 to 0.21.0, .* version 3.7.1",
        add_source_file("configure.py", "# check_bazel_version('0.19.0', '0.21.0')")),
    ("bazel-too-old-for-1.11", "reject", "0.15.0 or later, .* version 0.9.0",
        add_source_file("configure.py", "# check_bazel_version('0.15.0')"), set_bazel_version("0.9.0")),
    ("bazel-above-optional-limit", "reject", "export TF_IGNORE_MAX_BAZEL_VERSION=1",
        OPTIONAL_BAZEL_3_LIMIT, set_bazel_version("4.0.0")),
    ("bazel-limit-ignored", "pass", "",
        OPTIONAL_BAZEL_3_LIMIT, set_bazel_version("4.0.0"),
        set_parameters(preconfigopts="export TF_IGNORE_MAX_BAZEL_VERSION=1 && ")),
    ("bazel-within-range", "pass", "", REQUIRES_BAZEL_3, add_source_file(".bazelversion", "3.1.0\n")),
    ("bazelversion-differs", "warn", "Bazel 5.3.0 .* is version 3.7.1",
        add_source_file(".bazelversion", "\ufeff5.3.0\r\n# note")),
    ("bazel-needs-ld-library-path", "reject", "process-wrapper .* libruntime.so",
        add_bazel_with_dynamic_helper(has_rpath=False)),
    ("bazel-with-rpath", "pass", "", add_bazel_with_dynamic_helper(has_rpath=True)),
    ("explicit-48-jobs", "warn", "with --parallel=48, the compiler may be killed",
        set_job_memory(32768), set_attributes(parallel=48)),
    ("heap-above-limit", "reject", "4096 MB, but this job has 2048", set_job_memory(2048)),
    ("smaller-heap", "warn", "Compile jobs: 1", set_job_memory(2048), set_parameters(jvm_max_memory=1024)),
    ("heap-above-ulimit", "reject", "ulimit -v", set_attributes(launcher=["prlimit", f"--as={3 << 30}"])),
    ("low-process-limit", "reject", "unable to create new native thread", set_process_limit(100)),
    ("nfs", "warn", "is on NFS", add_program("stat", "echo nfs")),
    ("no-locks", "reject", "lock files .* No locks available", disable_file_locks),
    ("noexec", "reject", "mounted noexec", mount_tmpfs("noexec")),
    ("read-only", "reject", "write files .* Read-only", mount_tmpfs("ro")),
    # The sizes include 512 kB for the helper programs that the Bazel check extracts there concurrently.
    ("builddir-below-minimum", "reject", "build has 5 MB free, but needs about 300",
        add_cpp_files(100), mount_tmpfs("size=5632k")),
    ("builddir-below-estimate", "warn", "build has 100 MB free", add_cpp_files(100), mount_tmpfs("size=102912k")),
    ("few-inodes", "reject", "has only .* free inodes", add_cpp_files(100), mount_tmpfs("nr_inodes=20")),
    ("full-installdir", "reject", "TensorFlow has 1 MB free", add_cpp_files(100), mount_tmpfs("size=1m", "software")),
]]
# fmt: on
