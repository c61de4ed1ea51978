"""Helpers that several test modules share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[1]
TOOLS = Path(os.environ.get("EBTF_TOOLS", REPO / ".tools"))
OFFLINE = str(REPO / "scripts" / "offline")


def get_tool_path(path):
    """Return the full `path` of a component that scripts/test installs. A missing one fails the test."""
    if not (TOOLS / path).exists():
        pytest.fail(f"{TOOLS / path} is missing: run scripts/test, which installs it")
    return TOOLS / path


def run_offline(*command, env=None, **options):
    """Run `command` without network access, with `env` added to the environment."""
    return subprocess.run(
        [OFFLINE, *map(str, command)],
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        capture_output=True,
        text=True,
        errors="replace",
        **options,
    )


def run_ebtf(*args, **options):
    return run_offline(sys.executable, "-m", "ebtf", *args, **options)


def write_skip_exclusion(directory, *targets):
    """Write an exclusion that skips `targets` to `directory`, and return the variable that selects it."""
    directory.mkdir(exist_ok=True)
    entry = f'[[test]]\nid = "slow"\ntargets = {list(targets)}\nexpect = "skip"\nreason = "Other tests cover this."\n'
    (directory / "common.toml").write_text(f"format = 1\n{entry}")
    return {"EBTF_EXCLUSIONS": directory}


def find_files_containing(text, *roots):
    files = (file for root in roots for file in [root, *root.rglob("*")] if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]
