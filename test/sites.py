"""A site for the miniature, with methods that run real eb and ebtf on it."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import minisite
import support

from ebtf.core.results import RunResults
from ebtf.publish import builds
from ebtf.publish.layout import InstallLayout

BUNDLE_EASYCONFIG, STANDALONE_EASYCONFIG = "TensorFlow-2.4.0-miniature.eb", "TensorFlow-2.4.0-miniature-alone.eb"
# A user other than root, for whom read-only files are not writable.
ORDINARY_USER = ("unshare", "--map-user=65534", "--map-group=65534", "env", "USER=nobody")
UNITTEST_TEMPLATE = (
    "import os, sys, time, unittest\nimport tensorflow\nclass T(unittest.TestCase):\n{}\nunittest.main()\n"
)


def make_unittest_source(**bodies):
    """Return the source of a unittest file with one test method for each item of `bodies`."""
    methods = (f"    def test_{name}(self):\n{textwrap.indent(body, ' ' * 8)}" for name, body in bodies.items())
    return UNITTEST_TEMPLATE.format("\n".join(methods) or "    pass")


class Site(minisite.Site):
    """The default Bazel is already unpacked. `bazel=4` unpacks itself in the build directory, as at a real site."""

    launcher = ()

    def __init__(
        self, root, bazel="4-warm", easybuild=None, form=BUNDLE_EASYCONFIG, with_exclusions=True, fast_jvm=True
    ):
        """`easybuild` is a Python installation that provides both eb and the Python module."""
        super().__init__(
            root, support.get_tool_path(f"bazel-{bazel}/bin/bazel"), easybuild or support.get_tool_path("site-python")
        )
        if fast_jvm:  # these JVMs exit before the optimising JIT compiler would pay off
            self.append_to_source(".bazelrc", "startup --host_jvm_args=-XX:TieredStopAtLevel=1\n")
        self.bin = Path(easybuild or sys.prefix, "bin")
        self.easyconfig = self.root / form
        self.easyconfig.write_text((minisite.EXAMPLES / form).read_text())
        self.module_file = self.root / "modules/all/TensorFlow/2.4.0-miniature.lua"
        self.exclusions = self.root / "exclusions"
        self.exclusions.mkdir()
        (self.root / "tmp").mkdir()
        if with_exclusions:
            (self.exclusions / "common.toml").write_text((minisite.EXAMPLES / "exclusions/common.toml").read_text())
        self.env = {**self.variables, "EBTF_EXCLUSIONS": self.exclusions, "TMPDIR": self.root / "tmp", "COLUMNS": 1000}
        self.env["EB_PYTHON"] = self.bin / "python"

    @property
    def layout(self):
        return InstallLayout(prefix=self.prefix, module_file=self.module_file)

    @property
    def published_build(self):
        return builds.find_published_directory(self.layout)

    @property
    def latest_build(self):
        """A link to the build that eb started last."""
        return self.prefix / ".builds/latest"

    def edit_easyconfig(self, old, new):
        text = self.easyconfig.read_text()
        assert old in text
        self.easyconfig.write_text(text.replace(old, new))

    def set_parameters(self, **parameters):
        """Set TensorFlow's `parameters`, in a bundle or a stand-alone easyconfig."""
        is_bundle = self.easyconfig.name == BUNDLE_EASYCONFIG
        anchor = "    }),\n]" if is_bundle else "moduleclass"
        lines = (
            f"        {key!r}: {value!r},\n" if is_bundle else f"{key} = {value!r}\n"
            for key, value in parameters.items()
        )
        self.edit_easyconfig(anchor, "".join(lines) + anchor)

    def use_easybuild_easyblock(self):
        self.easyconfig.write_text(re.sub(r".*'TestedTensorFlow'\n", "", self.easyconfig.read_text()))
        if self.easyconfig.name == BUNDLE_EASYCONFIG:
            self.edit_easyconfig("TensorFlowBundle", "PythonBundle")

    def append_to_source(self, path, text):
        with (self.source_directory / path).open("a") as file:
            file.write(text)

    def add_test(self, name, code, **attributes):
        package, kind, file = ("core", "cc", f"{name}.cc") if "int main" in code else ("python", "py", f"{name}.py")
        self.append_to_source(f"tensorflow/{package}/{file}", code)
        attributes = {"size": "small", "deps": ["//tensorflow:tensorflow_py"] * (kind == "py"), **attributes}
        arguments_text = ", ".join(f"{key} = {value!r}" for key, value in attributes.items())
        self.append_to_source(
            f"tensorflow/{package}/BUILD", f"{kind}_test(name = {name!r}, srcs = [{file!r}], {arguments_text})\n"
        )

    def get_eb_command(self, *options):
        return [*self.launcher, self.bin / "eb", self.easyconfig, "--disable-trace", "--output-style=basic", *options]

    def run_eb(self, *options, **env):
        self.create_source_archive()
        result = support.run_offline(*self.get_eb_command(*options), env={**self.env, **env}, cwd=self.root)
        result.stdout += result.stderr
        return result

    def assert_success(self, *options, **env):
        result = self.run_eb(*options, **env)
        assert result.returncode == 0, result.stdout
        return result

    def assert_rejected(self, message, *options, **env):
        """Assert that eb exits with an error code of EasyBuild's, and prints `message`."""
        result = self.run_eb(*options, **env)
        assert result.returncode > 0, result.stdout
        assert message in result.stdout
        return result

    def get_hook_option(self):
        return f"--hooks={self.run_ebtf('hooks').stdout.strip()}"

    def add_exclusion(self, *arguments):
        result = self.run_ebtf("exclusions", "add", *arguments, "--reason", "broken on purpose")
        assert result.returncode == 0, result.stderr

    def has_compiled_objects(self):
        return any((self.root / "build").rglob("arithmetic*.o"))

    def wrap_bazel(self, script):
        """Replace Bazel with the shell `script`, in which $BAZEL is the real one."""
        link = self.root / "software/Bazel/bin/bazel"
        real_bazel = link.readlink()
        link.unlink()
        link.write_text(f"#!/bin/bash\nBAZEL={real_bazel}\n{script}\n")
        link.chmod(0o755)

    @contextlib.contextmanager
    def start_eb(self, *options, until):
        """Yield an eb that runs in the background, once the path `until` exists. It is killed on exit."""
        self.create_source_archive()
        env = {**os.environ, **{key: str(value) for key, value in self.env.items()}}
        with subprocess.Popen(
            [support.OFFLINE, *self.get_eb_command(*options)], env=env, stdout=subprocess.DEVNULL
        ) as eb:
            try:
                while not until.exists():
                    assert eb.poll() is None
                    time.sleep(0.05)
                yield eb
            finally:
                eb.kill()

    def evaluate_with_module(self, expression):
        """Evaluate the Python `expression` after `module load`."""
        script = 'eval "$($LMOD_CMD bash load TensorFlow)" && python -Bc "import tensorflow as tf; print($0)"'
        result = support.run_offline("bash", "-c", script, expression, env=self.variables, cwd="/")
        return result.stdout.strip() or result.stderr

    def run_ebtf(self, *arguments, **env):
        return support.run_offline(
            *self.launcher, self.bin / "ebtf", *arguments, env={**self.env, **env}, cwd=self.root
        )

    def find_log_file(self, result):
        return Path(re.search(r"found in the log file\(s\)\s+(\S+)", result.stdout)[1])

    def read_log(self, result):
        return self.find_log_file(result).read_text()

    def get_compiled_sources(self, result):
        """Return the sources that the eb run `result` compiled."""
        log = self.read_log(result)
        assert "build_pip_package" in log
        return set(re.findall(r"SUBCOMMAND: .*'Compiling tensorflow/core/(\w+\.cc)", log))

    def load_records(self, path=None):
        return {record.label.rpartition(":")[2]: record for record in RunResults.load(path or self.prefix).records}

    def evaluate_expression(self, expression):
        """Evaluate the Python `expression` on the files in the prefix, without the module."""
        (packages,) = self.prefix.glob("lib/*/site-packages")
        code = f"import tensorflow as tf; print({expression})"
        return support.run_offline(
            self.bin / "python", "-c", code, env={"PYTHONPATH": packages}, cwd="/"
        ).stdout.strip()

    def list_bazel_processes(self):
        lines = support.run_offline("ps", "-ww", "-eo", "args").stdout.splitlines()
        return [line for line in lines if f"--output_user_root={self.root}/" in line]
