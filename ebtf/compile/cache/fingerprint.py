"""The fingerprint of a build: a digest of its inputs outside the workspace, which Bazel does not track."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ebtf.compile.cache.rpath_wrappers import is_wrapper_directory
from ebtf.compile.context import BuildContext
from ebtf.compile.syslibs import PYTHON_PACKAGES, SystemLibs
from ebtf.host import limits
from ebtf.host.node import Node
from ebtf.util.files import compute_sha256

DIGEST_LENGTH = 32  # hexadecimal digits
RESUME_SUFFIX = ".resume"  # appended to the name of the build directory
_MAX_HASH_THREADS = 8
_TOOL_NAMES = ("gcc", "g++", "as", "ar", "ld", "ld.bfd", "ld.gold", "ld.lld")
_LINKABLE_FILE = re.compile(r".*\.(a|o|so)")
# Prints Python's and NumPy's include directories, and the location of each other module in its arguments.
_PRINT_PYTHON_PATHS_SCRIPT = """
import os, sys, sysconfig
print(sysconfig.get_path("include"))
for name in sys.argv[1:]:
    try:
        module = __import__(name, fromlist=["*"])
    except Exception:
        continue
    print(module.get_include() if name == "numpy" else list(getattr(module, "__path__", [module.__file__]))[0])
