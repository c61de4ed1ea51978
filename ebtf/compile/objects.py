"""Count the object files that a build has compiled, and those that it will compile in total.

Bazel's own total is unusable, because it grows during the build: after 800 actions of TensorFlow 2.4.0 it is still
below 1,000.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from ebtf.bazel.query import format_target_set
from ebtf.suite.runner.device import BuildTree


def list_compile_actions(tree: BuildTree, targets: Sequence[str], log_file: Path) -> list[tuple[str, str]]:
    """Return the description and the target of each C and C++ compile action that `targets` in `tree` depend on.

    The list is empty if the query fails.
    """
    expression = f'mnemonic("CppCompile", deps({format_target_set(targets)}))'
    return tree.bazel.list_actions(expression, tree.options, log_file)


def count_object_files(bazel_root: Path) -> int:
    """Return the number of object files that compile actions have written below the output root `bazel_root`."""
    object_count = 0
    for output_directory in bazel_root.glob("*/execroot/*/bazel-out"):
        for parent, directory_names, file_names in os.walk(output_directory):
            directory_names[:] = [name for name in directory_names if not name.endswith(".runfiles")]
            if "/_objs/" in parent:
                object_count += sum(name.endswith(".o") for name in file_names)
    return object_count
