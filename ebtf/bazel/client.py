"""Running Bazel commands in one workspace, and terminating Bazel's processes afterwards."""

import contextlib
import json
import os
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import IO

import psutil

from ebtf.core.errors import EbtfError
from ebtf.host import limits
from ebtf.util import logs, redaction
from ebtf.util.files import remove_tree
from ebtf.util.process import add_shell_prefix, poll_process, run_command, start_process

# Terminates a server that was orphaned by SIGKILL. Restarting a server is fast and loses no work.
IDLE_SHUTDOWN_OPTION = "--max_idle_secs=600"
# Without this, events refer to the files in a remote cache, and neither logs nor test reports can be read.
LOCAL_EVENT_PATHS_OPTION = "--nobuild_event_json_file_path_conversion"
IDLE_TIMEOUT = 4 * 3600.0  # seconds; Bazel reports the progress of a long action much more often
POLL_INTERVAL = 0.5  # seconds
SIGNAL_TIMEOUT = 15.0  # seconds that Bazel has to exit after a signal
SERVER_STARTUP_TIMEOUT = 60  # seconds; applies only where --batch is an alternative
MAX_COMMAND_LINE_TARGETS = 1000  # more are passed with --target_pattern_file, which older Bazel versions lack
EXIT_COMMAND_LINE_ERROR = 2
EXIT_PARTIAL_RESULT = 3
_ACTION_SUMMARY = re.compile(r"^action '(.*)'\n(?:  .*\n)*?  Target: (.*)", re.MULTILINE)
_SHELL_SAFE_PATH = re.compile(r"[\w/.+-]+", re.ASCII)


class PackageLoadError(EbtfError):
    """Bazel cannot load the BUILD files that a query needs."""


def require_executable(executable: str, env: Mapping[str, str]) -> None:
    """Raise EbtfError unless the Bazel `executable` is found in the environment `env`."""
    if not shutil.which(executable, path=env.get("PATH")):
        raise EbtfError(f"Cannot find the program {executable}. Load a Bazel module, or pass its path with --bazel.")


