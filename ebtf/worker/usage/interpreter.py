"""Describe the tested Python, without importing TensorFlow."""

import os
import platform
import site
import sys
import sysconfig
from typing import Any, Dict


def describe_interpreter() -> Dict[str, Any]:
    """Return the module search path without the standard library, the user's directories in it, and the markers."""
    standard_library = os.path.realpath(os.path.dirname(os.__file__))
    excluded_paths = (standard_library, os.path.join(standard_library, "lib-dynload"))
    search_path = [path for path in map(os.path.realpath, filter(None, sys.path)) if path not in excluded_paths]
    is_virtual_environment = sys.prefix != sys.base_prefix or hasattr(sys, "real_prefix")
    user_directories = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    if is_virtual_environment:
        user_directories += [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    return {
        "search_path": search_path,
        "user_directories": [os.path.realpath(directory) for directory in user_directories],
        "is_virtual_environment": is_virtual_environment,
        "legacy_keras_setting": os.environ.get("TF_USE_LEGACY_KERAS", ""),  # a wrapper or a .pth file may set it
        # The markers that depend on the interpreter. The others are the same on the host side.
        "markers": {
            "python_version": "%d.%d" % sys.version_info[:2],
            "python_full_version": platform.python_version(),
            "implementation_version": platform.python_version(),
            "platform_machine": platform.machine(),
        },
    }
