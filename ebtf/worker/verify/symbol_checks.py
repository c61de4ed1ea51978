"""Audit the symbols that TensorFlow exports from its bundled libraries.

Official wheels export them too, so an export is only reported. It is a defect if the dynamic loader has mixed two
copies of a library: the other copy then passes its private structures to TensorFlow's functions, and its users crash.
"""

import ctypes
import os
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from ebtf.worker.errors import CheckFailedError
from ebtf.worker.memory_maps import list_library_mappings, list_loaded_libraries


class BundledLibrary(NamedTuple):
    """A library whose exports from TensorFlow are known to crash other packages."""

    description: str
    marker_symbol: str
    symbol_prefixes: Tuple[str, ...]
    filename_prefix: str  # of a separate copy


BUNDLED_LIBRARIES = (
    BundledLibrary("zstd (ZSTD_*)", "ZSTD_freeDDict", ("ZSTD_",), "libzstd"),
    BundledLibrary("LLVM (llvm::*)", "_ZN4llvm4errsEv", ("_ZN4llvm", "_ZNK4llvm"), "libLLVM"),
)


class _AddressInfo(ctypes.Structure):
    """The Dl_info structure of dladdr()."""

    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base_address", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("symbol_address", ctypes.c_void_p),
    )


def check_exported_symbols(location: str) -> Dict[str, Any]:
    """Report the bundled libraries that the TensorFlow in the directory `location` exports. It must be imported.

    Raises CheckFailedError if only a part of the process uses TensorFlow's copy of such a library.
    """
    package_directories = tuple(os.path.join(location, name, "") for name in ("tensorflow", "tensorflow_core"))
    tensorflow_paths = [path for path in list_loaded_libraries() if path.startswith(package_directories)]
    descriptions = []
    for library in BUNDLED_LIBRARIES:
        exporting_paths = [path for path in tensorflow_paths if _find_definition(library.marker_symbol, path) == path]
        if not exporting_paths:
            continue
        # In the global scope, TensorFlow's copy replaces the other one for every caller.
        is_global = _find_definition(library.marker_symbol, None) in exporting_paths
        if not is_global:
            _require_separate_copies(library, exporting_paths)
        descriptions.append(library.description + (" globally" if is_global else ""))
    if not descriptions:
        return {}
    return {
        "message": (
            f"TensorFlow exports the symbols of {' and '.join(descriptions)}. "
            "If a package with another copy crashes, import it before TensorFlow."
        )
    }


def _resolve_address(address: int) -> Tuple[str, str]:
    """Return the path of the library that contains `address`, and the symbol that starts there, or ""."""
    info = _AddressInfo()
    ctypes.CDLL("libdl.so.2").dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    symbol = info.symbol if info.symbol_address == address else b""
    return os.path.realpath(os.fsdecode(info.path or b"")), os.fsdecode(symbol)


def _find_definition(symbol: str, library_path: Optional[str]) -> Optional[str]:
    """Return the library that defines `symbol` in the scope of `library_path`, or in the global scope if it is None."""
    try:
        function = getattr(ctypes.CDLL(library_path, mode=os.RTLD_NOLOAD), symbol)
    except (AttributeError, OSError):
        return None
    return _resolve_address(ctypes.cast(function, ctypes.c_void_p).value or 0)[0]


def _require_separate_copies(library: BundledLibrary, exporting_paths: List[str]) -> None:
    """Raise CheckFailedError if a relocation of another loaded copy of `library` points into `exporting_paths`."""
    mappings = list_library_mappings()
    code_ranges = [
        range(mapping.start_address, mapping.end_address)
        for mapping in mappings
        if mapping.path in exporting_paths and "x" in mapping.permissions
    ]
    for mapping in mappings:
        filename = os.path.basename(mapping.path)
        if not filename.startswith(library.filename_prefix) or not mapping.permissions.startswith(("r--", "rw-")):
            continue
        segment = ctypes.string_at(mapping.start_address, mapping.end_address - mapping.start_address)
        for address in sorted(set(memoryview(segment).cast("P"))):
            if any(address in code_range for code_range in code_ranges):
                defining_path, symbol = _resolve_address(address)
                if symbol.startswith(library.symbol_prefixes):
                    raise CheckFailedError(
                        f"{os.path.basename(defining_path)} exports {library.description}, and {mapping.path} calls "
                        f"its {symbol}, so a package that uses {filename} after TensorFlow's import can crash. "
                        f"Rebuild the dependency that links {filename} without it, or hide these symbols in "
                        "tensorflow/tf_framework_version_script.lds, and rebuild"
                    )
