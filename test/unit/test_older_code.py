"""Code that was written for an older Python is read without a warning."""

from ebtf.exclusions.easyconfig import Easyconfig
from ebtf.suite.discovery.imports import imports_tensorflow_first

INVALID_ESCAPE_SOURCE = 'pattern = "\\["\n'


def test_parsing_test_file_with_invalid_escape_emits_no_warning(recwarn):
    assert imports_tensorflow_first(f"import tensorflow\n{INVALID_ESCAPE_SOURCE}".encode())
    assert not recwarn.list


def test_parsing_easyconfig_with_invalid_escape_emits_no_warning(tmp_path, recwarn):
    (tmp_path / "old.eb").write_text(INVALID_ESCAPE_SOURCE)
    Easyconfig(tmp_path / "old.eb")
    assert not recwarn.list
