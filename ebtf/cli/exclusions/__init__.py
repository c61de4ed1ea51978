"""`ebtf exclusions`: list, explain, lint and edit test exclusions."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from ebtf.cli import ExitCode, options
from ebtf.cli.exclusions import edit, query
from ebtf.exclusions import conditions
from ebtf.exclusions.entry import COMMON_ARCHITECTURE

type Action = Callable[[argparse.Namespace], ExitCode]

_NEGATIVE_TARGET = re.compile(r"-(@*//|tensorflow/)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the actions of `ebtf exclusions` and their arguments to `parser`."""
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    def add_action(name: str, action: Action, description: str) -> argparse.ArgumentParser:
        action_parser = subparsers.add_parser(name, help=description, description=description)
        # argparse treats what this pattern matches as a positional argument, so -//a:b is not parsed as an option.
        action_parser._negative_number_matcher = _NEGATIVE_TARGET
        options.add_json_option(action_parser)
        action_parser.set_defaults(action=action)
        return action_parser

    list_parser = add_action("list", query.list_entries, "print the exclusions that apply to an architecture")
    _add_platform_options(list_parser)
    explain_parser = add_action(
        "explain", query.explain_tests, "show which exclusion applies to a test, and why the others do not"
    )
    _configure_explain_parser(explain_parser)
    add_parser = add_action("add", edit.add_entry, "add an entry to the site's exclusion files")
    _configure_add_parser(add_parser)
    import_parser = add_action(
        "import", edit.import_files, "import another site's exclusion file, or an easyconfig's negative test_targets"
    )
    _configure_import_parser(import_parser)
    export_parser = add_action("export", query.export_entries, "print the site's entries as TOML, for a pull request")
    _configure_export_parser(export_parser)
    remove_parser = add_action(
        "remove", edit.remove_entries, "remove entries or single targets from the site's exclusion files"
    )
    _configure_remove_parser(remove_parser)
    lint_parser = add_action("lint", query.lint_entries, "find misspelt, contradictory, shadowed or stale entries")
    lint_parser.add_argument("--shipped", action="store_true", help="also check the exclusions shipped with ebtf")
    _add_inventory_options(lint_parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Run `args.action`, and return its exit code."""
    return args.action(args)


def _configure_explain_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf exclusions explain` to `parser`."""
    parser.add_argument("labels", nargs="+", metavar="LABEL", help="the label of a test, or a target pattern")
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=conditions.DEVICES,
        help="the device that the test runs on (default: gpu if the label ends in gpu, else cpu)",
    )
    parser.add_argument(
        "--easyconfig", type=Path, metavar="X.eb", help="use the TensorFlow version and test_targets of this easyconfig"
    )
    parser.add_argument("--module", metavar="NAME", help="the name of the module, for when.module (default: any)")
    _add_platform_options(parser)
    _add_inventory_options(parser)


def _configure_add_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf exclusions add` to `parser`."""
    parser.add_argument(
        "labels", nargs="+", metavar="LABEL", help="a label or target pattern; - reads Bazel's test summary from stdin"
    )
    parser.add_argument("--reason", required=True, help="how the test fails, and the cause")
    parser.add_argument("--expect", help="the expected result: skip, fail, flaky or pass (default: skip)")
    parser.add_argument(
        "--case", action="append", metavar="CLASS.METHOD", help="expect only this test case to fail; can be repeated"
    )
    parser.add_argument(
        "--when",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"a condition; can be repeated. KEY is one of: {', '.join(conditions.CONDITION_TYPES)}",
    )
    parser.add_argument("--link", metavar="URL", help="the URL of the bug report")
    parser.add_argument("--id", help="the ID of the entry (default: the name of the first test)")
    parser.add_argument(
        "--arch", default=COMMON_ARCHITECTURE, help="the CPU architecture that the entry applies to (default: all)"
    )
    _add_new_entry_options(parser, default_versions="all versions")


def _configure_import_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf exclusions import` to `parser`."""
    parser.add_argument("files", nargs="+", type=Path, metavar="X.eb|X.toml", help="an easyconfig or an exclusion file")
    parser.add_argument(
        "--arch",
        help="the CPU architecture that the entries apply to "
        "(default: all for an easyconfig; for an exclusion file, the architecture in its name)",
    )
    _add_new_entry_options(parser, default_versions="the version of the easyconfig")


def _configure_export_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf exclusions export` to `parser`."""
    parser.add_argument("ids", nargs="*", metavar="ID", help="the entries to export (default: all)")
    parser.add_argument(
        "--arch", help="export only the file of this CPU architecture; common is the file for all architectures"
    )


def _configure_remove_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf exclusions remove` to `parser`."""
    parser.add_argument("names", nargs="+", metavar="LABEL|ID", help="a target, or the ID of a whole entry")
    parser.add_argument("--arch", help="edit only the file of this CPU architecture (default: all files)")


def _add_platform_options(parser: argparse.ArgumentParser) -> None:
    """Add --arch and --tensorflow to `parser`, for an action that looks up entries."""
    parser.add_argument("--arch", help="the CPU architecture (default: that of this machine)")
    parser.add_argument("--tensorflow", metavar="VERSION", help="the TensorFlow version (default: any)")


def _add_new_entry_options(parser: argparse.ArgumentParser, default_versions: str) -> None:
    """Add --tensorflow and --dry-run to `parser`. `default_versions` describes the default of --tensorflow."""
    parser.add_argument(
        "--tensorflow",
        metavar="RANGE",
        help=f"the affected TensorFlow versions, such as 2.4 or '>=2.4,<2.9' (default: {default_versions})",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the entries without changing any file")


def _add_inventory_options(parser: argparse.ArgumentParser) -> None:
    """Add --source and --suite, the two sources of valid test labels, to `parser`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--source", type=Path, metavar="DIR", help="check that the labels exist in this source tree; requires Bazel"
    )
    group.add_argument(
        "--suite", type=Path, metavar="PREFIX", help="check that the labels exist in this installation's test suite"
    )