"""


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """A digest of the compiler, headers, libraries, settings and CPU of a build, with the files that it covers."""

    digest: str
    files: list[Path] = field(default_factory=list)  # the covered files outside `build_path_prefixes`
    programs: list[Path] = field(default_factory=list)  # the compiler and its tools
    library_dirs: list[str] = field(default_factory=list)  # the linker's search path
    build_path_prefixes: tuple[str, ...] = ()  # the directories that every attempt rewrites, each ending in "/"
    file_digests: dict[Path, str] = field(default_factory=dict)  # for all covered files
    # The arguments of `compute_fingerprint`, with which a Slurm task repeats the call on its node.
    rpath_settings: str = ""
    buildopts: str = ""


def compute_fingerprint(
    context: BuildContext, system_libs: SystemLibs, node: Node, rpath_settings: str, buildopts: str
) -> Fingerprint:
    """Return the fingerprint of the build in `context`, with `system_libs`, on `node`.

    `rpath_settings` are hashed, because EasyBuild's RPATH wrappers apply them to commands outside Bazel's control.
    `buildopts` is stored, but not hashed.
    """
    flags = shlex.split(context.env.get("CXXFLAGS", ""))
    compiler_output = context.run_command(context.cxx, *flags, "-E", "-v", "-xc++", os.devnull).stdout
    library_dirs = _list_library_directories(system_libs, compiler_output)
    programs = [file for file in _iter_program_paths(context, compiler_output) if file.is_file()]
    candidate_paths = [
        *_iter_files(_list_include_and_tool_directories(context, system_libs, compiler_output)),
        *_iter_python_sources(context, system_libs),
        *_iter_libraries(library_dirs),
        *programs,
    ]
    files = sorted({path for path in candidate_paths if path.is_file()})
    with ThreadPoolExecutor(min(_MAX_HASH_THREADS, limits.get_core_count())) as executor:
        file_digests = dict(zip(files, executor.map(compute_file_digest, files), strict=True))

    build_path_prefixes = _get_build_path_prefixes(context)
    return Fingerprint(
        digest=_compute_digest(context, node, rpath_settings, file_digests),
        files=[file for file in files if not str(file).startswith(build_path_prefixes)],
        programs=programs,
        library_dirs=library_dirs,
        build_path_prefixes=build_path_prefixes,
        file_digests=file_digests,
        rpath_settings=rpath_settings,
        buildopts=buildopts,
    )


def compute_file_digest(file: Path) -> str:
    """Return the SHA-256 checksum of `file`, or "" if it is missing or unreadable."""
    try:
        return compute_sha256(file) if file.is_file() else ""
    except OSError:  # the compiler cannot read it either
        return ""


def replace_install_directory(text: str, context: BuildContext) -> str:
    """Replace `context.installdir` and its real path in `text` with a placeholder, as they differ between rebuilds."""
    paths = {str(context.installdir), os.path.realpath(context.installdir)}
    alternatives = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.sub(rf"(?:{alternatives})(?![\w.+-])", "%(installdir)s", text)


def _compute_digest(context: BuildContext, node: Node, rpath_settings: str, file_digests: Mapping[Path, str]) -> str:
    """Hash `context.shell_prefix`, `rpath_settings`, the CPU of `node` and `file_digests`.

    Any change to the hashed bytes invalidates all existing resume directories and disk caches.
    """
    settings = [replace_install_directory(text, context) for text in (context.shell_prefix, rpath_settings)]
    hasher = hashlib.sha256(repr((*settings, node.microarchitecture, node.features)).encode())
    file_list = "".join(f"{file} {digest}\0" for file, digest in file_digests.items())
    entries = set(replace_install_directory(file_list, context).split("\0"))
    hasher.update(os.fsencode("\0".join(sorted(entries))))
    return hasher.hexdigest()[:DIGEST_LENGTH]


def _get_build_path_prefixes(context: BuildContext) -> tuple[str, ...]:
    """Return the build, resume and installation directories of `context` and their real paths, each ending in "/"."""
    directories = [context.builddir, Path(f"{context.builddir}{RESUME_SUFFIX}"), context.installdir]
    real_directories = [directory.resolve() for directory in directories]
    return tuple(sorted({f"{directory}/" for directory in directories + real_directories}))


def _list_library_directories(system_libs: SystemLibs, compiler_output: str) -> list[str]:
    """Return the real paths of the library directories of `system_libs`, and of those in `compiler_output`."""
    directories = list(system_libs.library_dirs)
    for search_path in re.findall(r"^LIBRARY_PATH=(.*)", compiler_output, re.MULTILINE):
        directories += search_path.split(":")
    return sorted({os.path.realpath(directory) for directory in directories if directory})


def _list_include_and_tool_directories(
    context: BuildContext, system_libs: SystemLibs, compiler_output: str
) -> list[str]:
    """Return the directories of the headers and tools that the build in `context` may read.

    `compiler_output` is the output of the compiler's -v, which lists its include search path.
    """
    match = re.search(r'#include "\.\.\." search starts here:(.*)End of search list', compiler_output, re.DOTALL)
    search_list = match[1] if match else ""
    directories = [*re.findall(r"^ (/\S+)", search_list, re.MULTILINE), *system_libs.include_dirs]
    for name, dependency in context.dependencies.items():
        if dependency.root and (dependency.is_direct or name in ("CUDA", "CUDAcore", "binutils")):
            directories += [str(dependency.root / subdirectory) for subdirectory in ("bin", "include", "nvvm")]
    return directories


def _iter_python_sources(context: BuildContext, system_libs: SystemLibs) -> Iterator[Path]:
    """Yield the headers and sources of Python, NumPy, Cython and the Python packages in `system_libs`."""
    packages = [PYTHON_PACKAGES.get(name.removesuffix("_archive")) for name in system_libs.used]
    modules = ["numpy", "Cython", *filter(None, packages)]
    output = context.run_command(context.python, "-c", _PRINT_PYTHON_PATHS_SCRIPT, *modules).stdout
    paths = [line for line in output.splitlines() if line.startswith("/")]
    # Every attempt reinstalls the Python packages, and only their source files are reproducible.
    yield from (file for file in _iter_files(paths) if file.suffix in (".h", ".py", ".pxd"))


def _iter_libraries(library_dirs: list[str]) -> Iterator[Path]:
    """Yield the libraries and object files in `library_dirs`, without descending into subdirectories."""
    for directory in library_dirs:
        yield from (file for file in Path(directory).glob("*") if _LINKABLE_FILE.fullmatch(file.name))


def _iter_program_paths(context: BuildContext, compiler_output: str) -> Iterator[Path]:
    """Yield the possible paths of the compiler and its tools, from $PATH in `context` and from `compiler_output`."""
    directories = context.env["PATH"].split(os.pathsep)
    search_path = os.pathsep.join(directory for directory in directories if not is_wrapper_directory(directory))
    for tool_name in (context.cc, context.cxx, *_TOOL_NAMES):
        if tool_path := shutil.which(tool_name, path=search_path):
            yield Path(tool_path)
    yield from map(Path, re.findall(r"^COLLECT_GCC=(/.*)", compiler_output, re.MULTILINE))
    for compiler in map(Path, re.findall(r'^ "?(/[^\s"]+)"? .*-E', compiler_output, re.MULTILINE)):
        for name in (compiler.name, "cc1", "collect2", "lto1", "specs"):
            yield compiler.with_name(name)


def _iter_files(root_paths: Iterable[str]) -> Iterator[Path]:
    """Yield each of `root_paths` and every file below it. Symlinks are followed, and each directory is listed once."""
    visited_directories = set()
    for root_path in root_paths:
        yield Path(root_path)
        for parent, subdirectories, file_names in os.walk(root_path, followlinks=True):
            real_parent = os.path.realpath(parent)
            if real_parent in visited_directories:
                subdirectories.clear()
            else:
                visited_directories.add(real_parent)
                subdirectories.sort()
                yield from (Path(real_parent, name) for name in file_names)
