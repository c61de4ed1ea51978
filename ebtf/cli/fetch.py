"""`ebtf fetch`: download Bazel's dependencies for the build and the tests into EasyBuild's source path."""

import argparse
from pathlib import Path

from ebtf.cli import ExitCode
from ebtf.cli.easyconfigs import CommandResult, run_for_each_easyconfig
from ebtf.compile import downloads, git_downloads, pip_downloads
from ebtf.easybuild import driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf fetch` to `parser`."""
    driver.add_arguments(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Fill the download cache for each easyconfig in `args`. Return FAILURE if an offline build would still fail."""
    return run_for_each_easyconfig(_fetch_downloads, args)


def _fetch_downloads(args: argparse.Namespace) -> CommandResult:
    """Fill the download cache for `args.easyconfig`, and return its size and the downloads that it lacks."""
    with driver.prepare_easyblock(args, use_temporary_prefix=True) as easyblock:
        cache_directory, missing_downloads = easyblock.fetch_downloads()
    files = _list_downloaded_files(cache_directory)
    total_bytes = sum(file.stat().st_size for file in files)
    size_text = f"{cache_directory} contains {len(files)} files, {total_bytes / 1e6:,.1f} MB."
    data = {"folder": str(cache_directory), "files": len(files), "bytes": total_bytes, "missing": missing_downloads}
    return CommandResult(
        exit_code=ExitCode.FAILURE if missing_downloads else ExitCode.SUCCESS,
        text=f"{_format_conclusion(missing_downloads)}\n{size_text}",
        json_object=data,
    )


def _list_downloaded_files(cache_directory: Path) -> list[Path]:
    """Return the files in `cache_directory` that Bazel, pip and Git downloaded."""
    pip_files = (cache_directory / pip_downloads.DIRECTORY).glob("*")
    git_files = filter(Path.is_file, (cache_directory / git_downloads.DIRECTORY).rglob("*"))
    return [*downloads.list_cached_files(cache_directory), *pip_files, *git_files]


def _format_conclusion(missing_downloads: list[str]) -> str:
    """Return whether an offline build is possible and, if not, the `missing_downloads`, as text."""
    if not missing_downloads:
        return "Bazel has all that it needs for an offline build: its analysis succeeded without network access."
    listing = "\n    ".join(["An offline build would still fail. These downloads are not cached:", *missing_downloads])
    remedy = "Only downloads with a checksum can be cached. Add the checksums in a patch, or build with network access."
    return f"{listing}\n{remedy}"
