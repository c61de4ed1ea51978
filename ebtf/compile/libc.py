"""Select the workarounds that the toolchain's C library needs, by compiling and linking small programs."""

import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ebtf.compile.context import BuildContext, Finding

EMPTY_PROGRAM = "int main(void) { return 0; }"
HUGE_PAGES_PROGRAM = "#include <sys/mman.h>\nint main(void) { return madvise(0, 0, MADV_HUGEPAGE); }"
# {library: (function, program that calls it)}. glibc moved clock_gettime into libc in 2.17, and dladdr in 2.34.
LIBRARY_PROBES = {
    "rt": ("clock_gettime", "#include <time.h>\nint main(void) { struct timespec t; return clock_gettime(0, &t); }"),
    "dl": ("dladdr", "#include <dlfcn.h>\nint main(void) { Dl_info i; return dladdr(&i, &i); }"),
}


@dataclass
class Workarounds:
    """Whether to use jemalloc and which extra libraries to link, with the console lines and findings about that."""

    jemalloc: bool = False
    libraries: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def bazel_options(self) -> list[str]:
        """The options that link `libraries` into targets and build tools."""
        return [option for library in self.libraries for option in format_link_options(f"-l{library}")]


def format_link_options(linker_argument: str) -> list[str]:
    """Return the Bazel options that pass `linker_argument` to the linker, for targets and for build tools."""
    return [f"--linkopt={linker_argument}", f"--host_linkopt={linker_argument}"]


def select_workarounds(context: BuildContext) -> Workarounds:
    """Probe the toolchain of `context`, and return whether to use jemalloc, -lrt and -ldl."""
    workarounds = Workarounds()
    if link_error := _get_link_error(context, EMPTY_PROGRAM):
        cause = f"{context.cc} cannot build an empty program: {link_error}"
        remedy = "Check that the compiler accepts $CFLAGS, which EasyBuild derives from toolchainopts and --optarch."
        workarounds.findings.append(Finding("compiler", cause, remedy))
        return workarounds
    _configure_jemalloc(context, workarounds)
    _configure_library(context, workarounds, "rt", context.with_librt)
    _configure_library(context, workarounds, "dl", context.with_libdl)
    return workarounds


def _configure_jemalloc(context: BuildContext, workarounds: Workarounds) -> None:
    """Enable jemalloc in `workarounds`, unless it cannot work or `context.with_jemalloc` is False."""
    source = context.source
    is_supported = source.has_configure_variable("TF_NEED_JEMALLOC")
    is_bundled = "jemalloc" not in source.system_libs or not context.is_direct_dependency("jemalloc")
    needs_huge_pages = is_bundled and "#define JEMALLOC_THP" in source.read_text("third_party/jemalloc.BUILD")
    unusable_reason = ""
    if not is_supported:
        unusable_reason = f"TensorFlow {context.version} has no jemalloc support"
    elif needs_huge_pages and _get_link_error(context, HUGE_PAGES_PROGRAM):
        unusable_reason = "the bundled jemalloc needs MADV_HUGEPAGE, which this toolchain's sys/mman.h lacks"

    if context.with_jemalloc and unusable_reason:
        cause = f"with_jemalloc is True, but {unusable_reason}."
        workarounds.findings.append(Finding("jemalloc", cause, "Remove with_jemalloc from the easyconfig."))
    workarounds.jemalloc = not unusable_reason and context.with_jemalloc is not False
    if workarounds.jemalloc:
        workarounds.notes.append("jemalloc: on")
    elif is_supported:
        reason = unusable_reason or "with_jemalloc is False"
        workarounds.notes.append(f"jemalloc: off, because {reason}")


def _configure_library(context: BuildContext, workarounds: Workarounds, library: str, requested: bool | None) -> None:
    """Add `library` to `workarounds` if the toolchain needs it or `requested`, the value of with_libNAME, is True."""
    function, program = LIBRARY_PROBES[library]
    is_required = bool(_get_link_error(context, program))
    if not is_required and not requested:
        return
    flag = f"-l{library}"
    parameter = f"with_lib{library}"
    unset_remedy = f"Remove {parameter} from the easyconfig."
    if requested is False:
        cause = f"{parameter} is False, but with this toolchain {function} does not link without {flag}."
        workarounds.findings.append(Finding(flag, cause, unset_remedy))
    elif link_error := _get_link_error(context, program, flag):
        remedy = "Install the C library's development files." if is_required else unset_remedy
        workarounds.findings.append(Finding(flag, f"{function} does not link with {flag}: {link_error}", remedy))
    else:
        workarounds.libraries.append(library)
        reason = f"{function} does not link without it" if is_required else f"{parameter} is True"
        workarounds.notes.append(f"{flag}: added, because {reason}")


def _get_link_error(context: BuildContext, program: str, *link_flags: str) -> str:
    """Build the C source `program` with `link_flags`, and return the first line of the error, or "" on success."""
    # $LDFLAGS and $LIBS are omitted: Bazel does not pass them to the linker, so they would hide a missing library.
    compile_flags = shlex.split(context.env.get("CFLAGS", ""))
    with tempfile.TemporaryDirectory() as temporary_directory:
        executable = str(Path(temporary_directory, "probe"))
        argv = [context.cc, *compile_flags, "-D_GNU_SOURCE", "-xc", "-", "-o", executable, *link_flags]
        try:
            result = context.run_command(*argv, stdin=program + "\n")
        except OSError as error:
            return str(error)
    if not result.returncode:
        return ""
    lines = result.stdout.strip().splitlines()
    return lines[0] if lines else "no output"
