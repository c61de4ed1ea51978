"""Preflight checks, which reject a build that cannot succeed before anything is compiled."""
