"""`ebtf upgrade`: compare an easyconfig with another TensorFlow release, and write a draft for that release."""

import argparse
import re
import shutil
from pathlib import Path

from ebtf.cli import ExitCode
from ebtf.cli.options import add_json_option
from ebtf.core.versions import parse_version
from ebtf.upgrade.context import UpgradeFinding
from ebtf.upgrade.draft import MARKER
from ebtf.upgrade.workflow import UpgradeRequest, run_upgrade
from ebtf.util import logs
from ebtf.util.serialization import encode_json

ACTION_LABELS = {"none": "", "changed": "CHANGED", "decide": "DECIDE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf upgrade` to `parser`."""
    parser.add_argument("easyconfig", help="the path of an easyconfig, or a file name on EasyBuild's robot path")
    parser.add_argument("version", type=_parse_release, help="the new version of TensorFlow, such as 2.20.0")
    parser.add_argument(
        "--toolchain",
        type=_parse_toolchain,
        metavar="NAME/VERSION",
        help="also change the toolchain, and the dependencies to its versions",
    )
    for option, release in {"--source": "new", "--old-source": "easyconfig's"}.items():
        parser.add_argument(
            option,
            type=_parse_existing_path,
            metavar="DIR_OR_ARCHIVE",
            help=f"the unpatched source of the {release} release (default: EasyBuild finds or downloads it)",
        )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(),
        metavar="PATH",
        help="a new file for the draft, or an existing directory for it (default: the working directory)",
    )
    parser.add_argument(
        "--bazel", type=_parse_executable, help="list the tests with this Bazel, instead of reading the BUILD files"
    )
    parser.add_argument(
        "--eb-option",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option for EasyBuild, such as --eb-option=--robot-paths=DIR; can be repeated",
    )
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Write the draft and print the findings. Return FAILURE if the draft has a marker for a person to resolve."""
    request = UpgradeRequest(
        easyconfig=args.easyconfig,
        version=args.version,
        output_path=args.output.absolute(),
        toolchain=args.toolchain,
        source_path=args.source,
        old_source_path=args.old_source,
        bazel=args.bazel,
        eb_options=args.eb_option,
    )
    draft_path, findings = run_upgrade(request)
    decision_count = sum(finding.action == "decide" for finding in findings)
    if args.json:
        print(encode_json({"draft": draft_path, "decisions": decision_count, "findings": findings}))
    else:
        _print_findings(findings)
        print(f"Wrote {draft_path}. Decisions marked {MARKER}: {decision_count}. Nothing was compiled.")
    return ExitCode.FAILURE if decision_count else ExitCode.SUCCESS


def _print_findings(findings: list[UpgradeFinding]) -> None:
    """Print `findings`, grouped by topic."""
    for topic in dict.fromkeys(finding.topic for finding in findings):
        print(topic.capitalize())
        for finding in findings:
            if finding.topic == topic:
                print(logs.sanitize_text(f"  {ACTION_LABELS[finding.action]:8}{finding.subject}: {finding.message}"))
        print()


def _parse_release(text: str) -> str:
    """Return the version `text` without a leading v. Raise ArgumentTypeError unless it has three numbers."""
    if not re.fullmatch(r"v?\d+\.\d+\.\d+[\w.-]*", text, re.ASCII) or not parse_version(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version of TensorFlow, such as 2.20.0")
    return text.removeprefix("v")


def _parse_toolchain(text: str) -> dict[str, str]:
    """Return the toolchain `text`, NAME/VERSION or NAME,VERSION, as EasyBuild's dictionary."""
    match = re.fullmatch(r"(?P<name>[\w-]+)[/,](?P<version>[\w.-]+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a toolchain, such as foss/2025a")
    return match.groupdict()


def _parse_existing_path(text: str) -> Path:
    """Return `text` as an absolute path. Raise ArgumentTypeError if it does not exist."""
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def _parse_executable(text: str) -> str:
    """Return the absolute path of the program `text`. Raise ArgumentTypeError if it is not executable."""
    path = shutil.which(text)
    if not path:
        raise argparse.ArgumentTypeError(f"{text} is not an executable file or a program on PATH")
    return str(Path(path).absolute())
