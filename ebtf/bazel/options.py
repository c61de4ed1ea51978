"""Extract the options of `bazel build`, and combine them with a site's options for `bazel test`."""

import re
from collections.abc import Sequence
from itertools import pairwise

_TOOL_OPTION = re.compile(r"--\w*opt(?==|$)")  # --copt, --host_linkopt, --per_file_copt and so on


def remove_targets(arguments: Sequence[str], wheel_label: str) -> list[str]:
    """Return the `arguments` of `bazel build` without `wheel_label` and other targets.

    Any other label is kept if it may be the value of the preceding option, as in `--per_file_copt //a/.*@-O1`.
    """
    return [
        argument
        for previous, argument in pairwise(["", *arguments])
        if argument != wheel_label and (not argument.startswith("//") or re.fullmatch(r"--\w+", previous))
    ]


def remove_repeated_options(test_options: Sequence[str], build_options: Sequence[str]) -> list[str]:
    """Return `test_options` without the compiler, linker and --config options that only repeat `build_options`.

    EasyBuild's test step omits buildopts, so easyconfigs repeat them in testopts. These options accumulate, and a
    repeated flag changes every command. If an option has a new value, all of its values are kept, because
    consecutive ones can form a pair, as in `--copt=-include --copt=FILE`.
    """
    test_options = _join_tool_options(test_options)
    build_options = _join_tool_options(build_options)
    new_options = [option for option in test_options if option not in build_options]
    extended_names = {match[0] for option in new_options if (match := _TOOL_OPTION.match(option))}

    def is_repeated(option: str) -> bool:
        if match := _TOOL_OPTION.match(option):
            return match[0] not in extended_names
        return option.startswith("--config=") and option in build_options

    return [option for option in test_options if not is_repeated(option)]


def _join_tool_options(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with each pair such as "--copt", "-O2" as "--copt=-O2"."""
    remaining = iter(arguments)
    return [
        f"{argument}={next(remaining, '')}" if _TOOL_OPTION.fullmatch(argument) else argument for argument in remaining
    ]
