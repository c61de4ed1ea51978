"""The layering of the packages: imports point down `LAYERS`."""

import ast
import re

from support import REPO

LAYERS = [
    "__main__",
    "cli easyblocks",
    "hooks upgrade",
    "easybuild",
    "pipeline",
    "validation",
    "preflight publish",
    "compile",
    "suite speed distributed",
    "exclusions bazel report slurm trace darshan",
    "verify diagnose",
    "core",
    "host",
    "core.versions",
    "util",
    "core.errors __version__",
    "worker",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def iter_imported_names(file):
    """Yield each name that `file` imports, as a list of its components."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def get_layer(components):
    """Return the key of `DEPTHS` for a module, given the `components` of its name below `ebtf`."""
    qualified_name = ".".join(components[:2])
    return qualified_name if qualified_name in DEPTHS else components[0]


def find_imports(top_level_name):
    """Return the importing file, its layer and the imported components, for each import from `top_level_name`."""
    imports = []
    for file in [*REPO.glob("ebtf/**/*.py"), *REPO.glob("easyblocks/*.py")]:
        path = file.relative_to(REPO)
        parts = path.with_suffix("").parts
        layer = get_layer(parts[1:]) if parts[0] == "ebtf" else parts[0]
        imports += [(path, layer, rest) for top, *rest in iter_imported_names(file) if top == top_level_name]
    assert imports
    return imports


def test_imports_point_to_lower_layers():
    violations = []
    for path, layer, components in find_imports("ebtf"):
        imported_layer = get_layer(components)
        is_lower = DEPTHS.get(imported_layer, -1) > DEPTHS.get(layer, len(LAYERS))
        if imported_layer != layer and not is_lower:
            violations.append(f"{path} imports ebtf.{imported_layer}")
    assert not violations, "\n".join(violations)


def test_only_adapters_import_easybuild():
    assert {layer for _, layer, _ in find_imports("easybuild")} == {"easyblocks", "easybuild"}


def test_only_process_module_starts_programs():
    process_start = re.compile(r"subprocess\.(run|call|check_\w+|Popen)\(|os\.(system|popen)\(")
    files = [file for file in REPO.glob("ebtf/**/*.py") if file.relative_to(REPO).parts[1] != "worker"]
    assert [file.name for file in files if process_start.search(file.read_text())] == ["process.py"]
