"""The counts behind the progress line's estimate, with real Bazel."""

import os
import shutil

import pytest
import support

from ebtf.bazel import client, flags
from ebtf.compile import objects
from ebtf.suite.runner.device import BuildTree


@pytest.mark.parametrize(("tool_name", "major_version"), [("bazel-4-warm", 4), ("bazel-7", 7)])
def test_compile_action_count_equals_object_count_after_build(tmp_path, tool_name, major_version):
    workspace = shutil.copytree(support.REPO / "examples/miniature", tmp_path / "workspace")
    (workspace / "a").mkdir()
    for name in "bcd":
        (workspace / f"a/{name}.cc").write_text(f"int {name};")
    (workspace / "a/BUILD").write_text(
        'cc_library(name = "b", srcs = ["b.cc"])\ncc_library(name = "unused", srcs = ["d.cc"])\n'
        'cc_binary(name = "a.so", srcs = ["c.cc"], deps = [":b"], linkshared = True)\n'
        'cc_test(name = "test", srcs = ["test.cc"], deps = [":b"])\n'
    )
    (workspace / "a/test.cc").write_text("int main() {}")
    executable = str(support.get_tool_path(f"{tool_name}/bin/bazel"))
    bazel = client.Bazel(
        workspace, tmp_path / "root", dict(os.environ), executable=executable, shell_prefix=support.OFFLINE
    )
    bazel.startup_options = ["--batch"]
    tree = BuildTree(bazel, ["--force_pic", "--subcommands", *flags.get_workspace_options(major_version)])
    log_file = tmp_path / "log"

    targets = ["//a:a.so", *["//a:test"] * 15_000]  # more than 128 KiB
    assert len(objects.list_compile_actions(tree, targets, log_file)) == 3, log_file.read_text()
    assert objects.count_object_files(bazel.output_user_root) == 0
    assert bazel.build_targets(tree.options, targets[:2], log_file)
    assert objects.count_object_files(bazel.output_user_root) == 3
