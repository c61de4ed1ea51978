import pytest

from ebtf.util.names import make_unique_name


@pytest.mark.parametrize(
    ("taken_names", "always_numbered", "expected"),
    [
        ([], False, "a"),
        (["a"], False, "a-2"),
        (["a", "a-2", "a-4"], False, "a-3"),
        ([], True, "a-1"),
        (["a-1"], True, "a-2"),
    ],
)
def test_make_unique_name_returns_first_free_name(taken_names, always_numbered, expected):
    assert make_unique_name("a", lambda name: name in taken_names, always_numbered=always_numbered) == expected
