"""Split an EasyBuild or Bazel log into sections, in one pass and with bounded memory.

A section starts at an EasyBuild log record that is relevant to a failure, and ends at the next record.
"""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from ebtf.core.errors import EbtfError
from ebtf.diagnose.context import DiagnosisContext
from ebtf.util import logs

MAX_ERROR_OUTPUT_BYTES = 1 << 20  # Bazel prints at most this much of one action's output
TAIL_BYTES = 1 << 18
MAX_CONTEXT_SCAN_BYTES = 64 << 20  # EasyBuild logs the dependencies and patches long before this offset
MAX_ERROR_COLUMN = 200  # bytes of terminal escapes and timestamp that may precede "ERROR: " on its line


class SectionType(StrEnum):
    """The type of EasyBuild log record that starts a section. The values are group names in `_SECTION_START`."""

    EASYBUILD_ERROR = auto()
    FAILED_COMMAND = auto()
    FAILED_TEST = auto()
    COMMAND_OUTPUT = auto()
    COMMAND_START = auto()
    STEP_START = auto()
    LOG_END = auto()


_OPENERS_BY_MAGIC_NUMBER: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_RECORD_START = re.compile(rb"\n== \d{4}-\d\d-\d\d \S+ ")
_SECTION_START = re.compile(
    _RECORD_START.pattern + rb"\S+ (?:ERROR (?P<easybuild_error>EasyBuild (?:crashed|encountered) )"
    rb"|WARNING (?P<failed_command>.{0,300} FAILED \(exit code -?\d+(?P<output_above>, see output above)?"
    rb"|Tests on \w+ .*failed)"
    rb"|WARNING (?P<failed_test>Test \S+ failed with output)"
    rb"|INFO (?:(?P<command_output>Output of ')"
    rb"|(?P<command_start>[Rr]unning (?:cmd|[a-z ]*command))"
    rb"|(?P<step_start>Starting \w+ step|Collecting build stats)"
    rb"|(?P<log_end>Closing log for)))"
)
# "ERROR: " after a line ending, a terminal escape, a byte order mark or a timestamp.
# Bazel's final summary is not an error message.
_BAZEL_ERROR = re.compile(
    rb"ERROR: (?!(?:\x1b\[0m)?Build did NOT complete)(?:(?<![^\n\rmK\xbf]ERROR: )|(?<=\d\) ERROR: ))"
)
_RECORD_METADATA = re.compile(
    r"^== \S+ \S+ \S+ [A-Z]+ (?:EasyBuild \w+ (?:with )?an \w+ ?(?:\(at .*?\))?: )?| \(at easybuild/\S+ in \w+\)$"
    r"|^Callstack:$|^\t\S+:\d+ in \S+$",
    re.MULTILINE,
)


@dataclass(kw_only=True)
class LogSection:
    """The retained parts of one section: its start, the text around Bazel's first ERROR line, and its end."""

    first_line_number: int = 1
    line_count: int = 0
    head: bytes = b""
    before_error: bytes = b""
    error_output: bytes = b""  # starts with the first ERROR line after the last successful Bazel build
    error_line_number: int = 0
    tail: bytes = b""

    def append_data(self, data: bytes, line_count: int) -> None:
        """Append `data`, which has `line_count` lines, and retain only the parts that a diagnosis can use."""
        if len(self.head) < TAIL_BYTES:  # a record can arrive in several parts
            self.head += data
        self.line_count += line_count
        success_offset = data.rfind(b"Build completed successfully")
        if success_offset >= 0:  # errors before a successful build did not cause the failure
            self.error_output = self.tail = b""
            data = data[success_offset:]

        if self.error_output:
            if len(self.error_output) < MAX_ERROR_OUTPUT_BYTES:
                self.error_output += data
        elif (error_offset := _find_first_error(data)) >= 0:
            self.before_error = self.tail + data[:error_offset]
            self.error_output = data[error_offset:]
            self.error_line_number = self.end_line_number - self.error_output.count(b"\n")

        if len(data) >= TAIL_BYTES:
            self.tail = data
        else:
            line_start = self.tail.rfind(b"\n", 0, -TAIL_BYTES) + 1
            self.tail = self.tail[line_start:] + data

    @property
    def end_line_number(self) -> int:
        """The number of the line that follows the last complete line of the section."""
        return self.first_line_number + self.line_count

    @property
    def message(self) -> str:
        """The first line of the section, without EasyBuild's record metadata."""
        first_line = self.head.partition(b"\n")[0]
        return logs.format_single_line(strip_record_metadata(first_line))

    @property
    def is_failed_bazel_build(self) -> bool:
        """Whether the section is the output of a Bazel build that failed."""
        return b"Build did NOT complete" in self.tail


