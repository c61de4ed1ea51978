"""`ebtf fetch` stores archives and git repositories, so that eb needs no network access."""

import shutil
import subprocess

import fakes
import pytest
import support
from modern_site import WITH_HTTP_SERVER
from sites import Site

from ebtf.core.records import Status
from ebtf.util.files import compute_sha256

ARCHIVE_URL = "http://127.0.0.1:8123/extra.tar.gz"
GIT_URL = "http://127.0.0.1:8124/cloned.git"
REPOSITORIES = """
load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")
load("@bazel_tools//tools/build_defs/repo:git.bzl", "git_repository")
http_archive(name = "extra", urls = ["{archive_url}"], sha256 = "{checksum}", strip_prefix = "extra")
git_repository(name = "cloned", remote = "{git_url}", commit = "{commit}")
git_repository(name = "unused", remote = "http://127.0.0.1:8124/unused.git", tag = "1")
"""


def commit_files(directory):
    """Make `directory` a git repository with its files, and return the commit."""
    (directory / "WORKSPACE").touch()
    script = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm files && git rev-parse HEAD"
    return subprocess.check_output(script, shell=True, cwd=directory, text=True).strip()


@pytest.fixture(params=["4-warm", "7-warm"])  # Bazel 7 also matches a stored file by its URL
def site(request, tmp_path):
    """A site with a test that needs an archive and a git repository, whose files are in mirror/."""
    site = Site(tmp_path, request.param)
    mirror = tmp_path / "mirror"
    fakes.write_file(mirror / "extra/BUILD", 'exports_files(["data.txt"])')
    fakes.write_file(mirror / "extra/data.txt", "only a test needs this")
    subprocess.run(["tar", "czf", "extra.tar.gz", "extra"], cwd=mirror, check=True)
    values = {"checksum": compute_sha256(mirror / "extra.tar.gz"), "commit": commit_files(mirror / "extra")}
    site.append_to_source("WORKSPACE", REPOSITORIES.format(archive_url=ARCHIVE_URL, git_url=GIT_URL, **values))
    site.add_test("extra_test", "int main() {}", data=["@extra//:data.txt", "@cloned//:data.txt"])
    # As in 2.20, Bazel rejects the BUILD file if this command runs twice.
    prebuildopts = """sed -i "s/name = 'extra_test',/& linkstatic = True,/" tensorflow/core/BUILD && """
    site.set_parameters(test_targets=["//tensorflow/core:extra_test"], prebuildopts=prebuildopts)
    return site


def test_missing_downloads_are_named_before_compilation(site):
    result = site.assert_rejected(ARCHIVE_URL)
    assert f"{GIT_URL} (for git)" in result.stdout
    assert "ebtf fetch" in result.stdout
    assert not site.has_compiled_objects()


def test_build_after_fetch_needs_no_network_even_if_url_changed(site):
    mirror = site.root / "mirror"
    # git's URL rewriting replaces a server, for this command alone.
    fakes.write_file(site.root / "config/git/config", f'[url "{mirror}/extra"]\ninsteadOf = {GIT_URL}\n')
    env = {**site.env, "XDG_CONFIG_HOME": site.root / "config"}
    site.create_source_archive()
    command = site.bin / "ebtf", "fetch", site.easyconfig
    result = support.run_offline("bash", "-c", WITH_HTTP_SERVER, "-", mirror, *command, env=env)
    assert result.returncode == 0, result.stderr
    assert not site.module_file.exists()

    shutil.rmtree(mirror)
    workspace = site.source_directory / "WORKSPACE"
    workspace.write_text(workspace.read_text().replace(ARCHIVE_URL, "http://127.0.0.1:8123/moved.tar.gz"))
    site.assert_success()
    assert site.load_records()["extra_test"].status is Status.PASSED
