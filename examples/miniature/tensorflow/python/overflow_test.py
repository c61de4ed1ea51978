"""One case always fails, to show an exclusion at work."""

import unittest

from tensorflow.python import math_ops


class OverflowTest(unittest.TestCase):
    def test_largest_integer(self):
        self.assertEqual(math_ops.add(2**31 - 2, 1), 2**31 - 1)

    def test_refuses_large_arguments(self):
        with self.assertRaises(OverflowError):
            math_ops.add(2**40, 1)


unittest.main()
