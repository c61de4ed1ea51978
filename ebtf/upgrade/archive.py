"""Extract only the files that the comparisons read. Creating all 30,000 takes minutes on a shared file system."""

import re
import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path

from ebtf.core.errors import EbtfError

# Top-level files, Starlark, the wheel's scripts, the BUILD files of system libraries, and the stubs of CUDA's API.
_METADATA_PATH = re.compile(
    r"[^/]+|.*\.bzl|tensorflow/tools/pip_package/.*|third_party/.*(systemlibs/.*|\.BUILD|BUILD\..*)|.*/cuda/[^/]+\.inc"
)
_BUILD_FILE_PATH = re.compile(r"tensorflow/(.*/)?BUILD(\.bazel)?")


def extract_metadata(
    archive: Path, directory: Path, extra_paths: Collection[str], with_build_files: bool
) -> list[str] | None:
    """Extract the metadata files and `extra_paths` of the source `archive` into `directory`. Return all its paths.

    `with_build_files` adds the BUILD files of //tensorflow/... Paths are relative to the archive's top directory.
    Return None if `archive` is not a tar file with configure.py in that directory.
    """
    if not tarfile.is_tarfile(archive):
        return None
    paths = []
    try:
        with tarfile.open(archive) as stream:
            for member in stream:
                path = member.name.removeprefix("./").partition("/")[2]
                if not path or member.isdir():
                    continue
                paths.append(path)
                is_build_file = with_build_files and _BUILD_FILE_PATH.fullmatch(path)
                if is_build_file or path in extra_paths or _METADATA_PATH.fullmatch(path):
                    if member.islnk():  # its target may not be extracted
                        member = stream.getmember(member.linkname)
                    stream.extract(member.replace(name=path, deep=False), directory, filter="data")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise EbtfError(f"Cannot extract {archive}: {error}. Download it again.") from None
    return paths if "configure.py" in paths else None