@dataclass
class Bazel:
    """The configuration for running Bazel in one workspace. Each method writes Bazel's messages to `log_path`."""

    workspace: Path
    output_user_root: Path
    env: dict[str, str]
    _: KW_ONLY
    executable: str = "bazel"
    startup_options: list[str] = field(default_factory=list)
    common_options: list[str] = field(default_factory=list)  # for every command
    shell_prefix: str = ""  # shell text that precedes every command, such as pretestopts

    def get_major_version(self) -> int:
        """Return Bazel's major version: 0 if it is too old to support --version, and 1 if it prints no number."""
        result = run_command([self._require_executable(), "--version"], IDLE_TIMEOUT, self.env, cwd=self.workspace)
        match = re.search(r"^bazel (\d*)", f"{result.stdout}\n{result.stderr}", re.MULTILINE)
        return int(match[1] or 1) if match else 0

    def check_test_options(self, options: Sequence[str], log_path: Path) -> None:
        """Raise EbtfError if `bazel test` rejects `options`."""
        exit_code = self._run_command("test", options, log_path)  # without targets, nothing is built
        if exit_code == EXIT_COMMAND_LINE_ERROR:
            raise EbtfError(f"Bazel rejects the test options: {logs.read_error_line(log_path)}")

    def can_start_server(self, log_path: Path) -> bool:
        """Return whether a server starts within SERVER_STARTUP_TIMEOUT and responds. It is left running if so."""
        # Bazel does not restart a server for another value of this option.
        startup_options = [*self.startup_options, f"--local_startup_timeout_secs={SERVER_STARTUP_TIMEOUT}"]
        bazel = replace(self, startup_options=startup_options, common_options=[])
        if bazel._run_command("version", [], log_path) == 0:
            return True
        stop_bazel(self.output_user_root)
        return False

    def expand_options(self, command: str, options: Sequence[str], log_path: Path) -> list[str]:
        """Return `options` as the Bazel `command` expands them, with every bazelrc, or [] if it rejects them."""
        return get_parsed_options(self.stream_events(command, [*options, "--nobuild"], [], log_path))

    def with_parsed_options(self, parsed_options: Sequence[str]) -> Bazel:
        """Return a configuration whose queries load the same packages as a build with `parsed_options`.

        `bazel query` ignores the options of `bazel build`, although some of them change what is loaded.
        """
        loading_options = [
            option for option in parsed_options if option.startswith(("--deleted_packages=", "--override_repository="))
        ]
        repository_env = dict(re.findall(r"^--repo_env=(\w+)=(.*)$", "\n".join(parsed_options), re.MULTILINE))
        common_options = [*self.common_options, *loading_options]
        return replace(self, common_options=common_options, env={**self.env, **repository_env})

    def build_targets(self, options: Sequence[str], targets: Sequence[str], log_path: Path) -> bool:
        """Build `targets` with `options`, and return whether the build succeeded."""
        return self._run_command("build", [*options, "--", *targets], log_path) == 0

    def may_depend_on(self, target: str, dependency: str, options: Sequence[str], log_path: Path) -> bool:
        """Return False only if `bazel cquery` with `options` shows that `target` does not depend on `dependency`."""
        expression = f'somepath("{target}", "{dependency}")'
        with self._create_temporary_file() as output:
            exit_code = self._run_command("cquery", [*options, expression], log_path, output)
            return exit_code != 0 or _get_file_size(output) > 0

    def list_actions(self, expression: str, options: Sequence[str], log_path: Path) -> list[tuple[str, str]]:
        """Return the description and the target of each action that the aquery `expression` matches under `options`.

        The list is empty if the query fails.
        """
        words = expression.split(" ")  # Bazel joins them again. Linux limits one argument to 128 KiB.
        arguments = [*options, "--output=text", "--noinclude_commandline", "--noinclude_artifacts", *words]
        with self._create_temporary_file() as output:
            if self._run_command("aquery", arguments, log_path, output) != 0:
                return []
            output.seek(0)
            return _ACTION_SUMMARY.findall(output.read().decode(errors="replace"))

    def iter_action_commands(self, expression: str, options: Sequence[str], log_path: Path) -> Iterator[list[str]]:
        """Yield the arguments of each action that the aquery `expression` matches under a build's `options`."""
        arguments = [*options, "--output=text", "--noinclude_artifacts", expression]
        with self._create_temporary_file() as output:
            self._run_command("aquery", arguments, log_path, output)
            output.seek(0)
            lines = (line.decode(errors="replace").strip() for line in output)
            for line in lines:
                if not line.startswith("Command Line: "):
                    continue
                argv = [line.removeprefix("Command Line: (exec ")]
                while argv[-1].endswith("\\"):  # each further argument is on a continuation line
                    argv.append(next(lines, ""))
                yield [argument.removesuffix(" \\").removesuffix(")").strip("'") for argument in argv]

    def run_query(self, expression: str, output: IO[bytes], log_path: Path) -> bool:
        """Write the result of the query `expression` to `output` as XML, and return whether it is complete.

        Raise PackageLoadError if Bazel gives no result.
        """
        with self._create_temporary_file() as query_file:
            query_file.write(expression.encode())
            query_file.flush()
            arguments = ["--keep_going", "--output=xml", "--noimplicit_deps", f"--query_file={query_file.name}"]
            exit_code = self._run_command("query", arguments, log_path, output)
        if exit_code not in (0, EXIT_PARTIAL_RESULT):
            error_line = logs.read_error_line(log_path)
            raise PackageLoadError(
                f"Bazel cannot list the tests in {self.workspace}: {error_line}\n    Log: {log_path}"
            )
        return exit_code == 0

    def stream_events(
        self, command: str, options: Sequence[str], targets: Sequence[str], log_path: Path
    ) -> Iterator[dict]:
        """Run the Bazel `command` with `options` on `targets`, and yield its build events as they are written."""
        with self._create_temporary_file() as event_file, self._create_temporary_file() as target_file:
            target_arguments = ["--", *targets]
            if len(targets) > MAX_COMMAND_LINE_TARGETS and self.get_major_version() > 3:
                target_file.write("\n".join(targets).encode())
                target_file.flush()
                target_arguments = [f"--target_pattern_file={target_file.name}"]
            event_options = [f"--build_event_json_file={event_file.name}", LOCAL_EVENT_PATHS_OPTION]
            partial_line = b""
            for _ in self._poll_command(command, [*options, *event_options, *target_arguments], log_path):
                *lines, partial_line = (partial_line + event_file.read()).split(b"\n")
                events = [json.loads(line.decode(errors="replace")) for line in lines if line]
                redaction.register_by_name_variables(get_parsed_options(events), self.env)  # includes every bazelrc
                yield from events

    def _create_temporary_file(self) -> IO[bytes]:
        """Return a temporary file next to the output root. TMPDIR may have a non-ASCII path, which Bazel misreads."""
        return tempfile.NamedTemporaryFile(dir=self.output_user_root.parent)

    def _require_executable(self) -> str:
        """Return `executable`, or raise EbtfError if it is not found."""
        require_executable(self.executable, self.env)
        return self.executable

    def _run_command(
        self, command: str, arguments: Sequence[str], log_path: Path, output: IO[bytes] | None = None
    ) -> int | None:
        """Run the Bazel `command` with `arguments`, and return its exit code. Its stdout goes to `output`, if given."""
        *_, exit_code = self._poll_command(command, arguments, log_path, output)
        return exit_code

    def _poll_command(
        self, command: str, arguments: Sequence[str], log_path: Path, output: IO[bytes] | None = None
    ) -> Iterator[int | None]:
        """Like `_run_command`, but yield None every POLL_INTERVAL seconds, and finally the exit code."""
        startup_options = [f"--output_user_root={self.output_user_root}", IDLE_SHUTDOWN_OPTION, *self.startup_options]
        command_arguments = ["--color=no", "--curses=no", *self.common_options, *arguments]
        bazel_argv = [self._require_executable(), *startup_options, command, *command_arguments]
        redaction.register_by_name_variables(command_arguments, self.env)
        argv = add_shell_prefix(self.shell_prefix, bazel_argv)
        with (
            tempfile.TemporaryFile(dir=log_path.parent) as console,
            start_process(argv, cwd=self.workspace, env=self.env, stdout=output or console, stderr=console) as process,
        ):
            try:
                for _ in poll_process(process, IDLE_TIMEOUT, lambda: _get_file_size(console), POLL_INTERVAL):
                    yield process.returncode
            finally:
                if process.poll() is None:
                    stop_bazel(self.output_user_root)
                logs.write_redacted_log(console, log_path)


