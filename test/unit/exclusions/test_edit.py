import os
import random
import resource
import subprocess
import sys

import pytest
from support import run_ebtf

from ebtf.core.errors import EbtfError
from ebtf.exclusions import Entry, add_entries, remove_entries, store

HEADER = "# Our cluster.\nformat = 1\n"
FIRST_ENTRY = "\n# About one.\n[[test]]\nid = 'one'\ntargets = ['-//a:one']   # odd\nreason   = 'One.'\n"
SECOND_ENTRY = """
# About two.
[[test]]
targets = [
    "//a:two",  # since May
    "//a:three",  # since June
]
reason = "Two."
[test.when]
root = true
"""
FOOTER = "\n# The end.\n"


@pytest.fixture(params=["plain", "windows"])
def encode_text(request):
    return lambda text: (text if request.param == "plain" else "\ufeff" + text.replace("\n", "\r\n")).encode()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["one"], HEADER + SECOND_ENTRY + FOOTER),
        (["//a:two", "//a:three"], HEADER + FIRST_ENTRY + FOOTER),
        (["//a:two"], HEADER + FIRST_ENTRY + SECOND_ENTRY.replace('    "//a:two",  # since May\n', "") + FOOTER),
        (["//a:three"], HEADER + FIRST_ENTRY + SECOND_ENTRY.replace('    "//a:three",  # since June\n', "") + FOOTER),
    ],
)
def test_remove_deletes_only_entry_and_its_comments(exclusion_dirs, encode_text, names, expected):
    path = exclusion_dirs.site / "common.toml"
    path.write_bytes(encode_text(HEADER + FIRST_ENTRY + SECOND_ENTRY + FOOTER))
    remove_entries(names)
    assert path.read_bytes() == encode_text(expected)


def test_remove_preserves_detached_comment(exclusion_dirs):
    path = exclusion_dirs.site / "common.toml"
    path.write_text(HEADER + FIRST_ENTRY + "\n# GPU nodes\n" + SECOND_ENTRY)
    remove_entries(["one"])
    assert path.read_text() == HEADER + "\n# GPU nodes\n" + SECOND_ENTRY


def test_add_then_remove_restores_file_for_any_reason_text(exclusion_dirs, encode_text):
    path, before = exclusion_dirs.site / "POWER.toml", encode_text(HEADER + FIRST_ENTRY + SECOND_ENTRY + FOOTER)
    path.write_bytes(before)
    generator = random.Random(3)
    for _ in range(40):
        reason = "x" + "".join(
            generator.choices(['"', "'''", "\\", "\n[[test]]\n", "#", "é", "\x1b", "\x7f", " "], k=6)
        )
        (entry,) = add_entries(
            Entry.create(["//b:c"], reason, "ppc64le", cases=["T.a"], when={"tensorflow": ["2.4", "2.6"]})
        )
        assert path.read_bytes().startswith(before)
        assert vars(store.load_entries()[-1]) == vars(entry)
        remove_entries([entry.id])
        assert path.read_bytes() == before


def test_add_ignores_duplicate_and_makes_id_unique(exclusion_dirs):
    assert add_entries(Entry.create(["//a:t"], "Why."))
    assert not add_entries(Entry.create(["//a:t"], "Why."))
    add_entries(Entry.create(["//b:t"], "Why."))
    assert [entry.id for entry in store.load_entries()] == ["t", "t-2"]


def test_remove_rejects_id_shared_by_two_files(exclusion_dirs):
    add_entries(Entry.create(["//a:t"], "Why."), Entry.create(["//b:t"], "Why.", "arm64"))
    with pytest.raises(EbtfError, match="Pass --arch"):
        remove_entries(["t"])
    remove_entries(["t"], "aarch64")
    assert [entry.targets for entry in store.load_entries()] == [["//a:t"]]


def test_edit_rejects_inline_table_layout(exclusion_dirs):
    path, text = exclusion_dirs.site / "common.toml", 'format = 1\ntest = [{targets = ["//a:t"], reason = "Why."}]\n'
    path.write_text(text)
    for edit in (lambda: add_entries(Entry.create(["//a:u"], "Why.")), lambda: remove_entries(["t"])):
        with pytest.raises(EbtfError, match="by hand"):
            edit()
    assert path.read_text() == text


def test_concurrent_edits_lose_no_entry(exclusion_dirs):
    code = "import sys; from ebtf.exclusions import *\n"
    code += "for n in range(15): add_entries(Entry.create([f'//{sys.argv[1]}:t{n}'], 'x'))"
    editors = [subprocess.Popen([sys.executable, "-c", code, name]) for name in "abc"]
    assert [editor.wait() for editor in editors] == [0, 0, 0]
    assert len(store.load_entries()) == 45


def test_failed_write_leaves_file_unchanged(exclusion_dirs):
    path = exclusion_dirs.site / "common.toml"
    path.write_text(HEADER + FIRST_ENTRY)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))

    env = {"PYTHONDONTWRITEBYTECODE": 1}
    result = run_ebtf("exclusions", "add", "//a:b", "--reason", "Why.", env=env, preexec_fn=limit_file_size)
    assert result.returncode == 2
    assert "It is unchanged" in result.stderr
    assert path.read_text() == HEADER + FIRST_ENTRY
    assert sorted(os.listdir(exclusion_dirs.site)) == [".lock", "common.toml"]


def test_new_file_gets_permissions_of_directory(exclusion_dirs):
    exclusion_dirs.site.chmod(0o775)
    umask = os.umask(0o077)
    try:
        add_entries(Entry.create(["//a:t"], "Why."))
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in exclusion_dirs.site.iterdir()} == {0o664}
