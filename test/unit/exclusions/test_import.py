import sysconfig
from pathlib import Path

import pytest

from ebtf.exclusions import store
from ebtf.exclusions.easyconfig import Easyconfig

TARGETS = """[
    '//tensorflow/...',
    '-//tensorflow:bare',
    # Hangs on Lustre,
    # see https://example.org/1.
    '-//tensorflow:one',
    # '-//tensorflow:fixed',
    '-//bazel_pip/tensorflow:two',
    '-//tensorflow:three',  # Too slow.

    '-//tensorflow/lite/...',
    '//tensorflow/lite:back',
]"""
HEADER = "name = 'TensorFlow'\nversion = '2.4.1'\n"


@pytest.fixture
def write_easyconfig(tmp_path):
    def write_file(text):
        (tmp_path / "X.eb").write_text(text)
        return tmp_path / "X.eb"

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}test_targets = {TARGETS}",
        f"{HEADER}exts_list = [('six', '1.0', {{}}), (name, version, {{'test_targets': {TARGETS}}})]",
        f"name = 'AI'\nversion = '7'\nlocal_t = {TARGETS}\n"
        "exts_list = [('TensorFlow', '2.4.1', {'test_targets': local_t})]",
        f"\ufeff{HEADER}test_targets = []\ntest_targets += {TARGETS}".replace("\n", "\r\n"),
    ],
)
def test_import_uses_comments_as_reasons(exclusion_dirs, run_command, write_easyconfig, text):
    run_command("import", write_easyconfig(text))
    default_reason = "Excluded by X.eb, which gives no reason."
    assert [(entry.targets, entry.expect, entry.reason, entry.link) for entry in store.load_entries()] == [
        (["//tensorflow:bare"], "skip", default_reason, ""),
        (
            ["//tensorflow:one", "//tensorflow:two"],
            "skip",
            "Hangs on Lustre, see https://example.org/1.",
            "https://example.org/1",
        ),
        (["//tensorflow:three"], "skip", "Too slow.", ""),
        (["//tensorflow/lite/..."], "skip", default_reason, ""),
        (["//tensorflow/lite:back"], "pass", "Included again by X.eb, which gives no reason.", ""),
    ]
    assert all(entry.when == {"tensorflow": ["2.4.1"]} for entry in store.load_entries())
    assert "Nothing to add" in run_command("import", write_easyconfig(text))


@pytest.mark.parametrize(
    ("value", "skipped"),
    [
        ("'//a/... -//a:b ' + '-//a:c'", ["//a:b", "//a:c"]),
        ("['-//a:b', '//a/...']", []),
        ("['//a/...']\ntest_targets.append('-//a:b')", ["//a:b"]),
        ("['-//a:b']\ntest_targets = ['-//a:c']", ["//a:c"]),
        ("['-//a:b']\ntest_targets = test_targets + ['-//a:c']", ["//a:b", "//a:c"]),
    ],
)
def test_is_excluded_follows_bazel_pattern_order(write_easyconfig, value, skipped):
    easyconfig = Easyconfig(write_easyconfig(f"{HEADER}test_targets = {value}"))
    assert list(filter(easyconfig.is_excluded, ["//a:b", "//a:c"])) == skipped


def test_explain_gives_easyconfig_higher_precedence(exclusion_dirs, run_command, write_easyconfig):
    path = write_easyconfig(f"{HEADER}test_targets = {TARGETS}")
    labels = ["//tensorflow/lite:gone", "//tensorflow/lite:back", "//tensorflow:one_gpu"]
    tests = run_command("explain", *labels, "--easyconfig", path, "--json")["tests"]
    assert [test["exclusion"] and test["exclusion"]["origin"] for test in tests] == ["easyconfig", None, None]


@pytest.mark.parametrize(
    "line",
    [
        "if ARCH == 'ppc64le': test_targets += ['-//a:c']",
        "test_targets += ['-//a:%s' % x for x in 'cd']",
        "test_targets += ['-//a:c' + '_test']",
    ],
)
def test_import_reports_computed_targets_without_guessing(exclusion_dirs, run_command, write_easyconfig, line):
    assert "X.eb:4" in run_command(
        "import", write_easyconfig(f"{HEADER}test_targets = ['-//a:b']\n{line}"), exit_code=1
    )
    assert [entry.targets for entry in store.load_entries()] == [["//a:b"]]


def test_import_matches_easybuild_parser_for_all_easyconfigs():
    from easybuild.framework.easyconfig.parser import EasyConfigParser

    directory = Path(sysconfig.get_path("data"), "easybuild", "easyconfigs")
    total = 0
    for path in directory.glob("**/t/TensorFlow/TensorFlow-*.eb"):
        expected = []
        if "test_targets" in path.read_text():
            config = EasyConfigParser(str(path)).get_config_dict(validate=False)
            options = next(extension[2] for extension in config["exts_list"] if extension[0] == "TensorFlow")
            expected = [target[1:] for target in options["test_targets"] if target.startswith("-")]
        easyconfig = Easyconfig(path)
        assert [target for entry in easyconfig.create_entries("common") for target in entry.targets] == expected, path
        assert not easyconfig.import_warnings
        total += len(expected)
    assert total > 50
