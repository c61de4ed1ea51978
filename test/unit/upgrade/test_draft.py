import pytest

from ebtf.upgrade.draft import Draft

BUNDLE = """name = 'TensorFlow'
exts_list = [
    (name, version, {
        'patches': [
            'a.patch',  # for POWER
            'b.patch',
        ],
    }),
]
"""


def test_remove_item_removes_its_line_and_comment():
    draft = Draft(BUNDLE)
    draft.remove_item(draft.find_list_item("patches", 0, 2))
    assert draft.text == BUNDLE.replace("            'a.patch',  # for POWER\n", "")


def test_remove_item_after_non_ascii_text_keeps_other_items():
    draft = Draft("patches = ['é.patch', 'b.patch', 'c.patch']\n")
    draft.remove_item(draft.find_list_item("patches", 1, 3))
    assert draft.text == "patches = ['é.patch', 'c.patch']\n"


@pytest.mark.parametrize("code", ["patches = ['a.patch'] + local_patches", "patches = ['a.patch']\npatches += ['b']"])
def test_find_list_item_of_computed_list_returns_none(code):
    assert Draft(code).find_list_item("patches", 0, 2) is None


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("dependencies = [('a', '1')]\n", "dependencies = [('a', '1'), ('b', '2')]\n"),
        ("dependencies = [\n  ('a', '1'),  # c\n]\n", "dependencies = [\n  ('a', '1'),  # c\n  ('b', '2'),\n]\n"),
    ],
)
def test_append_dependency_follows_layout(code, expected):
    draft = Draft(code)
    assert draft.append_dependency("('b', '2')")
    assert draft.text == expected


def test_add_marker_with_line_breaks_writes_only_comments():
    draft = Draft(BUNDLE)
    draft.add_marker(draft.find_string("b.patch"), "first\nsecond\r= 1")
    assert "            # TODO(ebtf): first second = 1\n            'b.patch',\n" in draft.text


def test_add_marker_inside_multiline_string_moves_to_top():
    code = 'test_targets = ["""\n""", "-//a:b"]\n'
    draft = Draft(code)
    draft.add_marker(draft.find_string("-//a:b"), "missing")
    assert draft.text == f"# TODO(ebtf): missing\n{code}"
