"""Capturing the variables that modules set, and applying them without the modules tool."""

import re
from collections.abc import Mapping

_SEARCH_PATH_VARIABLE = re.compile(r".*(PATH|PREFIXES|_DIRS)")
# Variables that the modules tool or EasyBuild sets for its own use while it loads a module.
BOOKKEEPING_VARIABLE = re.compile(
    r"_.*|LMOD_.*|MODULE.*|LOADEDMODULES.*|EBDEVEL.*|.*_modshare|TMPDIR|TEMP|TMP|.*PWD"
    r"|EB_\w+|XDG_CACHE_HOME|PIP_REQUIRE_VIRTUALENV|PIP_DISABLE_PIP_VERSION_CHECK|PYTHONNOUSERSITE"
)
# Variables that pin TensorFlow's threads or select its code paths. Limits on the number of threads are not included.
_TUNING_VARIABLE = re.compile(
    r"OMP_PROC_BIND|OMP_PLACES|GOMP_CPU_AFFINITY|KMP_AFFINITY|XLA_FLAGS|KERAS_BACKEND|(TF(?!_NUM_)|ONEDNN|DNNL)_\w+"
)


def remove_tuning_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the variables that change how TensorFlow runs.

    Users of a module do not have the installer's values, which could hide a fault or fail a correct build.
    """
    return {name: value for name, value in env.items() if not _TUNING_VARIABLE.fullmatch(name)}


def get_module_variables(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Return the values that loading modules added, given the environments `before` and `after` loading them.

    The result is published, so it contains nothing from the environment of the user who runs the build.
    """
    # EasyBuild's own module stays loaded during a build, and is no dependency.
    root_names = {name for name in after if name.startswith("EBROOT")} - {"EBROOTEASYBUILD"}
    module_roots = tuple(f"{after[name]}/" for name in root_names)
    variables = {}
    for name, value in after.items():
        old_value = before.get(name, "")
        if _SEARCH_PATH_VARIABLE.fullmatch(name):
            entries = value.split(":")
            old_entries = old_value.split(":")
        else:
            entries = [value]
            old_entries = [old_value]
        # An entry below a module's root belongs to that module, even if it was already present.
        added_entries = [
            entry for entry in entries if entry and (entry not in old_entries or f"{entry}/".startswith(module_roots))
        ]
        if added_entries and not BOOKKEEPING_VARIABLE.fullmatch(name):
            variables[name] = ":".join(added_entries)
    return variables


def merge_environment(base_env: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `base_env` with `variables` applied as a module applies them: search paths are prepended, others set."""
    env = dict(base_env)
    for name, value in variables.items():
        if _SEARCH_PATH_VARIABLE.fullmatch(name) and base_env.get(name):
            env[name] = f"{value}:{base_env[name]}"
        else:
            env[name] = value
    return env
