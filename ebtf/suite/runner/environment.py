"""The environment variables and the site's Bazel options for the tests of one device."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ebtf.core.environment import merge_environment
from ebtf.core.installation import Installation
from ebtf.core.versions import parse_version
from ebtf.host import limits
from ebtf.suite.model import Suite
from ebtf.suite.runner import watcher
from ebtf.suite.settings import parse_test_env_options

# Subdirectories of the scratch directory.
HOME_DIRECTORY = "home"
TEMPORARY_DIRECTORY = "tmp"
RENAMED_PACKAGES_DIRECTORY = "renamed"
SUPPLIED_PACKAGES_DIRECTORY = "supplied"

_TEST_EXECUTION_OPTION = re.compile(r"--(no)?(test_|run_under|runs_per_test|flaky_test_attempts|local_test_jobs)")


@dataclass(kw_only=True)
class DeviceEnvironment:
    """A suite's execution settings, expanded for one device in the current environment."""

    device: str
    job_count: int
    suite: Suite
    installation: Installation
    scratch_directory: Path

    @cached_property
    def bazel_env(self) -> dict[str, str]:
        """The environment in which Bazel runs, and in which pretestopts and testopts are expanded."""
        return merge_environment(self.installation.get_bazel_environment(), self.suite.settings.variables)

    @cached_property
    def site_options(self) -> list[str]:
        """The expanded testopts of the device, without filters."""
        return self.suite.settings.expand_bazel_options(self.device, self.bazel_env)

    @cached_property
    def site_variables(self) -> dict[str, str]:
        """The variables that the --test_env options in `site_options` give to tests, by value or by name."""
        return self.suite.settings.resolve_test_variables(self.site_options, self.bazel_env)

    def get_portable_site_options(self) -> list[str]:
        """Return the `site_options` that are valid outside the build tree: test options that name no target."""
        options = filter(_TEST_EXECUTION_OPTION.match, self.site_options)
        return [option for option in options if not watcher.get_wrapper_label(watcher.get_run_under([option]))]

    def list_by_name_variables(self) -> list[str]:
        """Return the variables that the site passes with --test_env=NAME, without a value."""
        return [name for name, value in parse_test_env_options(self.site_options).items() if value is None]

    def get_isolation_variables(self) -> dict[str, str]:
        """Return the variables that give tests a private HOME and TMPDIR, and hide the GPUs from CPU tests."""
        variables = {
            "HOME": str(self.scratch_directory / HOME_DIRECTORY),
            "TMPDIR": str(self.scratch_directory / TEMPORARY_DIRECTORY),
        }
        if self.device == "cpu":
            # CPU tests that detect a GPU exhaust its memory: https://github.com/tensorflow/tensorflow/issues/45664
            variables["CUDA_VISIBLE_DEVICES"] = "-1"
        return variables

    def get_test_variables(self) -> dict[str, str]:
        """Return the environment of the tests that run against the installation, and of the fork server."""
        threads_per_test = str(max(1, limits.get_core_count() // self.job_count))
        variables = {
            "OMP_NUM_THREADS": threads_per_test,
            "OPENBLAS_NUM_THREADS": threads_per_test,
            # As in TensorFlow's .bazelrc. Keras reads it before tensorflow/__init__.py enables the 2.x behaviour.
            "TF2_BEHAVIOR": "0" if parse_version(self.suite.build.version) < (2,) else "1",
            **self.installation.get_test_variables(),
            "EBTF_PYTHON": self.installation.build.python,
            "EBTF_LOCATION": self.installation.build.location,
            **self.get_isolation_variables(),
            **self.site_variables,  # the fork server also needs them when it imports TensorFlow
        }
        # As in eb, where the module is loaded, a search path that is passed by name starts with the module's entries.
        module_env = merge_environment(self.site_variables, self.installation.variables)
        for name in self.list_by_name_variables():
            if name.endswith("PATH") and name in module_env:
                variables[name] = module_env[name]

        python_path = [variables.get("PYTHONPATH", "")]
        for directory in (
            self.suite.packages_directory,
            self.scratch_directory / RENAMED_PACKAGES_DIRECTORY,
            self.scratch_directory / SUPPLIED_PACKAGES_DIRECTORY,
        ):
            if directory.is_dir():
                python_path.append(str(directory))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
        return variables
