"""The locking of resume directories."""

from ebtf.compile.cache.resume import acquire_build_directory


def test_concurrent_builds_acquire_different_directories_and_remove_them(tmp_path):
    with (
        acquire_build_directory(tmp_path / "build", tmp_path) as first,
        acquire_build_directory(tmp_path / "build", tmp_path) as second,
    ):
        assert (first.builddir.name, second.builddir.name) == ("build", "build-2")
    assert list(tmp_path.iterdir()) == []
