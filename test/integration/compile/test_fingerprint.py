"""The changes that alter the fingerprint of a build, with the real compiler."""

import os
from dataclasses import replace

import pytest
from fakes import write_file

from ebtf.compile.cache.fingerprint import compute_fingerprint
from ebtf.compile.syslibs import select_system_libs
from ebtf.host.node import Node

NODE = Node(name="a", arch="x86_64", microarchitecture="zen2")


@pytest.fixture
def context(create_context, tmp_path):
    """A build with a system library, and with a compiler wrapper that a test can modify."""
    compiler_path = tmp_path / "bin/c++"
    write_file(compiler_path, '#!/bin/sh\nexec g++ "$@" # 1')
    compiler_path.chmod(0o755)
    return create_context(tmp_path, ["snappy"], ["snappy"], cxx=str(compiler_path))


def compute_digest(context, node=NODE):
    return compute_fingerprint(context, select_system_libs(context), node, rpath_settings="", buildopts="").digest


def test_digest_ignores_timestamps_and_node_name(context, tmp_path):
    original_digest = compute_digest(context)
    os.utime(tmp_path / "snappy/include/a.h", (0, 0))
    assert compute_digest(context, replace(NODE, name="b")) == original_digest


def test_digest_changes_with_each_file_despite_equal_size_and_mtime(context, tmp_path):
    digests = {compute_digest(context)}
    for name in ("snappy/include/a.h", "snappy/lib/liba.a", "bin/c++"):
        file = tmp_path / name
        original_status = file.stat()
        file.write_text(file.read_text().replace("1", "2"))
        os.utime(file, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
        digest = compute_digest(context)
        assert digest not in digests, name
        digests.add(digest)


def test_digest_changes_with_microarchitecture(context):
    assert compute_digest(context, replace(NODE, microarchitecture="zen4")) != compute_digest(context)
