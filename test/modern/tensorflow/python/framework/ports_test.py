import unittest

import local_xla.xla.shapes
import xla.shapes
from tensorflow.python.framework import samples, test_util


class PortsTest(unittest.TestCase):
    def test_pip_package_from_bazel_imports(self):
        self.assertEqual(test_util.pick_port(), samples.PORT)

    def test_runfiles_library_is_not_importable(self):
        with self.assertRaises(ImportError):
            __import__("python.runfiles.runfiles")

    def test_module_imports_under_aliases(self):
        self.assertEqual(local_xla.xla.shapes.SCALAR, xla.shapes.SCALAR)


unittest.main()
