import ctypes
import unittest


class ErrorsTest(unittest.TestCase):
    def test_compiled_helper_loads(self):
        self.assertEqual(ctypes.CDLL("tensorflow/python/framework/_helper.so").error_code(), 3)


unittest.main()
