"""Read the dependencies, symbols, stack flag and GPU code of an ELF shared library without loading it."""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

# A .nv_fatbin section is a sequence of containers. Each container has one entry per GPU architecture.
_CONTAINER_HEADER = struct.Struct("<I2xHQ")  # magic number, header size, payload size
_ENTRY_HEADER = struct.Struct("<H2xIQ12xI")  # entry type, header size, payload size, architecture
_CONTAINER_MAGIC = 0xBA55ED50
_CONTAINER_ALIGNMENT = 8
_MACHINE_CODE_ENTRY_TYPE = 2


@dataclass(kw_only=True)
class SharedLibrary:
    """The properties of one shared library that the audit uses."""

    path: Path
    has_executable_stack: bool
    needed_sonames: list[str]  # the DT_NEEDED entries
    run_paths: list[str]  # the directories in RUNPATH or RPATH
    defined_symbols: set[str]  # a subset of the symbols passed to read()
    capabilities: set[str]  # CUDA compute capabilities with machine code. PTX is ignored: every job must compile it.

    @classmethod
    def read(cls, path: Path, symbols: Iterable[str]) -> SharedLibrary:
        """Parse the library at `path`, and look up which of `symbols` it defines."""
        with path.open("rb") as stream:
            elf_file = ELFFile(stream)
            sections: dict[str, Any] = {section.name: section for section in elf_file.iter_sections()}
            dynamic_section = sections[".dynamic"]
            hash_table = sections.get(".gnu.hash") or sections[".hash"]  # a linear search would take minutes
            fatbin_section = sections.get(".nv_fatbin")
            return cls(
                path=path,
                has_executable_stack=_has_executable_stack(elf_file),
                needed_sonames=[tag.needed for tag in dynamic_section.iter_tags("DT_NEEDED")],
                run_paths=_read_run_paths(dynamic_section, path.parent),
                defined_symbols={name for name in symbols if _is_symbol_defined(hash_table, name)},
                capabilities=_read_capabilities(stream, fatbin_section) if fatbin_section else set(),
            )


def _has_executable_stack(elf_file: ELFFile) -> bool:
    """Return whether loading `elf_file` makes the stack executable. On x86-64, that is the default."""
    for segment in elf_file.iter_segments("PT_GNU_STACK"):
        return bool(segment["p_flags"] & P_FLAGS.PF_X)
    return bool(elf_file["e_machine"] == "EM_X86_64")


def _is_symbol_defined(hash_table: Any, name: str) -> bool:
    symbol = hash_table.get_symbol(name)
    return bool(symbol) and symbol["st_shndx"] != "SHN_UNDEF"


def _read_run_paths(dynamic_section: Any, origin: Path) -> list[str]:
    """Return the directories in the RUNPATH or RPATH of `dynamic_section`, with $ORIGIN replaced by `origin`."""
    directories: list[str] = []
    for tag in dynamic_section.iter_tags():
        search_path = getattr(tag, "runpath", "") or getattr(tag, "rpath", "")
        directories += filter(None, search_path.split(":"))
    return [re.sub(r"\$\{?ORIGIN\}?", lambda _: str(origin), directory) for directory in directories]


def _read_capabilities(stream: BinaryIO, fatbin_section: Any) -> set[str]:
    """Return the compute capabilities that have machine code in `fatbin_section` of the ELF file `stream`."""

    def read_header(header: struct.Struct, offset: int) -> tuple[int, ...]:
        stream.seek(offset)
        return header.unpack(stream.read(header.size))

    capabilities = set()
    container_offset = fatbin_section["sh_offset"]
    section_end = container_offset + fatbin_section["sh_size"]
    while container_offset + _CONTAINER_HEADER.size <= section_end:
        magic, header_size, payload_size = read_header(_CONTAINER_HEADER, container_offset)
        if magic != _CONTAINER_MAGIC:
            container_offset += _CONTAINER_ALIGNMENT  # skip padding
            continue
        entry_offset = container_offset + header_size
        container_end = container_offset + max(header_size + payload_size, _CONTAINER_HEADER.size)
        while entry_offset < container_end:
            entry_type, header_size, payload_size, architecture = read_header(_ENTRY_HEADER, entry_offset)
            if entry_type == _MACHINE_CODE_ENTRY_TYPE:
                major, minor = divmod(architecture, 10)
                capabilities.add(f"{major}.{minor}")
            entry_offset += max(header_size + payload_size, _ENTRY_HEADER.size)
        container_offset = container_end
    return capabilities
