"""`ebtf triage`: rerun failed tests, group them by cause, and propose exclusions."""

import argparse
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from ebtf import exclusions
from ebtf.cli import ExitCode, exit_on_sigterm, options, output, suite_loader
from ebtf.core.installation import Installation
from ebtf.core.results import RunResults
from ebtf.exclusions import Entry, Policy, store
from ebtf.suite import triage, triage_workflow
from ebtf.suite.triage import FailureGroup
from ebtf.util import logs, redaction
from ebtf.util.serialization import encode_json, to_json_object

NEXT_STEP_BY_DECISION = {
    triage.SAFE: "To add the exclusions for the harmless failures, run this command again with --accept.",
    triage.NEEDS_REASON: "Some failures match no known signature. If they are harmless, pass --accept and --reason.",
    triage.REFUSED: "No exclusion is proposed for a possible defect. To add one anyway, use `ebtf exclusions add`.",
}
_PARAGRAPH_WRAPPER = textwrap.TextWrapper(
    width=100,
    initial_indent="  ",
    subsequent_indent="  ",
    break_long_words=False,  # labels and URLs must stay on one line
    break_on_hyphens=False,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf triage` to `parser`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="an installation directory or an output directory")
    parser.add_argument(
        "--tries",
        type=options.parse_non_negative_int,
        default=2,
        help="the number of times to rerun each failed test, one test at a time (default: %(default)s)",
    )
    parser.add_argument(
        "--accept", action="store_true", help="add the exclusions for harmless failures to the site's exclusion files"
    )
    parser.add_argument(
        "--reason",
        type=_normalize_whitespace,
        help="why the failures without a known signature are harmless; --accept then adds their exclusions too",
    )
    options.add_json_option(parser)
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="a new or empty directory for the results and logs of the reruns"
    )
    options.add_bazel_option(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Triage the failures in `args.run` and add the accepted exclusions. Return FAILURE if the run would still fail."""
    exit_on_sigterm()
    run = exclusions.apply_current_exclusions(RunResults.load(args.run))
    groups = triage.group_failures(run, _rerun_failures(run, args), store.load_entries())
    obsolete_entries = triage.find_obsolete_entries(run, Policy.load(run.build, run.node))

    added_entries: list[Entry] = []
    unresolved_groups = []
    for group in groups:
        triage_workflow.review_group(group, run, args.reason)
        if not args.json:
            print(_format_group(group, run))
        if accepted_entries := _get_accepted_entries(group, args):
            added_entries += exclusions.add_entries(*accepted_entries)
        else:
            unresolved_groups.append(group)

    lacks_evidence = not groups and not run.verdict.allows_module
    if args.json:
        _print_json(groups, obsolete_entries, added_entries)
    else:
        lines = [] if groups else ["No test fails with the current exclusions."]
        lines += [_format_obsolete_entry(entry) for entry in obsolete_entries]
        lines += [f"Added {entry}." for entry in added_entries]
        lines += _list_next_steps(unresolved_groups)
        if lacks_evidence:
            lines.append(f"The run still does not pass: {run.verdict.missing_evidence_reason}.")
        print("\n".join(lines))
    return ExitCode.FAILURE if unresolved_groups or lacks_evidence else ExitCode.SUCCESS


def _normalize_whitespace(text: str) -> str:
    """Return `text` stripped, with each run of whitespace replaced by one space."""
    return " ".join(text.split())


def _rerun_failures(run: RunResults, args: argparse.Namespace) -> list[RunResults]:
    """Rerun the failed tests of `run` `args.tries` times. Return no results if its test suite is not stored."""
    prefix = triage_workflow.find_suite_prefix(run)
    if not args.tries or not run.failures or not prefix:
        return []
    installation, suite = suite_loader.load_stored_suite(Installation.load(prefix), args.bazel)
    output_directory = output.create_output_directory(args.output)
    return triage_workflow.rerun_failures(run, installation, suite, args.tries, output_directory)


def _format_group(group: FailureGroup, run: RunResults) -> str:
    """Return the failures of `run` in `group` as text, with the advice and the proposed exclusions."""
    lines = [f"{group.kind.upper()}: {logs.format_single_line(group.message)}"]
    lines += [f"  {record.label} ({record.device})" for record in group.records]
    if log_path := group.records[0].log_path:
        lines.append(f"  Log: {run.output_directory / log_path}")

    paragraphs = [group.advice]
    if group.known_from:
        paragraphs.append(f"Another TensorFlow version has an exclusion for this failure: {group.known_from}.")
    if diagnosis := group.diagnosis:
        paragraphs.append(f"Cause: {diagnosis.cause}")
        if diagnosis.remedy:
            paragraphs += [f"Remedy: {diagnosis.remedy}", f"See: {diagnosis.link}"]
    for paragraph in paragraphs:
        lines += _PARAGRAPH_WRAPPER.wrap(paragraph)

    proposed_entries = [textwrap.indent(exclusions.render_entry(entry), "    ") for entry in group.entries]
    return "\n".join([*lines, "", *proposed_entries])


def _get_accepted_entries(group: FailureGroup, args: argparse.Namespace) -> list[Entry]:
    """Return the entries of `group` to add. Without `args.accept`, ask the user if stdin is a terminal."""
    if args.accept:
        return group.entries if group.decision == triage.SAFE else []
    if args.json or not group.entries or not sys.stdin.isatty():
        return []
    response = input("Add this to the site's exclusions? [y/N] ")
    if response.strip().lower() not in ("y", "yes"):
        return []
    if group.decision == triage.SAFE or group.known_from:
        return group.entries
    reason = _normalize_whitespace(input("Why is the failure harmless? "))
    if not reason:
        return []
    return [replace(entry, reason=reason) for entry in group.entries]


def _format_obsolete_entry(entry: Entry) -> str:
    """Return a line with the command that removes or overrides `entry`, all of whose tests passed."""
    if entry.layer == "site":
        command = f"ebtf exclusions remove {entry.id}"
    else:
        command = f"ebtf exclusions add {' '.join(entry.targets)} --expect pass --reason ..."
    return f"The tests of {entry} passed in this run. If they also pass on your other node types, run: {command}"


def _list_next_steps(unresolved_groups: list[FailureGroup]) -> list[str]:
    """Return one line of advice for each distinct decision among `unresolved_groups`."""
    decisions = {group.decision for group in unresolved_groups}
    return [next_step for decision, next_step in NEXT_STEP_BY_DECISION.items() if decision in decisions]


def _print_json(groups: list[FailureGroup], obsolete_entries: list[Entry], added_entries: list[Entry]) -> None:
    """Print `groups`, `obsolete_entries` and `added_entries` as JSON, with secrets redacted."""
    group_objects = []
    for group in groups:
        record_keys = [record.key for record in group.records]
        group_objects.append({**to_json_object(group), "records": record_keys})
    text = encode_json({"groups": group_objects, "needless": obsolete_entries, "added": added_entries})
    print(redaction.redact(text))
