"""The `//verify/audit` checks, which compare TensorFlow's shared libraries with the requested build options."""

import re
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError

from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo
from ebtf.verify.cuda_libraries import check_cuda_libraries
from ebtf.verify.elf import SharedLibrary


class SystemLibrary(NamedTuple):
    """A dependency that TensorFlow can link from the system instead of compiling its bundled version."""

    option_names: str  # its names in TF_SYSTEM_LIBS across TensorFlow versions, separated by spaces
    soname_prefix: str
    marker_symbol: str = ""  # a symbol that only this library defines
    is_optional: bool = False  # a correct build may not use it at all


BORINGSSL_SYMBOL = "CBS_init"
# The keys are the names of the checks: //verify/audit:KEY.
SYSTEM_LIBRARIES = {
    "absl": SystemLibrary("com_google_absl", "libabsl_"),
    "curl": SystemLibrary("curl", "libcurl", "curl_easy_init", is_optional=True),
    "double_conversion": SystemLibrary("double_conversion", "libdouble-conversion"),
    "gif": SystemLibrary("gif gif_archive", "libgif", "DGifOpen"),
    "grpc": SystemLibrary("grpc com_github_grpc_grpc", "libgrpc", "grpc_init"),
    "hwloc": SystemLibrary("hwloc", "libhwloc", "hwloc_topology_init", is_optional=True),
    "icu": SystemLibrary("icu", "libicuuc"),
    "jpeg": SystemLibrary("jpeg libjpeg_turbo", "libjpeg", "jpeg_read_header"),
    "jsoncpp": SystemLibrary("jsoncpp_git", "libjsoncpp", "_ZN4Json5ValueD1Ev"),
    "lmdb": SystemLibrary("lmdb", "liblmdb", "mdb_env_open", is_optional=True),
    "png": SystemLibrary("png png_archive", "libpng", "png_read_info"),
    "protobuf": SystemLibrary("com_google_protobuf protobuf_archive", "libprotobuf"),
    "re2": SystemLibrary("com_googlesource_code_re2", "libre2", "_ZN3re23RE2D1Ev"),
    "snappy": SystemLibrary("snappy", "libsnappy", "_ZN6snappy19MaxCompressedLengthEm"),
    "sqlite": SystemLibrary("org_sqlite", "libsqlite3", "sqlite3_open_v2"),
    "ssl": SystemLibrary("boringssl", "libcrypto", BORINGSSL_SYMBOL, is_optional=True),
    "zlib": SystemLibrary("zlib zlib_archive", "libz.", "inflateEnd"),
}
_SHARED_LIBRARY_SUFFIX = re.compile(r"\.so[.\d]*$")


def audit_libraries(build: BuildInfo, env: Mapping[str, str], loaded_paths: Collection[str]) -> list[TestResult]:
    """Compare the installed shared libraries with the options in `build`, and return a result for each check.

    `env` is the environment of TensorFlow's module. `loaded_paths` lists the shared libraries of a process that has
    imported TensorFlow.
    """
    if not build.location:
        return [_create_result("files", Status.SKIPPED, "the location of this TensorFlow is unknown")]
    marker_symbols = [dependency.marker_symbol for dependency in SYSTEM_LIBRARIES.values() if dependency.marker_symbol]
    libraries = []
    for path in _find_tensorflow_libraries(build):
        try:
            libraries.append(SharedLibrary.read(path, marker_symbols))
        except (ELFError, KeyError, OSError, struct.error) as error:
            return [_create_result("files", Status.FAILED, f"{path} is not a valid shared library: {error}")]
    if not libraries:
        message = f"{build.location} contains no TensorFlow shared library"
        return [_create_result("files", Status.FAILED, message)]

    checks = {"files": (Status.PASSED, f"{len(libraries)} shared libraries")}
    for name, dependency in SYSTEM_LIBRARIES.items():
        if _find_option_name(dependency, build):
            checks[name] = _check_system_library(dependency, build, libraries, env, loaded_paths)
    if not build.system_libs:
        checks["system_libs"] = Status.SKIPPED, "TF_SYSTEM_LIBS is empty or unknown for this build"
    if build.cuda:
        checks["cuda_libraries"] = check_cuda_libraries(build, libraries, env)
    checks["executable_stack"] = _check_stack_flags(libraries)
    checks["one_ssl"] = _check_ssl_conflict(libraries)
    checks["capabilities"] = _check_compute_capabilities(build, libraries)
    return [_create_result(name, status, message) for name, (status, message) in checks.items()]


def _create_result(check_name: str, status: Status, message: str) -> TestResult:
    return TestResult(label=f"//verify/audit:{check_name}", status=status, message=message)


def _find_tensorflow_libraries(build: BuildInfo) -> list[Path]:
    """Return the shared libraries of `build`, largest first, so that messages name a main library."""
    paths = set()
    for package_name in ("tensorflow", "tensorflow_core"):
        for path in Path(build.location, package_name).rglob("*.so*"):
            if _SHARED_LIBRARY_SUFFIX.search(path.name) and path.is_file():
                paths.add(path.resolve())
    return sorted(paths, key=lambda path: (-path.stat().st_size, path))


def _find_option_name(dependency: SystemLibrary, build: BuildInfo) -> str | None:
    """Return the name under which the TF_SYSTEM_LIBS of `build` lists `dependency`, or None."""
    return next((name for name in dependency.option_names.split() if name in build.system_libs), None)


