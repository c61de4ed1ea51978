"""The state that the comparisons of one upgrade share, and their findings."""

import ast
from dataclasses import dataclass, field

from ebtf.core.source import SourceTree
from ebtf.easybuild.upgrading import EasyBuildSession, EasyconfigValues
from ebtf.upgrade.draft import Draft
from ebtf.util.serialization import json_keys


@json_keys(topic="topic", subject="subject", status="status", message="message", action="action")
@dataclass(frozen=True)
class UpgradeFinding:
    """The result of comparing `subject`, such as a patch or a dependency, with the new release."""

    topic: str
    subject: str
    status: str
    message: str
    action: str  # "none", "changed" (the draft has the change) or "decide" (the draft has a marker)


@dataclass(kw_only=True)
class UpgradeContext:
    """An easyconfig, its draft for another release, and the source trees of both releases."""

    easybuild: EasyBuildSession
    old_values: EasyconfigValues
    values: EasyconfigValues  # of `draft`, as of the last call of `evaluate_draft`
    draft: Draft
    source: SourceTree  # a private tree of the new release, to which the patches are applied
    unpatched_source: SourceTree  # of the new release; it may have only the files that the comparisons read
    source_paths: list[str]  # the relative paths of all files of the new release
    old_source: SourceTree | None  # not patched
    findings: list[UpgradeFinding] = field(default_factory=list)

    @property
    def release_name(self) -> str:
        """The name and version of the new release, for messages."""
        return f"TensorFlow {self.values.version}"

    def evaluate_draft(self) -> None:
        """Update `values` after an edit of `draft`."""
        self.values = self.easybuild.evaluate_text(self.draft.text)

    def add_note(self, topic: str, subject: str, status: str, message: str) -> None:
        """Record a finding that requires no change."""
        self.findings.append(UpgradeFinding(topic, subject, status, message, "none"))

    def add_change(self, topic: str, subject: str, status: str, message: str) -> None:
        """Record a finding for which the caller has edited `draft`."""
        self.findings.append(UpgradeFinding(topic, subject, status, message, "changed"))

    def add_decision(self, topic: str, subject: str, status: str, message: str, node: ast.expr | None = None) -> None:
        """Record a finding that a person must resolve, and mark it above `node`, or at the top of `draft`."""
        self.findings.append(UpgradeFinding(topic, subject, status, message, "decide"))
        self.draft.add_marker(node, f"{subject}: {message}")
