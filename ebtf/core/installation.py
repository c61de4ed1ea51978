"""An installed TensorFlow, with the environment needed to run it and Bazel without the modules tool."""

import os
import re
import shutil
import site
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from ebtf.core.environment import merge_environment
from ebtf.core.errors import EbtfError
from ebtf.core.results import METADATA_DIRECTORY, BuildInfo
from ebtf.util import redaction
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import json_keys

FORMAT_VERSION = 3
BAZEL_VARIABLE_NAMES = ("PATH", "LD_LIBRARY_PATH", "JAVA_HOME")
_PYTHON_VARIABLE_NAMES = (
    "PATH",
    "LD_LIBRARY_PATH",
    "PYTHONPATH",
    "PYTHONHOME",
    "EBPYTHONPREFIXES",
    "CUDA_HOME",
    "XLA_FLAGS",
)


@json_keys(prefix="prefix", build="build", variables="variables", bazel="bazel", bazel_variables="bazel_variables")
@dataclass
class Installation:
    """An installed TensorFlow, with the variables that its module sets and the Bazel that runs its tests."""

    prefix: Path
    build: BuildInfo
    variables: dict[str, str]  # the values that its module sets, or prepends to a search path
    _: KW_ONLY
    bazel: str = "bazel"
    bazel_variables: dict[str, str] = field(default_factory=dict)

    @property
    def metadata_directory(self) -> Path:
        """The directory in the prefix that contains installation.json, the stored test suite and the results."""
        return self.prefix / METADATA_DIRECTORY

    @staticmethod
    def exists_in(prefix: Path) -> bool:
        """Return whether this plugin has stored the description of an installation in `prefix`."""
        return os.path.exists(prefix / METADATA_DIRECTORY / "installation.json")

    def get_environment(self, base_env: Mapping[str, str] = os.environ) -> dict[str, str]:
        """Return `base_env` with the module loaded, without variables that select another TensorFlow."""
        env = {name: value for name, value in base_env.items() if not name.startswith(("PYTHON", "EBPYTHON"))}
        if "PYTHONUSERBASE" not in self.variables:
            env["PYTHONNOUSERSITE"] = "1"  # other users of the module do not have this user's ~/.local
        return {"PYTHONDONTWRITEBYTECODE": "1", **merge_environment(env, self.variables)}

    def with_bazel_from(self, build_variables: Mapping[str, str]) -> Installation:
        """Return this installation with the Bazel of the modules that set `build_variables`."""
        variables = {name: value for name, value in build_variables.items() if name in BAZEL_VARIABLE_NAMES}
        search_path = merge_environment(os.environ, variables).get("PATH")
        executable = shutil.which("bazel", path=search_path)
        return replace(self, bazel=executable or "bazel", bazel_variables=variables)

    def get_test_variables(self) -> dict[str, str]:
        """Return the variables of `get_environment()` that are passed to tests."""
        names = {*self.variables, "PATH", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONNOUSERSITE"}
        return {name: value for name, value in self.get_environment().items() if name in names}

    def get_bazel_environment(self) -> dict[str, str]:
        """Return the current environment with the variables that Bazel needs."""
        return merge_environment(os.environ, self.bazel_variables)

    def save(self) -> None:
        """Write installation.json, without the variables that contain a secret."""
        public_installation = replace(
            self,
            variables=redaction.remove_secret_variables(self.variables),
            bazel_variables=redaction.remove_secret_variables(self.bazel_variables),
        )
        save_json(self.metadata_directory / "installation.json", FORMAT_VERSION, public_installation)

    @classmethod
    def load(cls, prefix: Path) -> Installation:
        """Read installation.json in `prefix`, which may have been moved or copied. Raise EbtfError if it is missing."""
        prefix = Path(prefix).absolute()
        metadata_directory = prefix / METADATA_DIRECTORY
        path = metadata_directory / "installation.json"
        if not prefix.is_dir():
            raise EbtfError(f"Directory {prefix} does not exist. Pass a module name or an installation prefix.")
        if not path.is_file():
            raise EbtfError(
                f"{prefix} contains no {METADATA_DIRECTORY}/installation.json and no easybuild directory. "
                "Pass a module name or an installation prefix, or use --python."
            )
        installation = load_json(path, FORMAT_VERSION, "an installation's description", cls)
        # A prefix links to its published build. Use the build's own paths: a rebuild changes the link targets.
        build_directory = metadata_directory.resolve().parent
        if installation.prefix.resolve() == build_directory:
            return installation
        return installation._replace_prefix(build_directory if metadata_directory.is_symlink() else prefix)

    def _replace_prefix(self, new_prefix: Path) -> Installation:
        """Return this installation with its paths below `new_prefix`, so that a copied prefix tests its own files."""
        old_prefix_pattern = re.compile(rf"(?<![^:]){re.escape(str(self.prefix))}(?![^:/])")

        def rewrite_paths(value: str) -> str:
            return old_prefix_pattern.sub(lambda _: str(new_prefix), value)

        python = rewrite_paths(self.build.python)
        location = rewrite_paths(self.build.location)
        build = replace(self.build, python=python, location=location)
        variables = {name: rewrite_paths(value) for name, value in self.variables.items()}
        return replace(self, prefix=new_prefix, build=build, variables=variables)

    @classmethod
    def from_external(cls, build: BuildInfo, directory: Path) -> Installation:
        """Return an installation for `build`, which another tool installed. `directory` is used as its prefix."""
        variables = {name: os.environ[name] for name in _PYTHON_VARIABLE_NAMES if name in os.environ}
        variables["PYTHONUSERBASE"] = site.getuserbase()  # tests run with a different HOME
        return cls(prefix=directory, build=build, variables=variables)
