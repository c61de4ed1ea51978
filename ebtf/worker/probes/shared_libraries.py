"""Test whether the dynamic loader can open shared libraries."""

import ctypes
from typing import Dict, List, Optional


def open_libraries(names: List[str], fallbacks: Optional[Dict[str, str]] = None) -> List[str]:
    """Open each library in `names`, and return the loader's error message for each one that fails.

    `fallbacks` maps a name to another library that may be opened instead.
    """
    messages = []
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError as error:
            message = str(error)
            if message.startswith("libcuda.so"):  # only nodes with a GPU have the driver
                continue
            if fallbacks and name in fallbacks and not open_libraries([fallbacks[name]]):
                continue
            messages.append(message if name in message else f"{name}: {message}")
    return messages
