"""The stages of `ebtf upgrade`, from an easyconfig to its draft for another release."""

import ast
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.source import SourceTree
from ebtf.core.versions import parse_version
from ebtf.easybuild.upgrading import EasyBuildSession, EasyconfigValues, open_session
from ebtf.upgrade import dependencies, patches, requirements, syslibs, targets, tools
from ebtf.upgrade.archive import extract_metadata
from ebtf.upgrade.context import UpgradeContext, UpgradeFinding
from ebtf.upgrade.draft import Draft
from ebtf.upgrade.patching import create_link_tree, expand_parent_links
from ebtf.util.files import compute_sha256, remove_tree

TOPIC = "sources"
PLACEHOLDER_CHECKSUM = "0" * 64  # matches no file, so that eb does not build from an unverified archive


@dataclass(frozen=True, kw_only=True)
class UpgradeRequest:
    """The arguments of `ebtf upgrade`. Paths are absolute, because EasyBuild changes the working directory."""

    easyconfig: str
    version: str
    output_path: Path  # the draft, or an existing directory for it
    toolchain: dict[str, str] | None = None
    source_path: Path | None = None  # a directory or an archive
    old_source_path: Path | None = None
    bazel: str | None = None
    eb_options: list[str]


def run_upgrade(request: UpgradeRequest) -> tuple[Path, list[UpgradeFinding]]:
    """Write the draft for `request`. Return its path and the findings."""
    with open_session(request.easyconfig, request.eb_options) as easybuild:
        if request.toolchain and not easybuild.list_toolchain_hierarchy(request.toolchain):
            toolchain_name = "{name}/{version}".format(**request.toolchain)
            raise EbtfError(f"--toolchain {toolchain_name}: the robot path has no easyconfigs for such a toolchain.")
        old_text = easybuild.easyconfig_path.read_text(encoding="utf-8")
        old_values = easybuild.evaluate_text(old_text)
        draft = _create_draft(easybuild, old_text, old_values, request)
        values = easybuild.evaluate_text(draft.text)
        draft_path = request.output_path / values.filename if request.output_path.is_dir() else request.output_path
        _validate_draft_path(draft_path)
        source_path = request.source_path or _obtain_source(easybuild, values)
        scratch_directory = Path(tempfile.mkdtemp(prefix="upgrade-"))
        try:
            unpatched_source, source_paths = _open_new_source(
                easybuild, request, values, source_path, scratch_directory / "new"
            )
            context = UpgradeContext(
                easybuild=easybuild,
                old_values=old_values,
                values=values,
                draft=draft,
                source=_create_private_tree(unpatched_source, scratch_directory / "patched"),
                unpatched_source=unpatched_source,
                source_paths=source_paths,
                old_source=_open_old_source(easybuild, request, old_values, scratch_directory / "old"),
            )
            _update_sources(context, source_path)
            _run_comparisons(context, request, scratch_directory.with_suffix(".log"))
        finally:
            remove_tree(scratch_directory)
    with draft_path.open("x", encoding="utf-8") as stream:
        stream.write(draft.text)
    return draft_path, context.findings


def _run_comparisons(context: UpgradeContext, request: UpgradeRequest, log_path: Path) -> None:
    """Compare `context.draft` with the new release. The patches come first, since they change what it requires."""
    patches.compare_patches(context)
    _mark_missing_paths(context)
    if context.values.toolchain != context.old_values.toolchain:
        dependencies.update_toolchain_dependencies(context, {"Bazel": tools.read_bazel_version(context.source)})
    tools.compare_tools(context)
    requirements.compare_requirements(context)
    syslibs.compare_system_libs(context)
    targets.compare_targets(context, request.bazel, log_path)
    context.evaluate_draft()  # raises an error if EasyBuild cannot parse the result


def _create_draft(easybuild: EasyBuildSession, text: str, values: EasyconfigValues, request: UpgradeRequest) -> Draft:
    """Return the easyconfig `text`, which evaluates to `values`, with the version and toolchain of `request`."""
    is_main_version = values.filename.startswith("TensorFlow-")
    draft = Draft(easybuild.tweak_text(text, request.version if is_main_version else None, request.toolchain))
    extension = draft.find_extension("TensorFlow")
    if extension and easybuild.evaluate_text(draft.text).version != request.version:
        draft.replace_node(extension.elts[1], repr(request.version))
    if easybuild.evaluate_text(draft.text).version != request.version:
        raise EbtfError(f"Cannot set the version of TensorFlow in {request.easyconfig}, because it is computed.")
    return draft


