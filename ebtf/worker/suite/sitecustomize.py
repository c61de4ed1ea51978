"""Make a Python test in the build tree maintain Bazel's TEST_PREMATURE_EXIT_FILE, as GoogleTest and launch.py do.

Python imports this module at startup. It is also valid Python 2.7, because all tests of such builds run in the tree.
"""

import atexit
import os
import sys

# ebtf.bazel.evidence searches the test log for this line.
NO_UNITTEST_MESSAGE = b"\nebtf: the program ran to completion and did not import unittest\n"


def is_wrapper_process():  # type: () -> bool
    """Return whether this process has $TEST_BINARY on its command line: it is Bazel's stub or a --run_under wrapper."""
    test_binary = os.environ.get("TEST_BINARY", "")
    with open("/proc/self/cmdline", "rb") as stream:
        arguments = stream.read().decode("utf-8", "replace").split("\0")
    return any(("/" + argument).endswith("/" + test_binary) for argument in arguments[1:])


def has_uncaught_exception():  # type: () -> bool
    """Return whether an exception terminated the main module. C extensions also set sys.last_traceback."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None:
        return False
    frame = traceback.tb_frame
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")


def record_completion(marker_path, pid):  # type: (str, int) -> None
    """Delete `marker_path` if this is process `pid`, not a forked child, and no exception terminated it."""
    if os.getpid() != pid or has_uncaught_exception():
        return
    os.remove(marker_path)
    if "unittest" not in sys.modules:
        os.write(2, NO_UNITTEST_MESSAGE)


def watch_process():  # type: () -> None
    """Create the marker file if this process is the test, and register its deletion at exit."""
    marker_path = os.environ.get("TEST_PREMATURE_EXIT_FILE")
    pid_variable = "EBTF_MARKER_OF_%d" % os.getpid()  # survives an exec of the test process
    if marker_path and not os.path.exists(marker_path) and not is_wrapper_process():
        # Child processes must not inherit the original variable: they would delete the file.
        os.environ[pid_variable] = os.environ.pop("TEST_PREMATURE_EXIT_FILE")
        open(marker_path, "w").close()
    if pid_variable in os.environ:
        atexit.register(record_completion, os.environ[pid_variable], os.getpid())


def import_shadowed_module():  # type: () -> None
    """Import the next sitecustomize on sys.path. EasyBuild's Python has one, which implements EBPYTHONPREFIXES."""
    own_directory = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != os.path.abspath(own_directory)]
    own_module = sys.modules.pop("sitecustomize")
    sys.modules["ebtf_sitecustomize"] = own_module  # Python 2 clears the globals of an unreferenced module
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = own_module


watch_process()
import_shadowed_module()
