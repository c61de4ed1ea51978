"""A fake installation with a stored suite, and fake GPUs. Bazel and the test runner are real."""

import json
import sys
from pathlib import Path

import support

from ebtf.core.installation import Installation
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.suite.discovery.imports import imports_tensorflow_first
from ebtf.suite.discovery.packages import TestPackages
from ebtf.suite.model import Suite, TestTarget
from ebtf.suite.settings import ExecutionSettings

# tensorflow/__init__.py. In a forked test, imported_by is the fork server's process ID.
TENSORFLOW = """
import os, types
__version__ = "2.4.0"
imported_by = os.getpid()
test = types.SimpleNamespace(is_built_with_cuda=lambda: True)
"""
DEVICE_LIB = """
import os, types
def list_local_devices():
    return [] if "FAKE_NO_GPU_DETECTED" in os.environ else [types.SimpleNamespace(device_type="GPU")]
"""


class FakeInstallation:
    """An installation of a fake TensorFlow in `root`/prefix."""

    def __init__(self, root):
        self.root = root
        self.prefix = root / "prefix"
        self.package_directory = self.prefix / "lib/tensorflow"
        self.env = {"EBTF_EXCLUSIONS": root / "exclusions", "CUDA_VISIBLE_DEVICES": ""}
        self.tests = []
        self.run_count = 0
        self.output_directory = None  # of the last call of run_tests
        write_file(root / "exclusions/common.toml", "format = 1\n")
        create_tensorflow_package(self.package_directory)

    def add_test(self, name, code, device="cpu", **attributes):
        """Add the test //tensorflow/python:`name` with the source `code`. `attributes` are fields of TestTarget."""
        main_file = f"tensorflow/python/{name}.py"
        write_file(self.root / "source" / main_file, code)
        test = TestTarget(
            f"//tensorflow/python:{name}",
            [device],
            main_file=main_file,
            files=[main_file],
            forkable=imports_tensorflow_first(code.encode()),
            **attributes,
        )
        self.tests.append(test)

    def save_suite(self, *testopts, **settings):
        """Store the metadata, and the suite with `testopts` for both devices and other ExecutionSettings `settings`."""
        site_packages = str(self.package_directory.parent)
        build = BuildInfo("2.4.0", python=sys.executable, location=site_packages, cuda="11.4")
        bazel = str(support.get_tool_path("bazel-4-warm/bin/bazel"))
        installation = Installation(self.prefix, build, {"PYTHONPATH": site_packages}, bazel=bazel)
        installation.save()
        options = dict.fromkeys(("cpu", "gpu"), " ".join(testopts))
        suite = Suite(
            build=build,
            tests=self.tests,
            search_patterns=[],
            discovered_labels=[test.label for test in self.tests],
            settings=ExecutionSettings(options=options, **settings),
            files_directory=self.root / "source",
        )
        suite.save_with_installation(installation, TestPackages(vendored={"local_xla.xla"}))
        RunResults(build, Node.detect(), output_directory=installation.metadata_directory / "results").save()

    def run_ebtf(self, *arguments, **env):
        """Run ebtf with `arguments` and the additional variables `env`. Return the completed process."""
        return support.run_ebtf(*arguments, env={**self.env, **env}, cwd=self.root)

    def run_tests(self, *options, **env):
        """Run `ebtf test` with `options` and `env`. Return the completed process, and the results by test name."""
        self.run_count += 1
        self.output_directory = self.root / f"run-{self.run_count}"
        result = self.run_ebtf("test", self.prefix, *options, "--output", self.output_directory, **env)
        assert result.returncode in (0, 1), result.stderr
        assert "Traceback" not in result.stderr, result.stderr  # an uncaught exception also exits with 1
        return result, load_results_by_name(self.output_directory)


def create_tensorflow_package(package_directory):
    """Write a fake `tensorflow` package to `package_directory`."""
    write_file(package_directory / "__init__.py", TENSORFLOW)
    write_file(package_directory / "python/client/device_lib.py", DEVICE_LIB)
    write_file(package_directory / "python/platform/build_info.py", "")


def load_results_by_name(output_directory):
    """Return the results in `output_directory` by test name, without the package."""
    return {record.label.rpartition(":")[2]: record for record in RunResults.load(output_directory).records}


def write_file(path, text):
    """Write `text` to `path`, and create missing parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_executable(path, text):
    """Write `text` to `path` as an executable file, and return `path`."""
    write_file(path, text)
    path.chmod(0o755)
    return path


def create_nvidia_smi(bin_directory, memory_sizes_mb, mig_uuids=(), reports_capability=True, compute_mode="Default"):
    """Write a fake nvidia-smi with one GPU for each of `memory_sizes_mb` to `bin_directory`, and return the directory.

    The first GPU has the MIG instances `mig_uuids`. An old driver, without `reports_capability`, rejects compute_cap.
    """
    rows = []
    device_lines = []
    for index, memory_mb in enumerate(memory_sizes_mb):
        uuid = f"GPU-{index}a{index}b"
        rows.append(f"{uuid}, Fake GPU, {memory_mb}, {compute_mode}")
        device_lines.append(f"GPU {index}: Fake GPU (UUID: {uuid})")
    device_lines[1:1] = [f"  MIG 1g.10gb     Device  {index}: (UUID: {uuid})" for index, uuid in enumerate(mig_uuids)]
    output_by_option = {"-L": device_lines, "--query-gpu=uuid,name,memory.total,compute_mode": rows}
    if reports_capability:
        query_option = "--query-gpu=uuid,name,memory.total,compute_mode,compute_cap"
        output_by_option[query_option] = [f"{row}, 8.0" for row in rows]
    script = f"#!{sys.executable} -S\nimport sys\nprint(*{json.dumps(output_by_option)}[sys.argv[-1]], sep='\\n')\n"
    write_executable(Path(bin_directory, "nvidia-smi"), script)
    return bin_directory
