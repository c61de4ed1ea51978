"""`ebtf check`: run the easyblock's preflight checks without building."""

import argparse

from ebtf.cli import ExitCode
from ebtf.cli.easyconfigs import CommandResult, run_for_each_easyconfig
from ebtf.compile.context import Finding
from ebtf.easybuild import driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf check` to `parser`."""
    driver.add_arguments(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Check each easyconfig in `args` and print the findings. Return FAILURE if any finding is fatal."""
    return run_for_each_easyconfig(_check_easyconfig, args)


def _check_easyconfig(args: argparse.Namespace) -> CommandResult:
    """Return the findings for `args.easyconfig`, errors first."""
    findings: list[Finding] = []
    with driver.prepare_easyblock(args, use_temporary_prefix=False, findings=findings) as easyblock:
        findings += easyblock.run_preflight_checks()
    findings.sort(key=lambda finding: not finding.fatal)
    has_errors = any(finding.fatal for finding in findings)
    lines = [f"{'ERROR' if finding.fatal else 'WARNING'} {finding}" for finding in findings]
    conclusion = "cannot be built on this machine" if has_errors else "passed the preflight checks"
    return CommandResult(
        exit_code=ExitCode.FAILURE if has_errors else ExitCode.SUCCESS,
        text="\n".join([*lines, f"{args.easyconfig} {conclusion}."]),
        json_object={"passed": not has_errors, "findings": findings},
    )
