"""Design rules of ebtf.cli: commands are independent of each other, and none decides the status of a test."""

import argparse
import ast
import importlib.util

import pytest
from support import REPO

from ebtf import cli

CLI_DIRECTORY = REPO / "ebtf/cli"
MODULE_PATHS = sorted(str(path.relative_to(CLI_DIRECTORY)) for path in CLI_DIRECTORY.rglob("*.py"))
# A module needs one of these names to create, compare or change a status, an outcome or a verdict.
STATUS_TYPES = {"Status", "Outcome", "TestResult", "CaseResult", "Verdict"}
STATUS_FIELDS = {"status", "outcome", "exclusion", "decision"}


def parse_module(module_path):
    return ast.parse((CLI_DIRECTORY / module_path).read_text())


def iter_imported_names(tree, package):
    """Yield the absolute dotted name of everything that `tree`, a module of `package`, imports at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_imported_commands(tree, package="ebtf.cli"):
    """Return the names of the commands whose modules `tree`, a module of `package`, imports."""
    cli_names = [name for name in iter_imported_names(tree, package) if name.startswith("ebtf.cli.")]
    return {name.split(".")[2] for name in cli_names} & cli.COMMANDS.keys()


def find_status_logic(tree):
    """Return the `STATUS_TYPES` that `tree` refers to, and the `STATUS_FIELDS` that it sets."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.alias(name=name) | ast.Attribute(attr=name) if name in STATUS_TYPES:
                names.add(name)
            case ast.keyword(arg=name) | ast.Attribute(attr=name, ctx=ast.Store()) if name in STATUS_FIELDS:
                names.add(name)
    return names


def iter_actions(parser):
    """Yield `(program name, action)` for every argument of `parser` and of its subparsers."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from iter_actions(subparser)
        else:
            yield parser.prog, action


def test_module_paths_include_every_command():
    module_names = {path.removesuffix(".py").removesuffix("/__init__") for path in MODULE_PATHS}
    assert module_names >= cli.COMMANDS.keys()


@pytest.mark.parametrize("module_path", MODULE_PATHS)
def test_cli_module_imports_no_other_command(module_path):
    parts = module_path.removesuffix(".py").split("/")
    package = ".".join(["ebtf.cli", *parts[:-1]])
    assert find_imported_commands(parse_module(module_path), package) - {parts[0]} == set()


@pytest.mark.parametrize("module_path", MODULE_PATHS)
def test_cli_module_decides_no_status(module_path):
    assert find_status_logic(parse_module(module_path)) == set()


@pytest.mark.parametrize(
    "source",
    [
        "from ebtf.cli import output, verify",
        "from ebtf.cli.verify import add_arguments",
        "import ebtf.cli.verify",
        "def run_command():\n    from . import verify",
    ],
)
def test_find_imported_commands_detects_import(source):
    assert find_imported_commands(ast.parse(source)) == {"verify"}


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("from ebtf.core.records import Status", "Status"),
        ("is_failure = outcome is records.Outcome.FAILED", "Outcome"),
        ("replace(record, status='passed')", "status"),
        ("group.decision = 'safe'", "decision"),
    ],
)
def test_find_status_logic_detects_use(source, expected_name):
    assert find_status_logic(ast.parse(source)) == {expected_name}


def test_every_argument_has_help_text():
    parser, _ = cli.create_parsers()
    actions = list(iter_actions(parser))
    assert "ebtf exclusions add" in {program for program, _ in actions}
    assert [f"{program} {action.dest}" for program, action in actions if not action.help] == []
