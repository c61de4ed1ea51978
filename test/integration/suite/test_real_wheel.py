"""`ebtf test --source` against real TensorFlow wheels, with tests that are added to the miniature's source tree."""

import fakes
import pytest
import support
from sites import Site

from ebtf.core.records import Status

TEST_TEMPLATE = """
import os
import numpy as np
import tensorflow as tf
from tensorflow.python import test_data

class RealTest(tf.test.TestCase):
    def test_sums(self):
        for a, b, total in test_data.SUMS:
            self.assertEqual(total, self.evaluate(tf.add(a, b)))

    def test_threaded_op(self):
        self.assertAllClose(np.full((300, 300), 300), tf.matmul(tf.ones((300, 300)), tf.ones((300, 300))))

    def test_temporary_directory(self):
        self.assertStartsWith(self.create_tempdir().full_path, os.environ["TEST_TMPDIR"])

    def test_sqrt(self):
        self.assertAllClose([1.0], tf.sqrt([SQRT_INPUT]))

if __name__ == "__main__":
    tf.test.main()
"""


@pytest.mark.parametrize(("wheel", "fork_option"), [("tensorflow-2.4", "--fork"), ("tensorflow-newest", "--no-fork")])
def test_source_tree_tests_run_against_real_wheel(tmp_path, wheel, fork_option):
    site = Site(tmp_path)
    python = support.get_tool_path(f"{wheel}/bin/python")
    version_code = "from importlib import metadata; print(metadata.version('tensorflow-cpu'))"
    version = support.run_offline(python, "-c", version_code).stdout.strip()
    (site.source_directory / "tensorflow/tools/pip_package/setup.py").write_text(f"_VERSION = '{version}'")
    site.add_test("passing_test", TEST_TEMPLATE.replace("SQRT_INPUT", "1.0"), shard_count=3, deps=[":test_data"])
    site.add_test("failing_test", TEST_TEMPLATE.replace("SQRT_INPUT", "1.1"), deps=[":test_data"])
    test_labels = ["//tensorflow/python:passing_test", "//tensorflow/python:failing_test"]
    bazel = support.get_tool_path("bazel-4-warm/bin/bazel")
    options = ["--source", site.source_directory, "--python", python, "--bazel", bazel, fork_option]

    result = site.run_ebtf("test", *test_labels, *options, "--output", "run")
    assert result.returncode == 1, result.stderr
    records = fakes.load_results_by_name(tmp_path / "run")
    statuses = {name: record.status for name, record in records.items()}
    assert statuses == {"passing_test": Status.PASSED, "failing_test": Status.FAILED}
    assert sum(case.status is Status.PASSED for case in records["passing_test"].cases) == 4
    assert [case.name for case in records["failing_test"].failed_cases] == ["RealTest.test_sqrt"]
    assert not list(site.source_directory.glob("bazel-*"))
