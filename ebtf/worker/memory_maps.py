"""The shared libraries that this process has loaded."""

from typing import List, NamedTuple


class MemoryMapping(NamedTuple):
    """One mapped segment of a shared library."""

    path: str
    start_address: int
    end_address: int
    permissions: str  # such as "r-xp"


def list_library_mappings() -> List[MemoryMapping]:
    """Return the mapped segments of all loaded shared libraries."""
    mappings = []
    with open("/proc/self/maps") as memory_maps:
        for line in memory_maps:
            columns = line.rstrip("\n").split(None, 5)
            if ".so" in columns[-1]:
                start_address, end_address = (int(text, 16) for text in columns[0].split("-"))
                mappings.append(MemoryMapping(columns[-1], start_address, end_address, columns[1]))
    return mappings


def list_loaded_libraries() -> List[str]:
    """Return the sorted paths of the loaded shared libraries."""
    return sorted({mapping.path for mapping in list_library_mappings()})
