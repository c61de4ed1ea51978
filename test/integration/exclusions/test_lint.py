"""`ebtf exclusions lint --source`, with a real Bazel."""

import os

from support import get_tool_path, run_ebtf

LABEL = "//tensorflow/python:a_test"


def test_lint_suggests_new_label_of_moved_test(tmp_path):
    files = {
        "WORKSPACE": "",
        "configure.py": "",
        "tensorflow/tf_version.bzl": 'TF_VERSION = "2.21.0"',
        "tensorflow/ops/rules.bzl": "def _nothing(ctx):\n    pass\nour_test = rule(_nothing, test = True)",
        "tensorflow/ops/BUILD": 'load(":rules.bzl", "our_test")\nour_test(name = "a_test_cpu")',
    }
    for name, text in files.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(text + "\n")
    entry = f'[[test]]\ntargets = ["{LABEL}", "//tensorflow/ops:a_test"]\nreason = "Because."'
    (tmp_path / "common.toml").write_text(f"format = 1\n{entry}\n")
    path = f"{get_tool_path('bazel-4-warm/bin/bazel').parent}:{os.environ['PATH']}"
    result = run_ebtf(
        "exclusions", "lint", "--source", tmp_path / "tree", env={"PATH": path, "EBTF_EXCLUSIONS": tmp_path}
    )
    assert result.returncode == 1, result.stderr
    assert f"{LABEL} matches no test of TensorFlow 2.21.0. It may now be //tensorflow/ops:a_test_cpu" in result.stdout
    assert "Problems: 1." in result.stdout
