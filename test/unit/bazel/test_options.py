"""The test options that remain after the repetitions of the build's options are removed."""

import pytest

from ebtf.bazel.options import remove_repeated_options, remove_targets

BUILD_OPTIONS = "--config=opt --copt=-include --copt=a.h --linkopt=-lssl --test_env=A=1"


@pytest.mark.parametrize(
    ("test_options", "expected"),
    [
        ("--copt=-include --copt a.h --linkopt -lssl --config=opt", ""),
        ("--linkopt=-lssl --per_file_copt=a@-w --config=other", "--per_file_copt=a@-w --config=other"),
        ("--copt=-include --copt=b.h --linkopt=-lssl", "--copt=-include --copt=b.h"),
        ("--test_env=A=1 --host_linkopt=-lssl", "--test_env=A=1 --host_linkopt=-lssl"),
    ],
)
def test_remove_repeated_options_keeps_only_new_flags(test_options, expected):
    assert remove_repeated_options(test_options.split(), BUILD_OPTIONS.split()) == expected.split()


@pytest.mark.parametrize(
    ("arguments", "expected_options"),
    [
        ("--per_file_copt //a/.*@-O1 //pip:wheel", "--per_file_copt //a/.*@-O1"),
        ("--subcommands //pip:wheel --repo_env=A=1", "--subcommands --repo_env=A=1"),
        ("--jobs=2 //a:library //pip:wheel", "--jobs=2"),
    ],
)
def test_remove_targets_keeps_label_that_is_an_option_value(arguments, expected_options):
    assert remove_targets(arguments.split(), "//pip:wheel") == expected_options.split()
