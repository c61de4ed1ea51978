"""Reuse compiled objects from a resume directory or a disk cache, but only if all of their inputs are unchanged."""
