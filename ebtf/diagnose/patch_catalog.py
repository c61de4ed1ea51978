"""EasyBuild's TensorFlow patches on the robot path, and the releases whose easyconfigs apply them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ebtf.core.versions import parse_version

# Where EasyBuild looks for TensorFlow's files below an entry of the robot path.
SUBDIRECTORIES = (".", "TensorFlow", "t/TensorFlow", "__archive__/t/TensorFlow")

_DIFF_START = re.compile(r"^(?:diff |--- \S|Index: )", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -(\d+)")
_PATCH_REFERENCE = re.compile(r"^[^#\n]*?(TensorFlow-[^'\"\s]+)\.patch", re.MULTILINE)

type Release = tuple[int, ...]  # the major and minor version of TensorFlow, or () if it is unknown


@dataclass(frozen=True, kw_only=True)
class ChangedLine:
    """A line that a patch adds or removes."""

    path: str
    line_number: int  # in the original file
    text: str
    is_removed: bool


@dataclass(frozen=True)
class Patch:
    """A patch file whose name is TensorFlow-VERSION_TOPIC.patch."""

    path: Path

    @property
    def name(self) -> str:
        """The file name without ".patch"."""
        return self.path.stem

    @cached_property
    def text(self) -> str:
        """The contents of the file, or "" if it is unreadable."""
        return _read_text(self.path)

    @cached_property
    def description(self) -> str:
        """The text before the first diff."""
        return _DIFF_START.split(self.text, maxsplit=1)[0]

    @cached_property
    def changed_lines(self) -> list[ChangedLine]:
        """The added and removed lines, including those of each patch file that this patch adds to the source tree."""
        outer_lines = list(_iter_changed_lines(self.text.splitlines()))
        nested_diff = [line.text for line in outer_lines if line.path.endswith(".patch") and not line.is_removed]
        direct_lines = [line for line in outer_lines if not line.path.endswith(".patch")]
        return [*direct_lines, *_iter_changed_lines(nested_diff)]


@dataclass
class PatchCatalog:
    """The patches by name, and for each release the names of the patches that its easyconfigs list."""

    patches: dict[str, Patch] = field(default_factory=dict)
    patch_names_by_release: dict[Release, set[str]] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def load(cls, robot_path: Iterable[Path]) -> PatchCatalog:
        """Return the catalog of the directories in `robot_path`. Of two patches with one name, the first is used."""
        catalog = cls()
        for path in _iter_tensorflow_files(robot_path):
            if path.suffix == ".patch":
                catalog.patches.setdefault(path.stem, Patch(path))
            elif path.suffix == ".eb" and (names := _PATCH_REFERENCE.findall(_read_text(path))):
                version = path.stem.split("-")[1]
                expanded_names = (name.replace("%(version)s", version) for name in names)
                catalog.patch_names_by_release[get_release(path.stem)].update(expanded_names)
        return catalog

    def is_for_release(self, patch_name: str, release: Release) -> bool:
        """Return whether the patch `patch_name` was written for `release`, or an easyconfig of `release` lists it."""
        return get_release(patch_name) == release or patch_name in self.patch_names_by_release.get(release, ())

    def is_obsolete(self, patch_name: str, release: Release) -> bool:
        """Return whether EasyBuild had stopped applying any version of the patch `patch_name` by `release`."""
        latest_release = max((other for other in self.patch_names_by_release if other <= release), default=())
        if latest_release <= get_release(patch_name):
            return False
        listed_topics = {
            get_topic(name)
            for other, names in self.patch_names_by_release.items()
            if other >= latest_release
            for name in names
        }
        return get_topic(patch_name) not in listed_topics

    def rank_by_release(self, patch_name: str, release: Release) -> tuple[int, ...]:
        """Return a sort key that is greater the better the patch `patch_name` suits `release`.

        The order is: written for `release`, listed by its easyconfigs, the newest of the older patches, the oldest of
        the newer ones. If `release` is unknown, the newest patch has the greatest key.
        """
        patch_release = get_release(patch_name)
        if release and self.is_for_release(patch_name, release):
            return (3 if patch_release == release else 2, *patch_release)
        if not release or patch_release < release:
            return (1, *patch_release)
        return (0, *(-number for number in patch_release))


def get_release(name: str) -> Release:
    """Return the release of `name`, which is a version or the name of a patch or an easyconfig."""
    return parse_version(name.removeprefix("TensorFlow-"))[:2]


def get_topic(patch_name: str) -> str:
    """Return `patch_name` without its leading "TensorFlow-" and version. The ports of a patch share a topic."""
    return re.sub(r"^(?:TensorFlow-)?[\d.]+[_-]", "", patch_name)


def describe_release_mismatch(patch_name: str, release: Release, catalog: PatchCatalog) -> str:
    """Return a sentence, with a leading space, if `catalog` does not show that `patch_name` suits `release`."""
    if not release or catalog.is_for_release(patch_name, release):
        return ""
    major_minor = ".".join(map(str, get_release(patch_name)))
    return f" It was written for TensorFlow {major_minor}, and may need to be ported."


def _iter_tensorflow_files(robot_path: Iterable[Path]) -> Iterator[Path]:
    """Yield the files named TensorFlow-VERSION* in the `SUBDIRECTORIES` of each directory in `robot_path`."""
    for directory in robot_path:
        for subdirectory in SUBDIRECTORIES:
            yield from sorted((directory / subdirectory).glob("TensorFlow-[0-9]*"))


def _read_text(path: Path) -> str:
    """Return the contents of `path`, or "" if it is unreadable: that must not prevent a diagnosis."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _iter_changed_lines(diff_lines: list[str]) -> Iterator[ChangedLine]:
    """Yield the lines that the unified diff `diff_lines` adds or removes."""
    path = ""
    line_number = 0
    for line in diff_lines:
        if header := re.match(r"\+\+\+ (?:[ab]/)?(\S+)", line):
            path = header[1]
        elif hunk_header := _HUNK_HEADER.match(line):
            line_number = int(hunk_header[1])
        elif path and not line.startswith("--- "):
            if line.startswith(("+", "-")):
                yield ChangedLine(path=path, line_number=line_number, text=line[1:], is_removed=line[0] == "-")
            if not line.startswith("+"):
                line_number += 1
