"""A site with modules of a fake TensorFlow, laid out as EasyBuild's easyblock leaves them. The modules tool is real."""

import json
import shlex

import fakes
import support

from ebtf.core.worker_process import get_module_command

EASYCONFIG = """
easyblock = 'PythonBundle'
name = 'TensorFlow'
version = '2.4.0'
versionsuffix = '-{suffix}'
homepage = description = 'a fake'
toolchain = SYSTEM
dependencies = [('Python', '3.14.0')]
exts_list = [
    ('absl-py', '1', {{'modulename': 'absl'}}),
    ('data-only', '1', {{'modulename': False}}),
    (name, version, {{'source_tmpl': 'miniature.tar.gz', 'with_xla': True}}),
]
"""
# The fake has no kernels or libraries, so the checks of fake_checks.py replace the real ones.
EXCLUSIONS = """
format = 1
[[test]]
targets = "//verify/..."
reason = "This TensorFlow is a fake."
[[test]]
targets = ["//verify/fake:all", "//verify/runtime:import", "//verify:all"]
expect = "pass"
reason = "These apply to a fake too."
"""
PYTHON_WRAPPER = """#!/bin/sh
case "$*" in *verify.run_checks) PYTHONPATH={directory} exec {fake_worker} "$@";; esac
exec {python} "$@"
"""


class ModuleSite:
    """The modules are named TensorFlow/2.4.0-SUFFIX, and use Tcl so that both modules tools read them."""

    def __init__(self, root):
        self.root = root
        self.module_tree = root / "modules/all"
        self.env = {"MODULEPATH": self.module_tree, "EBTF_EXCLUSIONS": root / "exclusions", "CUDA_VISIBLE_DEVICES": ""}
        fakes.write_file(root / "exclusions/common.toml", EXCLUSIONS)
        python = str(support.get_tool_path("site-python/bin/python"))
        wrapper = PYTHON_WRAPPER.format(
            directory=shlex.quote(str(support.REPO / "test/integration/verify/inside")),
            fake_worker=shlex.join(get_module_command(python, "fake_checks")),
            python=shlex.quote(python),
        )
        fakes.write_executable(root / "software/Python/bin/python", wrapper)
        self.write_module("Python/3.14.0", f"prepend-path PATH {root}/software/Python/bin")

    def write_module(self, name, *lines):
        fakes.write_file(self.module_tree / name, "\n".join(["#%Module", *lines, ""]))

    def install(self, suffix, *module_lines, checks="pass", easyconfig_lines=""):
        """Install TensorFlow/2.4.0-`suffix`, with additions to its module and its easyconfig. Return the prefix.

        `checks` lists the behaviours of fake_checks.py.
        """
        prefix = self.root / f"software/TensorFlow/2.4.0-{suffix}"
        fakes.write_file(prefix / "lib/tensorflow/__init__.py", fakes.TENSORFLOW.replace("True", "False"))
        easyconfig_text = EASYCONFIG.format(suffix=suffix) + easyconfig_lines
        fakes.write_file(prefix / f"easybuild/TensorFlow-2.4.0-{suffix}.eb", easyconfig_text)
        self.write_module(
            f"TensorFlow/2.4.0-{suffix}",
            "conflict TensorFlow",
            "module load Python/3.14.0",
            f"setenv EBROOTTENSORFLOW {prefix}",
            f"prepend-path PYTHONPATH {prefix}/lib",
            f"setenv FAKE_CHECKS {{{checks}}}",
            *module_lines,
        )
        return prefix

    def verify(self, *arguments, **env):
        """Run `ebtf verify --json`, and return its exit code and its parsed output."""
        result = self.run_ebtf("verify", *arguments, "--json", **env)
        assert result.stdout, result.stderr
        return result.returncode, json.loads(result.stdout)

    def run_ebtf(self, *arguments, **env):
        result = support.run_ebtf(*arguments, env={**self.env, **env}, cwd=self.root)
        assert "Traceback" not in result.stderr, result.stderr
        return result
