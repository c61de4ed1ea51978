"""Run `prebuildopts` once, and record its effect on the command that follows it.

EasyBuild prepends this shell text to `bazel build`. It may edit files, so it cannot be repeated, but every Bazel
command needs its variables, working directory, resource limits and trailing wrapper, such as `nice`. The build command
therefore runs once with a recorder in place of Bazel.
"""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.util import redaction
from ebtf.util.process import expand_shell_arguments

_RECORDER_NAME = "ebtf-record-command"
_SHELL_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD")  # every shell sets these
_PRINT_LIMITS = 'for name in c d f l m n s t u v; do echo "ulimit -S -$name $(ulimit -S -$name)"; done; umask -p'
_RECORDER_TEMPLATE = r"""
{env} -0 >{directory}/environment
printf '%s\0' "$(pwd -P)" "$@" >{directory}/arguments
({print_limits}) >{directory}/limits
"""
# The DEBUG trap traces only the last command. Its trace has the words of the wrapper, as the shell expanded them.
_SETUP_TEMPLATE = """
({print_limits}) >{directory}/initial-limits
_ebtf_trace() {{
    declare -f >{directory}/functions
    exec {{BASH_XTRACEFD}}>{directory}/trace
    PS4='+ '
    set -x
}}
trap '[[ $BASH_COMMAND != *{recorder_name}* ]] || _ebtf_trace' DEBUG
"""


