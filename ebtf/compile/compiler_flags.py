"""Find the compiler flags that a source tree hard-codes and the toolchain's compiler rejects.

TensorFlow's own builds use only Clang, so a release can contain such a flag in a target that compiles hours in.
"""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ebtf.compile.context import BuildContext, Finding
from ebtf.core.errors import EbtfError
from ebtf.core.source import SourceTree, get_wheel_target
from ebtf.suite.runner.device import BuildTree

CHECK_NAME = "compiler flags"
# By file name and flag: EasyBuild's patch that removes a flag with which the wheel would be compiled.
PATCHES = {("cc_to_llvm_ir.bzl", "-fno-experimental-sanitize-metadata=all"): "TensorFlow-2.21.0_remove-llvm-flag.patch"}
# The -m flags are omitted, because each belongs to one architecture or to the GPU compiler.
_FLAG = r"(?:-[fWQ][\w=+.-]+|-Xclang)"
_QUOTED_FLAG = re.compile(rf"""["']{_FLAG}["']""")
_BAZELRC_FLAG = re.compile(rf"""(?<!\S)--(?:host_)?c(?:xx)?opt[= ]["']?({_FLAG})""")
_FLAG_LIST_NAME = re.compile(r"(?i)copts|cxxopts|flags")
_STARLARK_FILE_NAME = re.compile(r"BUILD|.*\.(bzl|BUILD|bazel)")
_OTHER_PLATFORM_DIRECTORY = re.compile(r"\..*|toolchains|crosstool|.*(android|ios|rocm|sycl).*")
_REJECTION = re.compile(r"error: (?:unrecognized command.line option |unknown argument: )?'(-[^']+)'")


@dataclass(frozen=True)
class RejectedFlag:
    """A flag that the compiler rejects, and the file in the source tree that contains it."""

    flag: str
    path: str

    @property
    def patch_name(self) -> str:
        """The patch in EasyBuild that removes the flag, or ""."""
        return PATCHES.get((Path(self.path).name, self.flag), "")

    @property
    def is_known_to_be_used(self) -> bool:
        """Whether the wheel is compiled with this flag. Only Bazel can determine that for other files."""
        return self.path == ".bazelrc" or bool(self.patch_name)


def check_compiler_flags(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding for each file in `context.source` with a flag that `context.cxx` rejects.

    Nothing is reported if the easyconfig's shell text may remove the flag. `raise_on_used_flags` runs after it.
    """
    if re.search(r"\b(CC|CXX|PATH|TF_NEED_CLANG|TF_CUDA_CLANG)=", f"{context.shell_prefix} {context.buildopts}"):
        return  # another compiler may be in use
    for rejected in find_rejected_flags(context):
        if rejected.flag not in context.shell_prefix and Path(rejected.path).name not in context.shell_prefix:
            yield replace(_create_finding(context, rejected), fatal=rejected.is_known_to_be_used)


def raise_on_used_flags(context: BuildContext, tree: BuildTree, log_file: Path) -> None:
    """Raise EbtfError if a compile action of the wheel in `tree` has a flag that `context.cxx` rejects."""
    candidates = find_rejected_flags(context)
    if not candidates or any(re.search(r"_env=(CC|CLANG\w+)=", option) for option in tree.parsed_options):
        return
    expression = f'mnemonic("CppCompile", deps("{get_wheel_target(context.version)}"))'
    flags = {candidate.flag for candidate in candidates}
    used_flags = set()
    for argv in tree.bazel.iter_action_commands(expression, tree.options, log_file):
        if "cuda" not in argv:  # with `-x cuda`, nvcc's wrapper discards unknown flags
            used_flags |= flags.intersection(argv)
    findings = [_create_finding(context, candidate) for candidate in candidates if candidate.flag in used_flags]
    if findings:
        raise EbtfError("\n".join(["Nothing has been compiled yet.", *map(str, findings)]))


def find_rejected_flags(context: BuildContext) -> list[RejectedFlag]:
    """Return the unconditional compiler flags in `context.source` that `context.cxx` rejects."""
    paths_by_flag = _collect_flags(context.source)
    if not paths_by_flag:
        return []
    probe_context = replace(context, env={**context.env, "LC_ALL": "C"})
    output = probe_context.run_command(context.cxx, "-E", "-xc++", os.devnull, *sorted(paths_by_flag)).stdout
    rejected_flags = sorted(paths_by_flag.keys() & _REJECTION.findall(output))
    return [RejectedFlag(flag, path) for flag in rejected_flags for path in sorted(paths_by_flag[flag])]


def _create_finding(context: BuildContext, rejected: RejectedFlag) -> Finding:
    cause = f"{rejected.path} contains the flag {rejected.flag}, which {context.cxx} rejects."
    if rejected.patch_name:
        return Finding(CHECK_NAME, cause, f"Add EasyBuild's {rejected.patch_name} to the patches.")
    return Finding(CHECK_NAME, cause, "Remove the flag with a patch.")


def _collect_flags(source: SourceTree) -> dict[str, set[str]]:
    """Return `{flag: paths}` for the unconditional flags in the .bazelrc and the Starlark files of `source`."""
    paths_by_flag = defaultdict(set)
    for line in re.findall(r"(?m)^(?:build|common)(?::linux)?\s[^#\n]*", source.read_text(".bazelrc")):
        for flag in _BAZELRC_FLAG.findall(line):
            paths_by_flag[flag].add(".bazelrc")
    for parent, directory_names, file_names in source.root.walk():
        directory_names[:] = [name for name in directory_names if not _OTHER_PLATFORM_DIRECTORY.fullmatch(name)]
        for name in filter(_STARLARK_FILE_NAME.fullmatch, file_names):
            path = str((parent / name).relative_to(source.root))
            known_flags = [flag for file_name, flag in PATCHES if file_name == name and flag in source.read_code(path)]
            for flag in [*known_flags, *_parse_flags(source.read_text(path))]:
                paths_by_flag[flag].add(path)
    return paths_by_flag


def _parse_flags(starlark: str) -> Iterator[str]:
    """Yield the flags that `starlark` assigns to a name such as `copts`, outside any `select` or other call."""
    if not _QUOTED_FLAG.search(starlark):
        return
    try:
        module = ast.parse(starlark)
    except SyntaxError:  # a template, or Starlark that is not valid Python
        return
    for node in ast.walk(module):
        match node:
            case ast.keyword(arg=str(name), value=value) | ast.Assign(targets=[ast.Name(id=name)], value=value):
                if _FLAG_LIST_NAME.search(name) and "link" not in name.lower():
                    yield from (text for text in _iter_list_items(value) if re.fullmatch(_FLAG, text))


def _iter_list_items(node: ast.expr) -> Iterator[str]:
    """Yield the string literals in `node`, if it is a list or a sum that contains lists."""
    match node:
        case ast.List(elts=items):
            yield from (str(item.value) for item in items if isinstance(item, ast.Constant))
        case ast.BinOp(left=left, right=right):
            yield from _iter_list_items(left)
            yield from _iter_list_items(right)
