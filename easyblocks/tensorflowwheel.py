"""TensorFlow from a prebuilt wheel, which must pass the checks and, given a source, the tests."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic.pythonpackage import PythonPackage
from easybuild.tools.config import build_option
from easybuild.tools.filetools import extract_file, verify_checksum

from easybuild.easyblocks.generic.tensorflowinstallation import TensorFlowInstallation
from ebtf.core.environment import get_module_variables, merge_environment
from ebtf.core.errors import EbtfError
from ebtf.core.probe import get_python_version
from ebtf.core.results import BuildInfo, RunResults
from ebtf.core.source import SourceTree
from ebtf.easybuild import compat, hook, parameters
from ebtf.publish.transaction import InstallMode
from ebtf.suite.discovery.source_tree import TestDiscovery
from ebtf.suite.parameters import TestParameters
from ebtf.validation import validate_new_build


class WheelInstallation(TensorFlowInstallation):
    """The base class of both easyblocks that install a wheel.

    Not for use in an easyconfig: see TensorFlowWheel and TensorFlowWheelBundle.
    """

    source: SourceTree | None = None

    @property
    def tensorflow(self) -> WheelInstallation:
        """The easyblock that installs TensorFlow itself, which is this one."""
        return self

    def get_test_parameters(self) -> TestParameters:
        """Return the test parameters. Without a test_source, they select no tests."""
        result = parameters.read_test_parameters(self.cfg, self.skips_tests, build_option("ignore_test_failure"))
        return result if self.cfg["test_source"] else replace(result, skip_reason="the easyconfig names no test_source")

    def get_expected_build(self) -> BuildInfo:
        """Return an empty build description, since a wheel's easyconfig does not say how it was compiled."""
        return BuildInfo("", python="python")

    def describe_tests(self) -> list[str]:
        """Return the lines in which a dry run describes the tests."""
        return self.get_test_parameters().describe_dry_run(self.version, "CUDA" in self.cfg.dependency_names())

    def fetch_step(self, *args: Any, **kwargs: Any) -> None:
        """Also fetch the tests' source, so that `eb --fetch` gets all that a node without a network needs."""
        super().fetch_step(*args, **kwargs)
        if not self.get_test_parameters().skip_reason and self.mode is not InstallMode.MODULE_ONLY and not self.dry_run:
            self._fetch_test_source()

    def unpack_test_source(self) -> SourceTree:
        """Unpack the source that test_source names."""
        if not self.cfg["test_source"]:
            raise EbtfError(
                "The easyconfig installs a wheel and does not set test_source. "
                "Set it to TensorFlow's source archive, or pass --source DIR to ebtf."
            )
        os.makedirs(self.builddir, exist_ok=True)
        directory = tempfile.mkdtemp(dir=self.builddir)
        return SourceTree(Path(extract_file(self._fetch_test_source(), directory, change_into_dir=False)))

    def _fetch_test_source(self) -> str:
        """Fetch test_source, which is written like an item of `sources` and may have a checksum."""
        test_source = self.cfg["test_source"]
        source_spec = {"filename": test_source} if isinstance(test_source, str) else dict(test_source)
        checksum = source_spec.pop("checksum", None)
        archive = self.fetch_source(source_spec)["path"]
        if checksum and not verify_checksum(archive, checksum):
            raise EbtfError(f"{archive} does not match the checksum in test_source. Download it again.")
        return archive

    def prepare_step(self, *args: Any, **kwargs: Any) -> None:
        """Also check EasyBuild and Bazel and unpack the tests' source, before anything is installed."""
        super().prepare_step(*args, **kwargs)
        if self._installs_wheel:
            self.raise_on_fatal_findings(list(compat.find_incompatibilities()))
            if not self.get_test_parameters().skip_reason:
                if not shutil.which("bazel"):
                    raise EbtfError("The tests of test_source need Bazel. Add it to builddependencies.")
                self.source = self.unpack_test_source()
        self._build_variables = get_module_variables(self.initial_environ, os.environ)

    @property
    def _installs_wheel(self) -> bool:
        """Whether this run installs packages, as opposed to checking or describing them."""
        return bool(self.transaction) and self.mode is not InstallMode.MODULE_ONLY

    def validate_tensorflow(self) -> RunResults | None:
        """Verify and test TensorFlow if this run has installed it, and return None otherwise."""
        if not self._installs_wheel:
            return None
        directory = Path(self.installdir)
        with self.use_runtime_environment() as runtime_config:
            config = replace(runtime_config, build_variables=self._build_variables)
            build = BuildInfo(self.version, python="python", cuda=config.module_variables.get("EBVERSIONCUDA", ""))
            build = self.annotate_build(build)
            if not self.source:
                return validate_new_build(directory, build, config)
            python_version = get_python_version("python", merge_environment(os.environ, config.module_variables))
            log_file = Path(tempfile.mkdtemp(), "analysis.log")
            discovery = TestDiscovery(
                source=self.source,
                bazel_executable="bazel",
                env=merge_environment(os.environ, config.build_variables),
                log_path=log_file,
                python_version=python_version,
            )
            request = config.parameters.create_filter(build, python_version).restrict_to_python()
            with discovery.select_tests(request, build) as selection:
                return validate_new_build(directory, build, config, selection)


class TensorFlowWheel(WheelInstallation, PythonPackage):
    """Install TensorFlow's wheel as PythonPackage does, and test the installation."""

    @staticmethod
    def extra_options() -> dict[str, list]:
        """Return PythonPackage's parameters and the plugin's."""
        return {**PythonPackage.extra_options(), **hook.get_extra_options(for_wheel=True)}
