"""Checks of an installed TensorFlow: its numerical results, and the contents of its shared libraries."""

from ebtf.verify.checks import verify_installation

__all__ = ["verify_installation"]