def _get_file_size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def get_parsed_options(events: Iterable[dict]) -> list[str]:
    """Return the options that Bazel reports in `events`, including those from every bazelrc and --config."""
    return [option for event in events for option in event.get("optionsParsed", {}).get("cmdLine", [])]


def get_query_startup_options(major_version: int) -> list[str]:
    """Return startup options for a Bazel of `major_version` that compiles nothing and ignores ~/.bazelrc."""
    # Debian's Bazel needs the system bazelrc. Only Bazel 0.x, which has no --nohome_rc, ignores every bazelrc.
    bazelrc_option = "--nohome_rc" if major_version else "--ignore_all_rc_files"
    # Less JIT compilation in the JVM leaves more CPU time for the tests.
    return ["--host_jvm_args=-XX:TieredStopAtLevel=1", bazelrc_option]


@contextlib.contextmanager
def create_scratch_directory(preferred_parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary directory that Bazel can use, in `preferred_parent` if possible, and delete it afterwards.

    Raise EbtfError if neither `preferred_parent` nor one of the usual temporary directories is usable.
    """
    candidate_paths = [tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]
    if preferred_parent:
        candidate_paths.insert(0, str(preferred_parent))
    parent = next(filter(_is_usable_by_bazel, map(os.path.realpath, candidate_paths)), None)
    if parent is None:
        raise EbtfError(
            f"Bazel cannot use any of {', '.join(candidate_paths)}. Set TMPDIR to a writable directory that is not "
            "mounted noexec, and whose path has no spaces or non-ASCII characters."
        )
    directory = Path(tempfile.mkdtemp(prefix="ebtf-", dir=parent))
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError):
            remove_tree(directory)


def _is_usable_by_bazel(directory: str) -> bool:
    """Return whether Bazel can write and execute files in `directory`, whose path its scripts do not quote."""
    if not _SHELL_SAFE_PATH.fullmatch(directory) or not os.access(directory, os.W_OK):
        return False
    return not os.statvfs(directory).f_flag & os.ST_NOEXEC


def stop_bazel(output_user_root: Path) -> None:
    """Terminate every Bazel client and server of `output_user_root`, including those left by a killed run."""
    # A server that is interrupted through its client first saves what it has built.
    _signal_processes(output_user_root, signal.SIGINT, include_servers=False)
    _signal_processes(output_user_root, signal.SIGKILL, include_servers=True)
    # Without an init process, as in some containers, a server remains a zombie. Bazel fails if its pid file names one.
    for pid_file in output_user_root.glob("*/server/server.pid.txt"):
        with contextlib.suppress(OSError):
            pid_file.unlink()


def _signal_processes(output_user_root: Path, signal_number: int, include_servers: bool) -> None:
    """Send `signal_number` to the processes that `_list_bazel_processes` returns, and wait for them to exit."""
    for process in _list_bazel_processes(output_user_root, include_servers):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal_number)
    deadline = time.monotonic() + SIGNAL_TIMEOUT
    while _list_bazel_processes(output_user_root, include_servers) and time.monotonic() < deadline:
        time.sleep(0.05)


def _list_bazel_processes(output_user_root: Path, include_servers: bool) -> list[psutil.Process]:
    """Return the Bazel clients of `output_user_root` and, if `include_servers` is true, its servers."""
    processes = []
    for process in limits.list_processes("cmdline"):
        argv = process.info["cmdline"]
        if argv and _has_output_root(argv, output_user_root) and (include_servers or not _is_server(argv)):
            processes.append(process)
    return processes


def _is_server(argv: list[str]) -> bool:
    return argv[0].startswith("bazel(") and "--batch" not in argv


def _has_output_root(argv: list[str], output_user_root: Path) -> bool:
    """Return whether `argv` is the command line of a Bazel client or server that uses `output_user_root`."""
    if f"--output_user_root={output_user_root}" in argv:
        return True
    return any(argument.startswith(f"--output_base={output_user_root}/") for argument in argv)
