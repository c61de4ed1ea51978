"""Replace the dependencies of the draft by modules of the robot path."""

from ebtf.core.errors import format_truncated_list
from ebtf.easybuild.upgrading import Module
from ebtf.upgrade.context import UpgradeContext

TOPIC = "toolchain"
SYSTEM_TOOLCHAIN = {"name": "system", "version": "system"}


def format_dependency(module: Module) -> str:
    """Return the code of the item of `dependencies` for `module`."""
    return repr((module.name, module.version, module.suffix) if module.suffix else (module.name, module.version))


def list_alternatives(context: UpgradeContext, dependency: Module) -> list[Module]:
    """Return the modules that have the name of `dependency` and fit the draft's toolchain, the newest first."""
    toolchain = SYSTEM_TOOLCHAIN if dependency.is_system else context.values.toolchain
    return context.easybuild.list_modules(dependency.name, toolchain)


def replace_dependency(context: UpgradeContext, dependency: Module, module: Module) -> bool:
    """Replace `dependency` by `module` in the draft. Return False if that is not possible by editing its tuple."""
    node = context.draft.find_dependency(dependency.name)
    if not node or (len(node.elts) > 3 and not dependency.is_system):
        return False
    if module.suffix == dependency.suffix:
        context.draft.replace_node(node.elts[1], repr(module.version))
    elif len(node.elts) > 3:
        context.draft.replace_node(node, f"({module.name!r}, {module.version!r}, {module.suffix!r}, SYSTEM)")
    else:
        context.draft.replace_node(node, format_dependency(module))
    return True


def update_toolchain_dependencies(context: UpgradeContext, preferred_versions: dict[str, str]) -> None:
    """Give each dependency a version for the draft's toolchain: the one in `preferred_versions`, or the newest."""
    toolchain_name = "{name}/{version}".format(**context.values.toolchain)
    for dependency in context.old_values.dependencies:
        if dependency.is_system and context.old_values.toolchain["name"] != "system":
            continue
        alternatives = context.easybuild.list_modules(dependency.name, context.values.toolchain)
        preferred_version = preferred_versions.get(dependency.name)
        alternatives = [module for module in alternatives if module.version == preferred_version] or alternatives
        # Another suffix is acceptable, unless it selects a CUDA version.
        candidates = [module for module in alternatives if module.suffix == dependency.suffix] or [
            module for module in alternatives if "CUDA" not in module.suffix + dependency.suffix
        ]
        if candidates and replace_dependency(context, dependency, candidates[0]):
            if str(candidates[0]) != str(dependency):
                context.add_change(TOPIC, str(dependency), "replaced", f"{toolchain_name} has {candidates[0]}.")
            continue
        available = format_truncated_list([str(module) for module in alternatives]) or "no easyconfig of it"
        message = f"{toolchain_name} has {available}. Select a version, or remove the dependency."
        context.add_decision(TOPIC, str(dependency), "unmet", message, context.draft.find_dependency(dependency.name))
    context.evaluate_draft()
