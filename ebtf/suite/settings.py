"""Execution settings. They are stored with the suite, so that eb, `ebtf test`, triage and Slurm tasks share them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ebtf.suite.filters import split_filters
from ebtf.util import redaction
from ebtf.util.process import expand_shell_arguments
from ebtf.util.serialization import json_keys


@json_keys(shell_prefix="prefix", options="options", variables="variables", job_count="jobs", use_fork_server="fork")
@dataclass(frozen=True, kw_only=True)
class ExecutionSettings:
    """How the tests of a suite run: the easyconfig's shell text, the parallelism, and the use of the fork server."""

    # The shell text is stored unexpanded, and each run expands it. No secret of the build environment is stored.
    shell_prefix: str = ""  # pretestopts
    options: dict[str, str] = field(default_factory=dict)  # testopts, by device
    variables: dict[str, str] = field(default_factory=dict)  # the module variables that the shell text refers to
    job_count: int | None = None  # test_max_parallel; None: RunOptions.max_parallel_tests
    use_fork_server: bool | None = None  # test_fork; None: only if a sample has the same results in new processes

    def with_variables(self, module_variables: Mapping[str, str]) -> ExecutionSettings:
        """Return these settings with the non-secret `module_variables` that the shell text refers to.

        The values are stored because later runs do not load the modules of the build dependencies.
        """
        shell_text = " ".join([self.shell_prefix, *self.options.values()])
        identifiers = set(re.findall(r"\w+", shell_text))
        redaction.register_by_name_variables(self.options.values(), module_variables)
        public_variables = redaction.remove_secret_variables(module_variables)
        variables = {name: value for name, value in public_variables.items() if name in identifiers}
        return replace(self, variables=variables)

    def expand_bazel_options(self, device: str, env: Mapping[str, str]) -> list[str]:
        """Return the options of `device`, expanded in `env`. Filters are omitted: test selection has applied them."""
        arguments = expand_shell_arguments(self.options.get(device, ""), env, self.shell_prefix)
        _, options = split_filters(arguments, {})
        return options

    def resolve_test_variables(self, options: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that --test_env in `options` gives to tests, and register them for redaction.

        A variable that is passed by name has the value that Bazel sees: the one in `env`, after `shell_prefix` has run.
        """
        variables = parse_test_env_options(options)
        names = [name for name, value in variables.items() if value is None and name.isidentifier()]
        if names and self.shell_prefix.strip():
            expansions = " ".join(f'${{{name}+"{name}=${name}"}}' for name in names)  # empty for an unset variable
            assignments = expand_shell_arguments(expansions, env, self.shell_prefix)
            env = dict(assignment.split("=", 1) for assignment in assignments)
        resolved = {name: env.get(name) if value is None else value for name, value in variables.items()}
        defined = {name: value for name, value in resolved.items() if value is not None}
        redaction.register_by_name_variables(options, env)
        redaction.register_secrets(defined)
        return defined


def parse_test_env_options(options: Sequence[str]) -> dict[str, str | None]:
    """Return the value that --test_env in `options` gives each variable, or None if it is passed by name."""
    variables = {}
    for option in options:
        if option.startswith("--test_env="):
            name, separator, value = option.removeprefix("--test_env=").partition("=")
            variables[name] = value if separator else None
    return variables
