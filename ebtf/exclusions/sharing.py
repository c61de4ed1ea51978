"""Import entries from another site, and export a site's entries for the shipped files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ebtf.core.errors import EbtfError
from ebtf.core.versions import get_range_bounds, is_in_ranges
from ebtf.exclusions import store
from ebtf.exclusions.conditions import DEVICES
from ebtf.exclusions.entry import ARCHITECTURE_ALIASES, COMMON_ARCHITECTURE, Entry
from ebtf.exclusions.policy import Policy
from ebtf.util import logs

# An absolute path, but not a label or part of a URL. The group is its last component.
_PATH = re.compile(r"(?:file://|(?<![\w/:.])~?)(?:/[^\s/'\"`(),;:]+)+/([^\s/'\"`(),;:]*)")
_SYSTEM_DIRECTORIES = ("/dev/shm/", "/etc/", "/proc/", "/sys/", "/usr/", "/var/lock/")


def read_exclusion_file(path: Path, arch: str | None) -> list[Entry]:
    """Return the entries in the file `path`. If `arch` is None, the file name must identify the architecture."""
    if not path.is_file():
        raise EbtfError(f"File {path} does not exist.")
    stem = path.stem.lower()
    architectures = {
        ARCHITECTURE_ALIASES[alias]
        for alias in ARCHITECTURE_ALIASES
        if re.search(rf"(?<![a-z\d]){alias}(?![a-z\d])", stem)
    }
    if not arch and len(architectures) != 1:
        raise EbtfError(
            f"The name of {path} does not identify one architecture. Pass --arch, or --arch common for all."
        )
    return store.parse_entries(store.read_text(path), path, arch or architectures.pop())


def find_conflicting_skips(skip: Entry, existing_entries: Sequence[Entry]) -> dict[str, Entry]:
    """Return the targets of the new entry `skip` that a "fail" or "flaky" one of `existing_entries` lets run."""
    conflicts = {}
    for other in existing_entries:
        shares_architecture = COMMON_ARCHITECTURE in (skip.arch, other.arch) or skip.arch == other.arch
        if skip.expect == "skip" and other.expect in ("fail", "flaky") and shares_architecture:
            for version in _find_common_versions(skip, other):
                policy = Policy([other], other.arch, {"tensorflow": version} if version else {})
                for target in skip.targets:
                    if any(policy.get_matching_entries(target, device) for device in DEVICES):
                        conflicts[target] = other
    return conflicts


def sanitize_for_export(entry: Entry) -> tuple[Entry, list[str]]:
    """Return `entry` without the site's paths, and the fields that a shipped entry also needs."""

    def shorten_path(path: re.Match[str]) -> str:
        return path[0] if path[0].startswith(_SYSTEM_DIRECTORIES) else f".../{path[1]}"

    link = logs.sanitize_text(entry.link) if entry.link.startswith(("https://", "http://")) else ""
    exported_entry = replace(
        entry, reason=_PATH.sub(shorten_path, logs.sanitize_text(entry.reason)), link=link, origin=""
    )
    missing_fields = []
    if not link:
        missing_fields.append("a public link")
    if "tensorflow" not in entry.when:
        missing_fields.append("when.tensorflow")
    return exported_entry, missing_fields


def _find_common_versions(first: Entry, second: Entry) -> list[str]:
    """Return sample versions to which `first` and `second` both apply, or [""] if neither has a version range."""
    ranges = [entry.when["tensorflow"] for entry in (first, second) if "tensorflow" in entry.when]
    if not ranges:
        return [""]
    bounds = {bound for texts in ranges for text in texts for bound in get_range_bounds(text)}
    candidates = set()
    for bound in bounds:
        next_version = (*bound[:-1], bound[-1] + 1)
        for version in (bound, next_version, (0,)):
            candidates.add(".".join(map(str, version)))
    return [version for version in candidates if all(is_in_ranges(texts, version) for texts in ranges)]
