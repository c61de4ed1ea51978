"""Sphinx's settings for the manual: sphinx-build docs build/manual"""

import argparse
import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1])]

from ebtf import __version__, cli

project = "easybuild-tensorflow"
release = __version__
extensions = ["sphinxarg.ext"]
default_role = "literal"  # which is what backticks mean in the commands' help
highlight_language = "console"
smartquotes = False  # it would turn an option's two hyphens into a dash
html_show_copyright = False


def parser() -> argparse.ArgumentParser:
    """Return the parser from which the reference of commands is made."""
    return cli.create_parsers()[0]
