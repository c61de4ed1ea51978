"""Run `ebtf check` or `ebtf fetch` on each easyconfig of the command line."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ebtf.cli import ExitCode
from ebtf.core.errors import EbtfError
from ebtf.util import logs
from ebtf.util.serialization import encode_json


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """The result of a command for one easyconfig."""

    exit_code: ExitCode
    text: str
    json_object: dict[str, Any]


type Command = Callable[[argparse.Namespace], CommandResult]


def run_for_each_easyconfig(command: Command, args: argparse.Namespace) -> ExitCode:
    """Call `command` with each easyconfig in `args`, print the results, and return the highest exit code.

    With several easyconfigs the JSON output is a list, and an error in one does not affect the others.
    """
    names, options = split_arguments([args.easyconfig, *args.options])
    is_json = args.json or "--json" in options
    all_args = [argparse.Namespace(**vars(args) | {"easyconfig": name, "options": options}) for name in names]
    if len(names) == 1:
        result = command(all_args[0])
        print(encode_json(result.json_object) if is_json else result.text)
        return result.exit_code
    results = []
    for single_args in all_args:
        results.append(_run_in_subprocess(command, single_args))
        if not is_json and results[-1].text:
            print(f"== {single_args.easyconfig}\n{results[-1].text}", flush=True)
    if is_json:
        pairs = zip(names, results, strict=True)
        print(encode_json([{"easyconfig": name, **result.json_object} for name, result in pairs]))
    return max(result.exit_code for result in results)


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the easyconfigs and the eb options in `arguments`. After an option, an easyconfig must end in .eb."""
    names = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    options: list[str] = []
    for argument in arguments[len(names) :]:
        is_easyconfig = argument.endswith(".eb") and not argument.startswith("-")
        (names if is_easyconfig else options).append(argument)
    return names, options


def _run_in_subprocess(command: Command, args: argparse.Namespace) -> CommandResult:
    """Return `command(args)` from a child process, because EasyBuild's configuration and modules are global state."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as executor:
        try:
            return executor.submit(command, args).result()
        except (EbtfError, OSError) as error:
            message = logs.sanitize_text(str(error))
    print(f"{args.easyconfig}: {message}", file=sys.stderr)
    return CommandResult(exit_code=ExitCode.USAGE_ERROR, text="", json_object={"error": message})
