"""EasyBuild hooks that give unchanged TensorFlow easyconfigs this plugin's easyblocks.

Usage: eb --hooks "$(ebtf hooks)" ANY.eb

A site with hooks of its own calls `ebtf.hooks.parse_hook(ec)` from its `parse_hook`.
"""

from ebtf.easybuild.hook import parse_hook

__all__ = ["parse_hook"]
