"""The test parameters of an easyconfig and of eb's command line, independent of EasyBuild's classes."""

import platform
import shlex
from dataclasses import dataclass

from ebtf.core.results import BuildInfo
from ebtf.exclusions import Policy
from ebtf.host.node import Node
from ebtf.slurm.jobs import JobArray
from ebtf.suite.filters import TestFilter, create_test_filter
from ebtf.suite.settings import ExecutionSettings
from ebtf.util.process import expand_shell_arguments


@dataclass(frozen=True, kw_only=True)
class TestParameters:
    """Which checks and tests run for an installation, and how they run."""

    skip_reason: str  # why no test runs; empty if tests run
    targets: str | list[str] | None  # test_targets
    tag_filters: dict[str, str | None]  # by device; None selects the default
    settings: ExecutionSettings
    job_array: JobArray  # test_slurm_tasks and test_slurm_options
    verify: bool  # verify_installation
    ignore_failure: bool  # eb --ignore-test-failure
    max_slowdown: float | None = None

    def create_filter(self, build: BuildInfo, python_version: str) -> TestFilter:
        """Return the test filter for `build`, `python_version` and this node's architecture."""
        options = {device: expand_shell_arguments(text) for device, text in self.settings.options.items()}
        return create_test_filter(build, python_version, platform.machine(), self.targets, self.tag_filters, options)

    def describe_dry_run(self, version: str, has_cuda: bool) -> list[str]:
        """Return the dry-run lines for TensorFlow `version`: the checks, the test commands and the exclusions.

        The GPU test command is included only if `has_cuda` is true.
        """
        lines = ["ebtf verify"] if self.verify else []
        if self.skip_reason:
            return [*lines, f"no tests, because {self.skip_reason}"]
        build = BuildInfo(version=version, cuda="XX" if has_cuda else "")
        test_filter = self.create_filter(build, "3.X")
        for device, filters in test_filter.filters.items():
            options = [f"--test_{kind}_filters={expression}" for kind, expression in filters.items() if expression]
            options += test_filter.options[device]
            lines.append(shlex.join(["bazel", "test", *options, "--", *test_filter.patterns]))
        policy = Policy.load(BuildInfo(version=version), Node.detect())
        for entry in policy.entries:
            lines.append(f"exclusion {entry.id} ({entry.expect}): {' '.join(entry.targets)}")
        return lines