def _validate_draft_path(path: Path) -> None:
    """Raise EbtfError unless a new file can be created at `path`."""
    if os.path.lexists(path):
        raise EbtfError(f"{path} exists, and is never overwritten. Remove it, or pass another path to --output.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise EbtfError(f"{path.parent} is not a writable directory. Pass another path to --output.")


def _obtain_source(easybuild: EasyBuildSession, values: EasyconfigValues) -> Path:
    """Return the archive of TensorFlow for `values`. Raise EbtfError if EasyBuild can neither find nor download it."""
    if archive := easybuild.obtain_source(values):
        return archive
    raise EbtfError(
        f"{values.sources[0]['filename']} is not in EasyBuild's source path, and cannot be downloaded. "
        f"Check that TensorFlow {values.version} exists, or pass its directory or archive to --source."
    )


def _open_new_source(
    easybuild: EasyBuildSession, request: UpgradeRequest, values: EasyconfigValues, path: Path, directory: Path
) -> tuple[SourceTree, list[str]]:
    """Return the tree at `path` for `values`, and the paths of its files. An archive is extracted into `directory`."""
    if path.is_file() and not request.bazel:  # Bazel's globs need all files
        patched_paths = patches.list_required_paths(easybuild, values)
        if paths := extract_metadata(path, directory, patched_paths, with_build_files=True):
            return _validate_source(directory, path, values.version), paths
    source = _open_complete_source(easybuild, path, values.version, directory)
    directories = ((parent.relative_to(source.root), names) for parent, _, names in source.root.walk())
    return source, [f"{parent}/{name}".removeprefix("./") for parent, names in directories for name in names]


def _open_complete_source(easybuild: EasyBuildSession, path: Path, version: str, directory: Path) -> SourceTree:
    """Return the tree of `version` at `path`. If that is an archive, EasyBuild extracts it into `directory`."""
    if path.is_dir():
        return _validate_source(path, path, version)
    remove_tree(directory)
    return _validate_source(easybuild.extract_archive(path, directory), path, version)


def _validate_source(root: Path, path: Path, version: str) -> SourceTree:
    """Return the tree at `root`, which came from `path`. Raise EbtfError if it declares another `version`."""
    try:
        source = SourceTree(root)
    except EbtfError as error:
        raise EbtfError(str(error).replace(str(root), str(path))) from None
    if source.version and parse_version(source.version) != parse_version(version):
        raise EbtfError(f"{path} is the source of TensorFlow {source.version}, not of {version}.")
    return source


def _create_private_tree(source: SourceTree, directory: Path) -> SourceTree:
    """Return a tree in the new `directory` that links to `source`, and to which patches can be applied."""
    create_link_tree(source.root, directory)
    # The search for system libraries reads these files, and does not follow links to directories.
    for path in source.root.glob("third_party/**/workspace*.bzl"):
        expand_parent_links(directory, path.relative_to(source.root))
    return SourceTree(directory)


def _open_old_source(
    easybuild: EasyBuildSession, request: UpgradeRequest, values: EasyconfigValues, directory: Path
) -> SourceTree | None:
    """Return the tree of the release in `values`, extracted into `directory`, or None if it is not available."""
    # With --source, the node may have no network, and each attempt to download would wait for its timeout.
    path = request.old_source_path or easybuild.obtain_source(values, allow_download=not request.source_path)
    if not path:
        return None
    if path.is_file() and extract_metadata(path, directory, (), with_build_files=False):
        return _validate_source(directory, path, values.version)
    return _open_complete_source(easybuild, path, values.version, directory)


def _update_sources(context: UpgradeContext, source_path: Path) -> None:
    """Set the checksum of TensorFlow's archive from `source_path`, and mark what else changed with the version."""
    if not context.old_source:
        message = (
            "Its source is not available, so dropped requirements are not reported, and its system libraries are "
            "taken from EasyBuild's easyblock. Pass it to --old-source."
        )
        context.add_note(TOPIC, f"TensorFlow {context.old_values.version}", "unchecked", message)
    if context.values.version != context.old_values.version:
        _update_archive_checksum(context, source_path)
    for name, version in context.values.extensions.items():
        if version != context.old_values.extensions.get(name):
            message = f"Its version follows TensorFlow's. Check that {version} exists, and update its checksum."
            context.add_decision(TOPIC, name, "unchecked", message, context.draft.find_extension(name))
    for old_module, module in zip(context.old_values.dependencies, context.values.dependencies, strict=True):
        if module.version != old_module.version and not module.path:
            message = f"Its version follows TensorFlow's, and the robot path has no easyconfig for {module}."
            context.add_decision(TOPIC, module.name, "unmet", message, context.draft.find_dependency(module.name))


def _update_archive_checksum(context: UpgradeContext, source_path: Path) -> None:
    """Replace the checksum of TensorFlow's archive by that of `source_path`, or mark it if that is a directory."""
    filename = context.values.sources[0]["filename"]
    checksum = compute_sha256(source_path) if source_path.is_file() else PLACEHOLDER_CHECKSUM
    checksums = context.draft.find_parameter("checksums")
    items = checksums.elts if isinstance(checksums, ast.List) else []
    if items:
        context.draft.replace_node(items[0], patches.format_checksum(filename, checksum))
    if items and source_path.is_file():
        context.add_change(TOPIC, filename, "replaced", f"Its checksum is now that of {source_path}.")
    else:
        message = "Set its checksum, with `eb --inject-checksums --force`."
        context.add_decision(TOPIC, filename, "unchecked", message, context.draft.find_parameter("checksums"))


def _mark_missing_paths(context: UpgradeContext) -> None:
    """Mark each shell command of the draft that names a source file which the new release does not have."""
    for parameter, command in context.values.shell_commands.items():
        paths = re.findall(r"(?<!\S)(?:tensorflow|third_party)/[\w./+-]+(?![^\s;])", command)
        if missing_paths := [path for path in dict.fromkeys(paths) if not _has_path(context, path)]:
            message = f"It names files that {context.release_name} does not have: {', '.join(missing_paths)}."
            context.add_decision(TOPIC, parameter, "vanished", message, context.draft.find_parameter(parameter))


def _has_path(context: UpgradeContext, path: str) -> bool:
    """Return whether `path` is a file or a directory of the new release, or one that a patch creates."""
    prefix = f"{Path(path)}/"
    return (context.source.root / path).exists() or any(f"{item}/".startswith(prefix) for item in context.source_paths)
