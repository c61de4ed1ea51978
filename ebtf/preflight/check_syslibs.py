"""Preflight check that the toolchain can include the header and link the libraries of each system library."""

import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ebtf.compile.context import BuildContext, Finding
from ebtf.compile.syslibs import EASYBUILD_MODULES, SystemLibs, get_requested_names, select_system_libs
from ebtf.compile.system_build_files import read_system_library_usage
from ebtf.preflight.search_paths import create_probe_context, may_add_search_paths

CHECK_NAME = "system libraries"
# The system BUILD files name the libraries to link, but no headers. The keys are those of `EASYBUILD_MODULES`.
HEADERS = {
    "boringssl": "openssl/evp.h",
    "com_github_grpc_grpc": "grpcpp/grpcpp.h",
    "com_google_absl": "absl/base/config.h",
    "com_google_protobuf": "google/protobuf/stubs/common.h",
    "com_googlesource_code_re2": "re2/re2.h",
    "curl": "curl/curl.h",
    "double_conversion": "double-conversion/double-conversion.h",
    "flatbuffers": "flatbuffers/flatbuffers.h",
    "gif": "gif_lib.h",
    "icu": "unicode/utypes.h",
    "jpeg": "jpeglib.h",
    "jsoncpp_git": "json/json.h",
    "libjpeg_turbo": "jpeglib.h",
    "lmdb": "lmdb.h",
    "nsync": "nsync_cv.h",
    "org_sqlite": "sqlite3.h",
    "png": "png.h",
    "pybind11": "pybind11/pybind11.h",
    "snappy": "snappy.h",
    "zlib": "zlib.h",
}

type Probe = Callable[[Sequence[str]], str]


def check_system_libraries(context: BuildContext) -> Iterator[Finding]:
    """Yield one finding for each library in TF_SYSTEM_LIBS that `context.cxx` cannot compile or link against."""
    libs = select_system_libs(context)
    usage = read_system_library_usage(context.source, get_requested_names(context, libs))
    headers = {}
    for name, library in usage.items():
        header = HEADERS.get(name.removesuffix("_archive"))
        if header and not library.copies_headers:
            headers[name] = header
    probe_context = create_probe_context(context, libs)
    header_errors = _find_failures(partial(_include_headers, probe_context), sorted(set(headers.values())))
    link_names = sorted({link_name for library in usage.values() for link_name in library.link_names})
    link_errors = _find_failures(partial(_link_libraries, probe_context, libs), link_names)
    for name, library in sorted(usage.items()):
        problems = [f"link -l{item} ({link_errors[item]})" for item in library.link_names if item in link_errors]
        if (header := headers.get(name, "")) in header_errors:
            problems.insert(0, f"include {header} ({header_errors[header]})")
        if problems:
            cause = f"{name} is in TF_SYSTEM_LIBS, but {context.cxx} cannot {' or '.join(problems)}."
            yield Finding(CHECK_NAME, cause, _describe_remedy(context, name), fatal=not may_add_search_paths(context))


def _describe_remedy(context: BuildContext, name: str) -> str:
    """Return the remedy for the unusable library `name`, which depends on where it should come from."""
    modules = ["OpenSSL"] if name == "boringssl" else EASYBUILD_MODULES.get(name.removesuffix("_archive"), [name])
    dependency = next((context.dependencies[module] for module in modules if module in context.dependencies), None)
    if not dependency:
        return f"Add {modules[0]} to the dependencies, or install the operating system's development package for it."
    if not dependency.root:
        return (
            f"The module of {dependency.name} sets no $EBROOT variable. Reinstall it with EasyBuild, "
            "or install the operating system's development package for it."
        )
    return f"Reinstall {dependency.name}: {dependency.root} must contain its headers and libraries for this toolchain."


def _find_failures(run_probe: Probe, items: Sequence[str]) -> dict[str, str]:
    """Return `{item: error}` for the `items` that fail `run_probe`. If all succeed, it runs only once."""
    if not items or not run_probe(items):
        return {}
    if run_probe([]):  # the compiler fails for any input, which the C library check reports
        return {}
    return {item: error for item in items if (error := run_probe([item]))}


def _include_headers(context: BuildContext, headers: Sequence[str]) -> str:
    """Preprocess `headers`, and return the error, or "" on success."""
    lines = []
    for header in headers:
        if header.startswith("pybind11/"):  # it includes Python.h, which only Bazel locates
            lines += [f"#if !__has_include(<{header}>)", "#error not found", "#endif"]
        else:
            lines.append(f"#include <{header}>")
    program = "\n".join([*lines, ""])
    error = _run_compiler(context, program, "-E", "-o", os.devnull)
    # A header may require the language standard that TensorFlow's bazelrc selects.
    return error if error and _run_compiler(context, program, "-std=c++17", "-E", "-o", os.devnull) else ""


def _link_libraries(context: BuildContext, libs: SystemLibs, link_names: Sequence[str]) -> str:
    """Link a shared library against `link_names`, and return the error, or "" on success."""
    options = [*(f"-L{directory}" for directory in libs.library_dirs), *(f"-l{name}" for name in link_names)]
    with tempfile.TemporaryDirectory() as directory:
        return _run_compiler(context, "", "-shared", "-fPIC", "-o", os.path.join(directory, "probe.so"), *options)


def _run_compiler(context: BuildContext, program: str, *options: str) -> str:
    """Compile the C++ `program` with `options`, and return the first error message, or "" on success."""
    try:
        result = context.run_command(
            context.cxx, *shlex.split(context.env.get("CXXFLAGS", "")), "-xc++", "-", *options, stdin=program
        )
    except OSError as error:
        return str(error)
    if not result.returncode:
        return ""
    message = re.search(r"(?m)(?:error: |\bld(?:\.\w+)?: (?!warning|error))(.+)", result.stdout)
    return message[1] if message else f"exit code {result.returncode}"