class LogParser:
    """An incremental parser that retains the latest section of each type and updates `context` from the log."""

    def __init__(self, context: DiagnosisContext) -> None:
        self.context = context
        self.leading_section = LogSection()  # the text before the first section: all of a plain Bazel log
        self.latest_sections: dict[SectionType, LogSection] = {}  # within the current EasyBuild step
        self._current_section: LogSection | None = self.leading_section
        self._line_number = 1
        self._context_bytes_scanned = 0

    def parse_block(self, block: bytes) -> None:
        """Distribute `block`, the next complete lines of the log, among the sections that it continues or starts."""
        # Records are matched with their preceding newline. Prepending one makes the offset of a match in
        # `search_text` equal to the offset of the record in `block`.
        search_text = b"\n" + block
        has_records = bool(_RECORD_START.search(search_text))
        if self._line_number == 1 or (has_records and self._context_bytes_scanned < MAX_CONTEXT_SCAN_BYTES):
            self._context_bytes_scanned += len(block)
            self.context.update_from_log(block.decode(errors="replace"))
        if not has_records:  # the fast path, for nearly all blocks of a long log
            self._append_data(block)
            return
        offset = 0
        for match in _SECTION_START.finditer(search_text):
            self._append_range(block, search_text, offset, match.start())
            self._start_section(match)
            offset = match.start()
        self._append_range(block, search_text, offset, len(block))

    def _append_range(self, block: bytes, search_text: bytes, start: int, stop: int) -> None:
        """Append `block[start:stop]` to the current section, which ends at the next record in `search_text`."""
        section = self._current_section
        if section and section is not self.leading_section:
            # A section that is still empty must not end at its own record.
            search_start = start if section.head else start + 1
            if next_record := _RECORD_START.search(search_text, search_start, stop + 1):
                self._append_data(block[start : next_record.start()])
                self._current_section = None
                start = next_record.start()
        self._append_data(block[start:stop])

    def _append_data(self, data: bytes) -> None:
        """Count the lines of `data`, and append it to the current section if there is one."""
        line_count = data.count(b"\n")
        self._line_number += line_count
        if self._current_section and data:
            self._current_section.append_data(data, line_count)

    def _start_section(self, match: re.Match[bytes]) -> None:
        """Start a section at `match`, a match of `_SECTION_START`, and store it in `latest_sections`."""
        section_type = SectionType(str(match.lastgroup))
        section = self._current_section = LogSection(first_line_number=self._line_number)
        if section_type is SectionType.STEP_START:
            self.latest_sections.clear()
        if section_type is SectionType.FAILED_TEST and section_type in self.latest_sections:
            return  # of several failed tests, the first is reported
        if match["output_above"]:  # EasyBuild 5.0 logs the output of a failed command in an earlier record
            section = self.latest_sections.get(SectionType.COMMAND_OUTPUT, section)
        self.latest_sections[section_type] = section


def parse_log(path: Path, context: DiagnosisContext) -> LogParser:
    """Parse the log at `path`, update `context` from it, and return the parser with its sections.

    Raises EbtfError if the log is corrupt or truncated.
    """
    parser = LogParser(context)
    for block in _iter_decompressed_blocks(path):
        parser.parse_block(block)
    return parser


def strip_record_metadata(data: bytes) -> str:
    """Return `data` as sanitized text, without EasyBuild's record headers and call stacks. Lines keep their index."""
    return _RECORD_METADATA.sub("", logs.truncate_lines(data))


def _iter_decompressed_blocks(path: Path) -> Iterator[bytes]:
    """Yield the contents of `path` in blocks of complete lines, decompressing gzip, bzip2 and xz."""
    with path.open("rb") as file:
        try:
            opener = _OPENERS_BY_MAGIC_NUMBER.get(file.peek(3)[:3])
            yield from logs.iter_blocks(opener(file) if opener else file)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            remedy = "Decompress the readable part with `zcat`, `bzcat` or `xzcat`, and run `ebtf diagnose` on that."
            raise EbtfError(f"Log file {path} is corrupt or truncated: {error}. {remedy}") from None


def _find_first_error(data: bytes) -> int:
    """Return the offset of the first line of `data` that starts with "ERROR: ", or -1.

    Terminal escapes and a timestamp at the start of the line are ignored.
    """
    for match in _BAZEL_ERROR.finditer(data):
        line_start = data.rfind(b"\n", 0, match.start()) + 1
        if match.start() - line_start >= MAX_ERROR_COLUMN:
            continue
        leading_text = logs.truncate_lines(data[line_start : match.start()])
        if re.fullmatch(r"(\([\d:]+\) )?", leading_text):
            return line_start
    return -1
