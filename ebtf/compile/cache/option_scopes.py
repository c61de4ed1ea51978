"""Group the compiler and linker arguments in Bazel's options by the actions that receive them.

A scope is the text that precedes an argument in a Bazel option, such as `--host_linkopt=` or `--per_file_copt=REGEX@`.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ebtf.compile.cache.arguments import expand_variables, split_response_file

COMPILE_SCOPES = ("--copt=", "--host_copt=")
LINK_SCOPES = ("--linkopt=", "--host_linkopt=")

_TOOL_OPTION = re.compile(r"(--(?:host_)?(?:c|cxx|conly|link|ltoindex|ltobackend)opt=)(.*)", re.DOTALL)
_PER_FILE_OPTION = re.compile(r"(--(?:host_)?per_file_(?:c|ltobackend)opt=[^@]*@)(.*)", re.DOTALL)
_PROFILE_OPTION = re.compile(r"--(?:fdo_optimize|cs_fdo_absolute_path|propeller_optimize_absolute_\w+)=(/.*)")
_VARIABLE_OPTION = re.compile(r"--(?:(?:host_)?action|repo)_env=(\w+)(?:=(.*))?", re.DOTALL)
_COMPILE_FLAGS = ("CFLAGS", "CXXFLAGS", "CC_OPT_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
# Colon-separated variables: the scopes of their items, and the option that each item is the value of.
_LIST_VARIABLES = {
    **dict.fromkeys(("BAZEL_CXXOPTS", "BAZEL_CONLYOPTS", "BAZEL_COPTS"), (COMPILE_SCOPES, "")),
    **dict.fromkeys(("BAZEL_LINKOPTS", "BAZEL_LINKLIBS"), (LINK_SCOPES, "")),
    **dict.fromkeys(("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"), (COMPILE_SCOPES, "-I")),
    **dict.fromkeys(("COMPILER_PATH", "GCC_EXEC_PREFIX"), (COMPILE_SCOPES + LINK_SCOPES, "-B")),
    "LIBRARY_PATH": (LINK_SCOPES, "-L"),
}


def is_link_scope(scope: str) -> bool:
    """Return whether the arguments of `scope` go to the linker."""
    return scope in (*LINK_SCOPES, "--ltoindexopt=")


def is_tool_option(bazel_option: str) -> bool:
    """Return whether `bazel_option` can pass arguments or search paths to the compiler or the linker."""
    return any(_parse_option(bazel_option, {}))


def group_arguments(bazel_options: Iterable[str], env: Mapping[str, str]) -> dict[str, list[str]]:
    """Return `{scope: arguments}` for `bazel_options` and for the flags and search paths in Bazel's `env`."""
    groups: dict[str, list[str]] = defaultdict(list)
    for option in [*(f"--action_env={name}" for name in sorted(env)), *bazel_options]:
        for scopes, arguments in _parse_option(option, env):
            # TensorFlow's wrapper of nvcc passes arguments through a shell.
            expanded = [expand_variables(text, env).split() for text in arguments if re.search(r"[\s$]", text)]
            for scope in scopes:
                groups[scope] += [*arguments, *(token for tokens in expanded for token in tokens)]
    return dict(groups)


def extract_shell_options(shell_text: str, env: Mapping[str, str]) -> list[str]:
    """Return the Bazel options in `shell_text`, without running it. Its assignments become `--action_env` options."""
    variables = dict(env)
    options = []
    lexer = shlex.shlex(shell_text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError:  # unbalanced quotes, as in a here-document
        tokens = shell_text.split()
    for token in tokens:
        expanded = expand_variables(token, variables)
        if assignment := re.fullmatch(r"(?s)(\w+)=(.*)", expanded):
            variables[assignment[1]] = assignment[2]
            options.append(f"--action_env={expanded}")
        else:
            options += re.findall(r"(?<!\S)--\w+=\S+", expanded)
    return options


def _parse_option(option: str, env: Mapping[str, str]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yield the scopes and the tool arguments of one Bazel `option`, if it has any."""
    if match := _TOOL_OPTION.fullmatch(option):
        yield (match[1],), [match[2]]
    elif match := _PER_FILE_OPTION.fullmatch(option):
        yield (match[1],), [argument.replace("\\,", ",") for argument in re.split(r"(?<!\\),", match[2])]
    elif match := _PROFILE_OPTION.fullmatch(option):
        yield ("--copt=", "--linkopt="), [f"-fprofile-use={match[1]}"]
    elif match := _VARIABLE_OPTION.fullmatch(option):
        name = match[1]
        value = env.get(name, "") if match[2] is None else match[2]
        if name in _LIST_VARIABLES:
            scopes, tool_option = _LIST_VARIABLES[name]
            items = [item.replace("%:", ":") for item in re.split(r"(?<!%):", value) if item]
            yield scopes, [tool_option + item for item in items]
        elif name in _COMPILE_FLAGS:
            yield COMPILE_SCOPES, split_response_file(value)
        elif name == "LDFLAGS":
            yield LINK_SCOPES, split_response_file(value)
