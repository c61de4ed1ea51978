"""Exclusions: which tests are skipped or may fail, under which conditions, and why."""

from ebtf.exclusions.edit import add_entries, remove_entries, render_entry
from ebtf.exclusions.entry import Entry
from ebtf.exclusions.policy import Policy, apply_current_exclusions

__all__ = ["Entry", "Policy", "add_entries", "apply_current_exclusions", "remove_entries", "render_entry"]
