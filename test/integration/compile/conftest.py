import os
import sys

import pytest
from fakes import write_file

from ebtf.compile.context import BuildContext, Dependency
from ebtf.core.source import SourceTree


@pytest.fixture(scope="session")
def create_context():
    """A factory of build contexts that use the real compiler, for a minimal source tree that supports jemalloc."""

    def create_context(root, valid_libs=(), dependency_names=(), **fields):
        """Create below `root` a tree that allows `valid_libs` in TF_SYSTEM_LIBS, and the `dependency_names`."""
        source_root = root / "tf"
        write_file(source_root / "configure.py", "TF_NEED_JEMALLOC")
        write_file(source_root / "tensorflow/BUILD", "")
        write_file(source_root / "third_party/jemalloc.BUILD", '"#define JEMALLOC_THP"')
        entries = "".join(f'    "{name}",\r\n' for name in valid_libs)
        starlark = f'\ufeffVALID_LIBS = [\r\n{entries}  # "no"\r\n]'
        write_file(source_root / "third_party/systemlibs/syslibs_configure.bzl", starlark)
        for name in dependency_names:
            write_file(root / name / "include/a.h", "1")
            write_file(root / name / "lib/liba.a", "1")
        return BuildContext(
            source=SourceTree(source_root),
            version="1.11.0",
            env=dict(os.environ),
            builddir=root,
            installdir=root,
            dependencies={name: Dependency(name, "1", root / name) for name in dependency_names},
            python=sys.executable,
            **fields,
        )

    return create_context
