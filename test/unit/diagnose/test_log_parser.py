"""The sections of a log do not depend on where its blocks end."""

from ebtf.diagnose.context import DiagnosisContext
from ebtf.diagnose.log_parser import LogParser, SectionType


def test_head_contains_record_that_spans_two_blocks():
    blocks = [b"== 2025-01-08 09:52:11,403 build_log.py:233 ERROR EasyBuild encountered an error: first\n", b"second\n"]
    parser = LogParser(DiagnosisContext())
    for block in blocks:
        parser.parse_block(block)
    assert parser.latest_sections[SectionType.EASYBUILD_ERROR].head == b"".join(blocks)
