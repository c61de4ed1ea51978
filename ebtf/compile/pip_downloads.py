"""Store the packages that pip downloads inside Bazel, from TensorFlow 2.14 on. Bazel's repository cache omits them."""

import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

import tomli
from packaging.utils import parse_wheel_filename

from ebtf.compile.context import BuildContext
from ebtf.util.files import compute_sha256

DIRECTORY = "pip"  # inside a download cache
DEFAULT_BUILD_REQUIREMENTS = ["setuptools", "wheel"]
DOWNLOAD_TIMEOUT = 1800.0


def configure_stored_packages(download_caches: Sequence[Path], config_file: Path) -> dict[str, str]:
    """Write pip's `config_file`, and return the variables with which pip uses `download_caches` and no index.

    Return {} if no cache has pip packages.
    """
    candidate_directories = (download_cache / DIRECTORY for download_cache in download_caches)
    directory_urls = [directory.as_uri() for directory in candidate_directories if directory.is_dir()]
    if not directory_urls:
        return {}
    config_file.write_text(f"[global]\nno-index = true\nfind-links = {' '.join(directory_urls)}\n")
    # Bazel runs pip with --isolated, which ignores every other variable.
    return {"PIP_CONFIG_FILE": str(config_file)}


def store_packages(context: BuildContext, bazel_root: Path, download_cache: Path) -> None:
    """Store in `download_cache` the packages that pip fetched below `bazel_root`.

    Each is stored as the wheel or the source archive whose checksum is in the lock files of `context.source`.
    """
    package_directory = download_cache / DIRECTORY
    lock_files = context.source.root.glob("requirements_lock*.txt")
    lock_text = "".join(context.source.read_text(file.name) for file in lock_files)
    for wheel in bazel_root.glob("*/external/*/*.whl"):
        package_directory.mkdir(exist_ok=True)
        is_built_locally = "--hash=" in lock_text and compute_sha256(wheel) not in lock_text
        if is_built_locally:
            _store_source_archive(context, wheel, package_directory)
        else:
            temporary_path = package_directory / f".{wheel.name}.part"
            shutil.copyfile(wheel, temporary_path)
            temporary_path.replace(package_directory / wheel.name)


def _store_source_archive(context: BuildContext, wheel: Path, package_directory: Path) -> None:
    """Download the source archive of `wheel` and its build requirements to `package_directory`.

    Failures are ignored here, because the offline analysis reports the missing packages.
    """

    def download_packages(*arguments: str) -> None:
        pip_command = [context.python, "-m", "pip", "download", "--dest", str(package_directory)]
        context.run_command(*pip_command, *arguments, timeout=DOWNLOAD_TIMEOUT)

    name, version, _, _ = parse_wheel_filename(wheel.name)
    download_packages("--no-deps", "--no-binary", name, f"{name}=={version}")
    build_requirements = set()
    for archive_path in package_directory.glob(f"*-{version}.tar.gz"):
        build_requirements.update(_read_build_requirements(archive_path))
    if build_requirements:
        download_packages(*sorted(build_requirements))
    download_packages(*DEFAULT_BUILD_REQUIREMENTS)


def _read_build_requirements(archive_path: Path) -> list[str]:
    """Return the build requirements in the pyproject.toml of the source archive at `archive_path`."""
    with tarfile.open(archive_path) as archive:
        for member in archive:
            is_pyproject = Path(member.name).parts[1:] == ("pyproject.toml",)
            if is_pyproject and (stream := archive.extractfile(member)):
                return tomli.load(stream).get("build-system", {}).get("requires", [])
    return []
