import unittest

from tensorflow.python import math_ops, test_data


class AddTest(unittest.TestCase):
    def test_known_sums(self):
        for a, b, total in test_data.SUMS:
            self.assertEqual(math_ops.add(a, b), total)


unittest.main()
