import os
import shutil

import pytest

from ebtf.core.errors import EbtfError
from ebtf.upgrade.archive import extract_metadata

PATHS = ["configure.py", "tensorflow/core/BUILD", "tensorflow/core/patched.cc", "tensorflow/core/other.cc"]


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "source/tensorflow/core").mkdir(parents=True)
    for path in PATHS:
        (tmp_path / "source" / path).write_bytes(os.urandom(20_000))
    return tmp_path / "source"


def test_extract_metadata_lists_all_files_and_extracts_required_ones(source_directory, tmp_path):
    archive = shutil.make_archive(source_directory, "gztar", tmp_path, "source")
    paths = extract_metadata(archive, tmp_path / "tree", {"tensorflow/core/patched.cc"}, with_build_files=True)
    assert sorted(paths) == sorted(PATHS)
    assert [path for path in PATHS if (tmp_path / "tree" / path).exists()] == PATHS[:3]


def test_extract_metadata_from_zip_returns_none(source_directory, tmp_path):
    archive = shutil.make_archive(source_directory, "zip", tmp_path, "source")
    assert extract_metadata(archive, tmp_path / "tree", (), with_build_files=True) is None


def test_extract_metadata_from_truncated_archive_raises_error(source_directory, tmp_path):
    archive = shutil.make_archive(source_directory, "gztar", tmp_path, "source")
    os.truncate(archive, 50_000)
    with pytest.raises(EbtfError, match="Cannot extract"):
        extract_metadata(archive, tmp_path / "tree", (), with_build_files=True)
