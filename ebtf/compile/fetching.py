"""Store everything that Bazel downloads for a build and its tests, and verify offline that nothing is missing."""

import shlex
from dataclasses import replace
from pathlib import Path

from ebtf.bazel import client
from ebtf.compile import downloads, git_downloads, pip_downloads
from ebtf.compile.analysis import Analysis, attempt_analysis, configure_stored_downloads
from ebtf.compile.config import BuildConfig
from ebtf.core.errors import EbtfError
from ebtf.suite.parameters import TestParameters
from ebtf.suite.runner.device import BuildTree
from ebtf.util import logs


def fetch_downloads(
    config: BuildConfig,
    tree: BuildTree,
    parameters: TestParameters,
    writable_cache: Path,
    download_caches: list[Path],
    log_file: Path,
) -> list[str]:
    """Analyse `tree` with network access, and store its downloads in `writable_cache`, one of `download_caches`.

    Return the downloads that an offline analysis still lacks. Raise EbtfError if the first analysis fails.
    """
    online_analysis = attempt_analysis(config, tree, parameters, log_file)
    if online_analysis.error_message:
        raise EbtfError(online_analysis.error_message)
    pip_downloads.store_packages(config.context, tree.bazel.output_user_root, writable_cache)
    git_downloads.store_clones(tree.bazel, writable_cache, log_file)
    client.stop_bazel(tree.bazel.output_user_root)

    offline_analysis = _analyse_offline(config, tree, parameters, download_caches, log_file)
    if not offline_analysis.error_message:
        return offline_analysis.unfetched_dependencies
    missing_downloads = downloads.find_failed_downloads(log_file) or downloads.find_failed_repositories(log_file)
    return missing_downloads or [logs.read_error_line(log_file)]


def _analyse_offline(
    config: BuildConfig, tree: BuildTree, parameters: TestParameters, download_caches: list[Path], log_file: Path
) -> Analysis:
    """Analyse `tree` in an empty output root, with `download_caches` and without network access."""
    cache_variables = configure_stored_downloads(download_caches, tree, log_file)
    output_user_root = tree.bazel.output_user_root / "offline"
    try:
        with downloads.disable_network() as proxy_variables:
            variables = proxy_variables | cache_variables
            assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
            # The variables follow the wrapper of prebuildopts, which may set another proxy.
            shell_prefix = f"{tree.bazel.shell_prefix} env {assignments}"
            offline_bazel = replace(tree.bazel, output_user_root=output_user_root, shell_prefix=shell_prefix)
            return attempt_analysis(config, replace(tree, bazel=offline_bazel), parameters, log_file)
    finally:
        client.stop_bazel(output_user_root)