def _find_needed_sonames(libraries: list[SharedLibrary], *soname_prefixes: str) -> list[str]:
    """Return the sorted DT_NEEDED entries of `libraries` that start with one of `soname_prefixes`."""
    sonames = {soname for library in libraries for soname in library.needed_sonames}
    return sorted(soname for soname in sonames if soname.startswith(soname_prefixes))


def _find_defining_library(libraries: list[SharedLibrary], symbol: str) -> str | None:
    """Return the file name of the first of `libraries` that defines `symbol`, or None."""
    return next((library.path.name for library in libraries if symbol in library.defined_symbols), None)


def _find_module_libraries(pattern: str, env: Mapping[str, str]) -> Iterator[Path]:
    """Yield the files that match the glob `pattern` in the library directories of the modules loaded in `env`."""
    module_roots = [value for name, value in env.items() if name.startswith("EBROOT")]
    for root in module_roots:
        for subdirectory in ("lib", "lib64"):
            for path in Path(root, subdirectory).glob(pattern):
                yield path.resolve()


def _check_system_library(
    dependency: SystemLibrary,
    build: BuildInfo,
    libraries: list[SharedLibrary],
    env: Mapping[str, str],
    loaded_paths: Collection[str],
) -> tuple[Status, str]:
    """Check that `libraries` link `dependency` and contain no bundled version. Return the status and the message."""
    needed_sonames = _find_needed_sonames(libraries, dependency.soname_prefix)
    if not needed_sonames:
        module_files = sorted(_find_module_libraries(f"{dependency.soname_prefix}*", env))
        if module_files and all(path.suffix in (".a", ".la") for path in module_files):
            message = f"{module_files[0]} is a static library, which is indistinguishable from the bundled version"
            return Status.SKIPPED, message

    library_name = dependency.soname_prefix.rstrip("._")
    expectation = f"{_find_option_name(dependency, build)} is listed in TF_SYSTEM_LIBS"
    if defining_library := _find_defining_library(libraries, dependency.marker_symbol):
        evidence = f"{defining_library} defines {dependency.marker_symbol}"
    elif needed_sonames:
        return _check_loaded_file(needed_sonames[0], env, loaded_paths)
    elif dependency.is_optional:
        return Status.SKIPPED, f"this build does not use {library_name}"
    else:
        evidence = f"no TensorFlow library links {library_name}"
    return Status.FAILED, f"{expectation}, but {evidence}: the bundled version was compiled in"


def _check_loaded_file(soname: str, env: Mapping[str, str], loaded_paths: Collection[str]) -> tuple[Status, str]:
    """Check that `soname` was loaded from a module of `env`, if one provides it. Return the status and the message."""
    expected_paths = {str(path) for path in _find_module_libraries(soname, env)}
    actual_paths = [path for path in loaded_paths if Path(path).name.startswith(soname)]
    if expected_paths and actual_paths and expected_paths.isdisjoint(loaded_paths):
        return Status.FAILED, f"{actual_paths[0]} is loaded instead of the dependency's {min(expected_paths)}"
    return Status.PASSED, f"links {soname}"


def _check_stack_flags(libraries: list[SharedLibrary]) -> tuple[Status, str]:
    """Check that none of `libraries` requests an executable stack. Return the status and the message."""
    filenames = [library.path.name for library in libraries if library.has_executable_stack]
    if not filenames:
        return Status.PASSED, ""
    others = f" and {len(filenames) - 1} other libraries" if len(filenames) > 1 else ""
    return Status.FAILED, (
        f"An executable stack is requested by {filenames[0]}{others}, which glibc 2.41 and SELinux refuse to load. "
        "Add --linkopt=-Wl,-z,noexecstack to buildopts"
    )


def _check_ssl_conflict(libraries: list[SharedLibrary]) -> tuple[Status, str]:
    """Check that `libraries` do not load both BoringSSL and OpenSSL. Return the status and the message.

    Both export the same symbols, so one frees memory that the other allocated: `free(): invalid pointer`.
    """
    boringssl_library = _find_defining_library(libraries, BORINGSSL_SYMBOL)
    openssl_sonames = _find_needed_sonames(libraries, "libssl.", "libcrypto.", "libcurl")
    if boringssl_library and openssl_sonames:
        return Status.FAILED, (
            f"{boringssl_library} exports BoringSSL, and {openssl_sonames[0]} loads OpenSSL. "
            "Their symbols conflict, so jobs will crash. List both curl and boringssl in TF_SYSTEM_LIBS, or neither"
        )
    return Status.PASSED, ""


def _check_compute_capabilities(build: BuildInfo, libraries: list[SharedLibrary]) -> tuple[Status, str]:
    """Check that `libraries` have machine code for each of `build.capabilities`. Return the status and the message."""
    compiled = {capability for library in libraries for capability in library.capabilities}
    compiled_text = ", ".join(sorted(compiled, key=float)) or "no GPU"
    summary = f"the libraries contain machine code for {compiled_text}"
    if not build.capabilities:
        return Status.SKIPPED, f"cuda_compute_capabilities is empty or unknown for this build; {summary}"
    # The fat binary stores 9.0a and 10.0f without their suffixes.
    missing = [capability for capability in build.capabilities if capability.rstrip("af") not in compiled]
    if missing:
        return Status.FAILED, f"cuda_compute_capabilities includes {', '.join(missing)}, but {summary}"
    return Status.PASSED, summary
