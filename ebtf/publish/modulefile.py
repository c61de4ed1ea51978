"""Module file statements other than search paths. They are stored, so that --module-only writes them too."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ebtf.core.installation import Installation
from ebtf.core.results import METADATA_DIRECTORY, RunResults
from ebtf.core.versions import parse_version
from ebtf.darshan import check as darshan
from ebtf.exclusions import Policy
from ebtf.publish.layout import BUILDS_DIRECTORY
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import json_keys

FORMAT = 1
ESCAPED_CHARACTERS = {"Lua": r'["\\]', "Tcl": r'[][{}$"\\]'}
# The second condition lets `module unload` unset the module's own value.
DEFAULT_STATEMENT = {
    "Lua": "if not os.getenv({key}) or os.getenv({key}) == {value} then setenv({key}, {value}) end\n",
    "Tcl": "if {{![info exists ::env({name})] || $::env({name}) eq {value}}} {{ setenv {name} {value} }}\n",
}
# Prepended, so that a user's own flag takes precedence.
FLAG_STATEMENT = {"Lua": 'prepend_path({key}, {value}, " ")\n', "Tcl": 'prepend-path --delim " " {name} {value}\n'}
ROOT_ASSIGNMENT = {"Lua": 'local root = "{path}"\n', "Tcl": "set root {path}\n"}
ROOT_EXTENSION = {"Lua": 'root = pathJoin(root, "{path}")\n', "Tcl": "append root /{path}\n"}
PATH_STATEMENT = {
    "Lua": r"^(?:prepend|append)_path\(.*\broot\b.*\)$",
    "Tcl": r"^(?:prepend|append)-path\s.*\$root\b.*$",
}
UNLOAD_LOOP = {
    "Lua": 'if mode() == "unload" then\n    for _, root in ipairs({{{roots}}}) do\n{body}\n    end\nend\n',
    "Tcl": "if {{[module-info mode remove]}} {{\n    foreach root [list {roots}] {{\n{body}\n    }}\n}}\n",
}


@json_keys(flags="flags", defaults="defaults")
@dataclass(frozen=True)
class ModuleSettings:
    """The environment variables that module.json stores."""

    flags: dict[str, str]  # prepended to the user's value
    defaults: dict[str, str]  # set unless the user has a value


def save_module_settings(installation: Installation, run: RunResults) -> None:
    """Compute and store the module settings of `installation`, and add them to its variables for the tests.

    The results of the Darshan checks are appended to `run`.
    """
    build = installation.build
    variables = installation.variables
    flags: dict[str, str] = {}
    defaults: dict[str, str] = {}
    if build.cuda and parse_version(build.version) >= (2, 18) and "EBROOTCUDA" in variables:
        # XLA no longer knows where libdevice is: https://github.com/easybuilders/easybuild-easyconfigs/issues/22921
        flags["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={variables['EBROOTCUDA']}"
    if any(name.startswith("EBROOTDARSHAN") for name in variables):
        env = {
            name: value
            for name, value in installation.get_environment().items()
            if name in variables or not name.startswith("DARSHAN_")
        }
        records, defaults = darshan.check_new_installation(build, env, installation.metadata_directory)
        run.records += map(Policy.load(build, run.node).apply_exclusions, records)
    for name, flag in flags.items():
        if flag not in variables.get(name, ""):  # as the module will, keep a value from modextravars
            variables[name] = f"{flag} {variables.get(name, '')}".strip()
    variables.update(defaults)
    save_json(installation.metadata_directory / "module.json", FORMAT, ModuleSettings(flags, defaults))


def load_settings(directory: Path) -> ModuleSettings:
    """Return the settings that are stored with the build in `directory`. They are empty if it has none."""
    file = directory / METADATA_DIRECTORY / "module.json"
    return load_json(file, FORMAT, "module settings", ModuleSettings) if file.exists() else ModuleSettings({}, {})


def render_root(module_text: str, prefix: Path, build_directory: Path, syntax: str) -> str:
    """Return `module_text` with `root` first set to `prefix`, and then extended to `build_directory`.

    EasyBuild takes the first value for the installation, and treats any path other than the prefix as a leftover.
    """
    assignment = ROOT_ASSIGNMENT[syntax]
    extension = ROOT_EXTENSION[syntax].format(path=build_directory.relative_to(prefix))
    return module_text.replace(assignment.format(path=build_directory), assignment.format(path=prefix) + extension)


def render_unload_statements(module_text: str, old_directories: Sequence[Path], syntax: str) -> str:
    """Return lines that make unloading also remove the search paths of the builds in `old_directories`.

    A shell that loaded the module before a rebuild unloads it by evaluating the new `module_text`.
    """
    statements = re.findall(PATH_STATEMENT[syntax], module_text, re.MULTILINE)
    if not statements or not old_directories:
        return ""
    separator = ", " if syntax == "Lua" else " "
    roots = separator.join(_quote_string(str(directory), syntax) for directory in old_directories)
    return UNLOAD_LOOP[syntax].format(roots=roots, body=textwrap.indent("\n".join(statements), " " * 8))


def find_outdated_variants(module_file: Path, build_directory: Path) -> Iterator[Path]:
    """Yield the variants of `module_file`, hidden or in the other syntax, that name a build other than this one."""
    version = module_file.name.removeprefix(".").removesuffix(".lua")
    other_build = re.compile(rf"root\b.*{re.escape(BUILDS_DIRECTORY)}/(?!{build_directory.name})")
    for name in sorted({version, f"{version}.lua", f".{version}", f".{version}.lua"} - {module_file.name}):
        variant = module_file.with_name(name)
        if variant.is_file() and other_build.search(variant.read_text(encoding="utf-8", errors="replace")):
            yield variant


def _quote_string(text: str, syntax: str) -> str:
    """Return `text` as a string literal in `syntax`."""
    return '"' + re.sub(ESCAPED_CHARACTERS[syntax], r"\\\g<0>", text) + '"'


def render_module_settings(prefix: Path, syntax: str) -> str:
    """Return the settings that are stored in `prefix` as module file statements in `syntax`, Lua or Tcl."""

    def render_lines(templates: dict[str, str], settings: dict[str, str]) -> str:
        return "".join(
            templates[syntax].format(name=name, key=_quote_string(name, syntax), value=_quote_string(value, syntax))
            for name, value in settings.items()
        )

    settings = load_settings(prefix)
    return render_lines(FLAG_STATEMENT, settings.flags) + render_lines(DEFAULT_STATEMENT, settings.defaults)
