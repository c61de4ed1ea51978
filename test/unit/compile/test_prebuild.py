"""Commands that follow one run of prebuildopts get the state that EasyBuild's own shell command would give them."""

import os
import shlex
import subprocess

import pytest

from ebtf.compile.prebuild import run_prebuildopts
from ebtf.core.errors import EbtfError
from ebtf.util.process import add_shell_prefix

PRINT_STATE = 'echo "${A-unset} ${REMOVED-unset} $0 $(pwd -P) $(nice) $(ulimit -s) $(umask) $PATH"'
COMMAND_TEXT = f'bash -c {shlex.quote(PRINT_STATE)} "argument:$B"'
ENV = {"PATH": os.environ["PATH"], "REMOVED": "1"}


def run_in_directory(argv, directory, env=ENV):
    return subprocess.run(argv, cwd=directory, env=env, check=True, capture_output=True, text=True).stdout


def prepare_command(prebuildopts, workspace):
    def run_script(text):
        run_in_directory(["bash", "-c", text], workspace)

    return run_prebuildopts(prebuildopts, COMMAND_TEXT, ENV, workspace, run_script)


@pytest.mark.parametrize(
    "prebuildopts",
    [
        "export A='two\nlines' PATH=/first:$PATH && unset REMOVED && ",
        "A=$(echo 1 2) B=ignored",
        "B='not exported';",
        "cd 'sub directory' && ulimit -s 4096 && umask 027 &&",
        "N=3; A=1 nice -n $N",
        "env A='1 2' PATH=/first:$PATH nice",
        "env -u REMOVED A=1",
        "set -eux; B=1; exec",
        "time nice",
        "true |",
        'wrap() { nice -n 2 "$@"; }; wrap',
        "cat >file <<END\ntext\nEND\n",
    ],
)
def test_prepared_command_matches_shell_and_does_not_repeat_prebuildopts(tmp_path, prebuildopts):
    (tmp_path / "sub directory").mkdir()
    expected = run_in_directory(["bash", "-c", f"{prebuildopts} {COMMAND_TEXT}"], tmp_path)
    command = prepare_command(f"echo run >>runs; {prebuildopts}", tmp_path)
    assert run_in_directory(add_shell_prefix(command.shell_prefix, command.argv), tmp_path, command.env) == expected
    assert (tmp_path / "runs").read_text() == "run\n"


def test_values_of_env_wrapper_are_not_in_shell_prefix(tmp_path):
    command = prepare_command("env A=private nice", tmp_path)
    assert (command.shell_prefix, command.list_changed_variables()) == ("nice", ["A"])


@pytest.mark.parametrize(
    ("prebuildopts", "message"),
    [("true ||", "without starting the command"), ("echo", "without starting"), ("cd .. &&", "in the source tree")],
)
def test_prebuildopts_that_cannot_start_bazel_is_rejected(tmp_path, prebuildopts, message):
    with pytest.raises(EbtfError, match=message):
        prepare_command(prebuildopts, tmp_path)
