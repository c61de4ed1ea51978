"""Upstream's sanity check imports this module."""
