"""Find and read the shipped exclusion files and the site's."""

import difflib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli

from ebtf.core.errors import EbtfError, suggest_closest_match
from ebtf.exclusions.entry import ARCHITECTURE_ALIASES, Entry

FORMAT = 1
SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"
SITE_DIRECTORIES_VARIABLE = "EBTF_EXCLUSIONS"
_BACKUP_SUFFIXES = ("~", ".bak", ".old", ".orig", ".rej", ".save", ".rpmsave", ".rpmnew")


OnError = Callable[[EbtfError], None]


def _raise_error(error: EbtfError) -> None:
    raise error from None


def get_site_directories() -> list[Path]:
    """Return the directories in $EBTF_EXCLUSIONS, in decreasing precedence."""
    parts = [part.strip() for part in os.environ.get(SITE_DIRECTORIES_VARIABLE, "").split(":")]
    return list(dict.fromkeys(Path(os.path.expanduser(part)).absolute() for part in parts if part))


def find_exclusion_files(directory: Path, on_error: OnError = _raise_error) -> dict[Path, str]:
    """Return the architecture of each exclusion file in `directory`, with common.toml last.

    A file whose name only resembles that of an exclusion file is passed to `on_error`.
    """
    if not directory.is_dir():
        raise EbtfError(f"{directory} is not a directory. Create it, or correct ${SITE_DIRECTORIES_VARIABLE}.")
    arch_by_path = {}
    for path in sorted(directory.iterdir()):
        name = path.name.lower()
        if name.startswith((".", "#")) or name.endswith(_BACKUP_SUFFIXES):
            continue
        if name.endswith(".toml") and name[:-5] in ARCHITECTURE_ALIASES:
            arch_by_path[path] = ARCHITECTURE_ALIASES[name[:-5]]
        elif ".toml" in name or difflib.get_close_matches(name.partition(".")[0], ARCHITECTURE_ALIASES, cutoff=0.8):
            hint = suggest_closest_match(name, [f"{arch}.toml" for arch in ARCHITECTURE_ALIASES.values()])
            remedy = "Rename it to common.toml, x86_64.toml, aarch64.toml or ppc64le.toml, or move it elsewhere."
            on_error(EbtfError(f"{path} would never be read.{hint} {remedy}"))
    return dict(sorted(arch_by_path.items(), key=lambda item: item[1] == "common"))


def read_text(path: Path) -> str:
    """Return the text of `path` with its byte order mark and line endings unchanged."""
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise EbtfError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _validate_integers(value: object) -> None:
    """Raise ValueError if the parsed TOML `value` contains an integer that may be too long for repr()."""
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("an integer has more than 64 bits")
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            _validate_integers(item)


def parse_tables(text: str, path: Path) -> list[dict[str, Any]]:
    """Return the unvalidated [[test]] tables in `text`, the content of `path`. Raise `EbtfError` for another format."""
    try:
        content = tomli.loads(text.removeprefix("\ufeff"))
        _validate_integers(content)
    except (ValueError, RecursionError) as error:  # TOMLDecodeError, or an integer that int() rejects as too long
        raise EbtfError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    for key in content.keys() - {"format", "test"}:
        hint = suggest_closest_match(key.lower(), ["format", "test"])
        raise EbtfError(
            f"{path}: unknown key {key!r}.{hint} An exclusion file has `format`, and a [[test]] line above each entry."
        )
    if content and "format" not in content:
        raise EbtfError(f"{path} has no `format` key. Put `format = {FORMAT}` on its first line.")
    if content and content["format"] != FORMAT:
        raise EbtfError(
            f"{path} has format {content['format']!r}, and this release reads {FORMAT}. "
            "Correct it, or upgrade easybuild-tensorflow."
        )
    tables = content.get("test", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise EbtfError(f"{path}: start each entry with [[test]], in double brackets.")
    return tables


def parse_entries(
    text: str, path: Path, arch: str, layer: str = "site", on_error: OnError = _raise_error
) -> list[Entry]:
    """Return the entries in `text`, the content of `path`. An invalid entry is passed to `on_error`."""
    entries = []
    origin = str(path)
    for number, table in enumerate(parse_tables(text, path), 1):
        try:
            entries.append(Entry.parse(table, arch, layer, origin))
        except EbtfError as error:
            name = f" ({table['id']})" if "id" in table else ""
            on_error(EbtfError(f"{path}, entry {number}{name}: {error}"))
    return entries


def load_entries(on_error: OnError = _raise_error) -> list[Entry]:
    """Return the entries for all architectures, in the order of precedence of their files. Errors go to `on_error`."""
    entries = []
    directories = [("site", directory) for directory in get_site_directories()]
    directories.append(("shipped", SHIPPED_DIRECTORY.resolve()))
    for layer, directory in directories:
        with _report_errors(on_error):
            for path, arch in find_exclusion_files(directory, on_error).items():
                with _report_errors(on_error):
                    entries += parse_entries(read_text(path), path, arch, layer, on_error)
    return entries


@contextmanager
def _report_errors(on_error: OnError) -> Iterator[None]:
    """Pass an `EbtfError` or `OSError` from the block to `on_error`."""
    try:
        yield
    except EbtfError as error:
        on_error(error)
    except OSError as error:
        on_error(EbtfError(f"Cannot read the exclusions in {error.filename}: {error.strerror}."))