@dataclass(frozen=True, kw_only=True)
class PreparedCommand:
    """A command in the state in which its `prebuildopts` would start it."""

    argv: list[str]
    env: dict[str, str]
    initial_env: dict[str, str] = field(default_factory=dict)  # before prebuildopts
    shell_prefix: str = ""  # restores the directory and the limits, and ends in the wrapper; it is safe to repeat

    def list_changed_variables(self) -> list[str]:
        """Return the names of the variables that prebuildopts has set, modified or unset."""
        return sorted({name for name, _ in self.env.items() ^ self.initial_env.items()})

    def apply_changes(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return `env` with the variables that prebuildopts has changed."""
        return _copy_variables(self.list_changed_variables(), self.env, env)

    def get_test_environment(self, env: Mapping[str, str], pretestopts: str) -> dict[str, str]:
        """Return `env` without the changes of prebuildopts to the variables that `pretestopts` assigns.

        If both texts prepend a directory to $PATH, the tests then get the build's $PATH, and nothing is recompiled.
        """
        assigned_names = re.findall(r"(\w+)\+?=", pretestopts)
        names = [name for name in self.list_changed_variables() if name in assigned_names]
        return _copy_variables(names, self.initial_env, env)


def run_prebuildopts(
    prebuildopts: str, command_text: str, env: dict[str, str], workspace: Path, run_script: Callable[[str], object]
) -> PreparedCommand:
    """Run `prebuildopts`, and return the shell command `command_text`, which follows it, without running that.

    `run_script(text)` must run `text` with bash, in `workspace` and with `env`, and raise an exception if it fails.
    Raise EbtfError if `prebuildopts` would not start the command, or would start it outside `workspace`.
    """
    if not prebuildopts.strip():
        return PreparedCommand(argv=expand_shell_arguments(command_text, env), env=env, initial_env=env)
    with tempfile.TemporaryDirectory() as directory_name:  # only the owner can read it, as it holds the environment
        directory = Path(directory_name)
        setup_command, recorder_argv = _write_scripts(directory)
        run_script(f"{setup_command}; {prebuildopts} {shlex.join(recorder_argv)} {command_text}")
        if not (directory / "limits").exists():
            raise EbtfError("prebuildopts ended without starting the command that follows it. End it with `&&`.")
        new_env = dict(entry.split("=", 1) for entry in _read_fields(directory / "environment") if "=" in entry)
        redaction.register_secrets(new_env)
        working_directory, *argv = _read_fields(directory / "arguments")
        wrapper = _read_wrapper(directory / "trace", recorder_argv)
        statements = [
            *_format_directory_change(Path(working_directory), workspace.resolve()),
            *_read_changed_limits(directory),
            shlex.join(wrapper),
        ]
        functions = _read_functions(directory / "functions", called_name=[*wrapper, *argv][0])
    return PreparedCommand(
        argv=argv,
        env=_copy_variables(list(_SHELL_VARIABLES), env, new_env),
        initial_env=env,
        shell_prefix=functions + " && ".join(statements),
    )


def _write_scripts(directory: Path) -> tuple[str, list[str]]:
    """Write the scripts that record into `directory`. Return the command that sets the trap, and the recorder."""
    values = {
        "directory": shlex.quote(str(directory)),
        "env": shlex.quote(shutil.which("env") or "env"),  # absolute, because prebuildopts may replace $PATH
        "print_limits": _PRINT_LIMITS,
        "recorder_name": _RECORDER_NAME,
    }
    (directory / "setup").write_text(_SETUP_TEMPLATE.format(**values))
    (directory / _RECORDER_NAME).write_text(_RECORDER_TEMPLATE.format(**values))
    setup_command = f'eval "$(<{shlex.quote(str(directory / "setup"))})"'  # `source` would restore the trap on return
    return setup_command, [shutil.which("bash") or "bash", str(directory / _RECORDER_NAME)]


def _read_fields(file: Path) -> list[str]:
    """Return the null-terminated fields of `file`."""
    return os.fsdecode(file.read_bytes()).split("\0")[:-1]


def _read_wrapper(trace_file: Path, recorder_argv: list[str]) -> list[str]:
    """Return the words that precede `recorder_argv` in `trace_file`, except an `env` that only assigns variables."""
    trace = os.fsdecode(trace_file.read_bytes()) if trace_file.exists() else ""
    line = re.search(rf"(?m)^\++ (.*/{_RECORDER_NAME}'?)(?!\S)", trace)
    if not line:
        raise EbtfError("prebuildopts must end in `&&`, `;`, an assignment, or a command such as `nice`.")
    wrapper = expand_shell_arguments(line[1])[: -len(recorder_argv)]
    if wrapper and Path(wrapper[0]).name == "env":  # the recorded environment has those values, which may be secrets
        remainder = list(dropwhile(re.compile(r"\w+=").match, wrapper[1:]))
        if not remainder or not remainder[0].startswith("-"):
            return remainder
    return wrapper


def _read_changed_limits(directory: Path) -> list[str]:
    """Return the `ulimit` and `umask` commands for the values that differ between the records in `directory`."""
    initial_commands = (directory / "initial-limits").read_text().splitlines()
    return [command for command in (directory / "limits").read_text().splitlines() if command not in initial_commands]


def _read_functions(file: Path, called_name: str) -> str:
    """Return the shell functions that `file` defines if `called_name` is one of them, and "" otherwise."""
    definitions = os.fsdecode(file.read_bytes())
    if not re.search(rf"(?m)^{re.escape(called_name)} \(\)", definitions):
        return ""
    return re.sub(r"(?ms)^_ebtf_trace \(\).*?^}\n", "", definitions)


def _format_directory_change(working_directory: Path, workspace: Path) -> list[str]:
    """Return the `cd` from `workspace` to `working_directory`, if any. It is relative, as a Slurm task has a copy."""
    if not working_directory.is_relative_to(workspace):
        raise EbtfError(
            f"prebuildopts ends in {working_directory}, but Bazel must run in the source tree {workspace}. "
            "Add `cd -`, or run those commands in parentheses."
        )
    if working_directory == workspace:
        return []
    return [shlex.join(["cd", f"./{working_directory.relative_to(workspace)}"])]


def _copy_variables(names: list[str], source: Mapping[str, str], target: Mapping[str, str]) -> dict[str, str]:
    """Return `target` with the variables in `names` as they are in `source`, which may mean unset."""
    unchanged = {name: value for name, value in target.items() if name not in names}
    return unchanged | {name: source[name] for name in names if name in source}
