"""Store the git repositories that Bazel clones, as for TensorFlow 2.4. Bazel's repository cache omits them."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote
from xml.etree import ElementTree

from ebtf.bazel.client import Bazel, PackageLoadError
from ebtf.core.errors import EbtfError
from ebtf.util import logs, process

DIRECTORY = "git"  # inside a download cache
CLONE_TIMEOUT = 3600.0
GIT_RULES_QUERY = 'kind("git_repository", //external:*)'


def configure_stored_clones(
    download_caches: Sequence[Path], config_directory: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables with which git reads the clones in `download_caches` instead of their URLs, if any exist.

    The settings are written below `config_directory`. $XDG_CONFIG_HOME selects it, because Bazel changes $HOME and
    removes git's own variables. git checks each commit against its hash, so a stored clone cannot change the build.
    """
    clones_by_url = {}
    for download_cache in reversed(download_caches):  # the first cache takes precedence
        for clone in download_cache.glob(f"{DIRECTORY}/[!.]*"):
            clones_by_url[unquote(clone.name)] = clone
    if not clones_by_url:
        return {}
    user_config_directory = env.get("XDG_CONFIG_HOME") or "~/.config"
    user_config_file = f"{user_config_directory}/git/config"
    lines = ["[include]", f"path = {_quote_value(user_config_file)}"]
    for url, clone in clones_by_url.items():
        quoted_path = _quote_value(str(clone))
        lines += [f"[url {quoted_path}]", f"insteadOf = {_quote_value(url)}"]
        lines += ["[safe]", f"directory = {quoted_path}"]  # another user may own the clone
    config_file = config_directory / "git/config"
    config_file.parent.mkdir(parents=True, exist_ok=True)
    config_file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return {"XDG_CONFIG_HOME": str(config_directory)}


def store_clones(bazel: Bazel, download_cache: Path, log_file: Path) -> None:
    """Create or update a bare clone in `download_cache` of each git repository that `bazel` has fetched."""
    for url in _find_fetched_urls(bazel, log_file):
        clone = download_cache / DIRECTORY / quote(url, safe="")
        clone.parent.mkdir(exist_ok=True)
        if clone.exists():
            _run_git(["-C", str(clone), "fetch", "--tags", url, "+refs/heads/*:refs/heads/*"], url, bazel)
            continue
        with tempfile.TemporaryDirectory(prefix=".", dir=clone.parent) as temporary_directory:
            partial_clone = os.path.join(temporary_directory, "clone")
            _run_git(["clone", "--bare", "--", url, partial_clone], url, bazel)
            os.rename(partial_clone, clone)


def _find_fetched_urls(bazel: Bazel, log_file: Path) -> list[str]:
    """Return the URL of each git repository that the workspace declares and that `bazel` has fetched."""
    with tempfile.TemporaryFile() as output:
        # The query fails without a WORKSPACE file. The offline analysis then reports any missing repository.
        with contextlib.suppress(PackageLoadError):
            bazel.run_query(GIT_RULES_QUERY, output, log_file)
        output.seek(0)
        document = output.read()
    if not document:
        return []
    fetched_names = {directory.name for directory in bazel.output_user_root.glob("*/external/*")}
    urls = set()
    for rule in ElementTree.fromstring(document).iter("rule"):
        repository_name = rule.get("name", "").rpartition(":")[2]
        remote = rule.find("string[@name='remote']")
        if remote is not None and repository_name in fetched_names:
            urls.add(remote.attrib["value"])
    return sorted(urls)


def _run_git(arguments: list[str], url: str, bazel: Bazel) -> None:
    """Run git with `arguments` in the environment of `bazel`, which may set a proxy. An error names `url`."""
    argv = process.add_shell_prefix(bazel.shell_prefix, ["git", *arguments])
    result = process.run_command(argv, CLONE_TIMEOUT, bazel.env, cwd=bazel.workspace)
    if result.returncode:
        raise EbtfError(f"Cannot store the git repository {url}: {logs.format_single_line(result.stderr)}")


def _quote_value(text: str) -> str:
    """Return `text` as a quoted string for a git configuration file."""
    return json.dumps(text, ensure_ascii=False)
