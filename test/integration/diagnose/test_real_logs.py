"""`read_error_line` finds the error in the output of a real TensorFlow test."""

import signal

import pytest
from support import get_tool_path, run_offline

from ebtf.util import logs

TEST_SCRIPT = """
import tensorflow as tf

class ExampleTest(tf.test.TestCase):
    def test_example(self):
        {statement}

tf.test.main()
"""


@pytest.mark.parametrize(
    ("statement", "expected_exit_code", "expected_start"),
    [
        ("self.assertAllClose([1.0], [2.0])", 1, "AssertionError: Not equal to tolerance rtol=1e-06"),
        ("tf.raw_ops.Abort(error_msg='on purpose')", -signal.SIGABRT, "Abort_op intentional failure; on purpose"),
    ],
    ids=["assertion", "abort"],
)
def test_error_line_is_found_in_tensorflow_output(tmp_path, statement, expected_exit_code, expected_start):
    (tmp_path / "example_test.py").write_text(TEST_SCRIPT.format(statement=statement))
    result = run_offline(get_tool_path("tensorflow-2.4/bin/python"), "example_test.py", cwd=tmp_path)
    assert result.returncode == expected_exit_code
    (tmp_path / "log").write_text(result.stdout + result.stderr)
    assert logs.read_error_line(tmp_path / "log").startswith(expected_start)
