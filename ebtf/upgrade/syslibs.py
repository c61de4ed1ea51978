"""Compare the libraries that the two releases allow in TF_SYSTEM_LIBS."""

from ebtf.compile.syslibs import EASYBUILD_MODULES, NO_BUILD_FILE_REASON, find_libs_without_build_file
from ebtf.core.source import SourceTree
from ebtf.upgrade.context import UpgradeContext

TOPIC = "system libraries"


def compare_system_libs(context: UpgradeContext) -> None:
    """Record the system libraries that the patched `context.source` adds or removes, and mark their dependencies."""
    if context.old_source:
        old_names = _list_usable_libs(context.old_source)
    else:
        old_names = _strip_suffixes(context.easybuild.list_known_system_libs(context.old_values.version))
    new_names = _list_usable_libs(context.source)
    for name in sorted(new_names - old_names):
        message = f"{context.release_name} can use the system's library."
        modules = EASYBUILD_MODULES.get(name, [])
        if modules and not any(map(context.values.get_dependency, modules)):
            message += f" To use it, add {modules[0]} to the dependencies."
        context.add_note(TOPIC, name, "added", message)
    usable_modules = {module for name in new_names for module in EASYBUILD_MODULES.get(name, [])}
    listed_names = _strip_suffixes(context.source.system_libs)
    for name in sorted(old_names - new_names):
        reason = NO_BUILD_FILE_REASON if name in listed_names else "this release does not allow it in TF_SYSTEM_LIBS"
        message = f"{reason[0].upper()}{reason[1:]}."
        unused_modules = [module for module in EASYBUILD_MODULES.get(name, []) if module not in usable_modules]
        if dependency := next(filter(None, map(context.values.get_dependency, unused_modules)), None):
            message += f" Remove the dependency {dependency.name}, unless something else needs it."
            context.add_decision(TOPIC, name, "removed", message, context.draft.find_dependency(dependency.name))
        else:
            context.add_note(TOPIC, name, "removed", message)


def _list_usable_libs(source: SourceTree) -> set[str]:
    """Return the system libraries that `source` allows and has a BUILD file for, as keys of `EASYBUILD_MODULES`."""
    return _strip_suffixes(source.system_libs) - _strip_suffixes(list(find_libs_without_build_file(source)))


def _strip_suffixes(names: list[str]) -> set[str]:
    return {name.removesuffix("_archive") for name in names}
