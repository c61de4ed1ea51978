"""A site for the miniature in the layout of current releases, with its own package index."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import support
from sites import Site

from ebtf.util.files import compute_sha256

OVERLAY_DIRECTORY = Path(__file__).with_name("modern")
WITH_HTTP_SERVER = 'python -m http.server --bind 127.0.0.1 --directory "$1" 8123 & trap "kill $!" EXIT; "${@:2}"'
# As in 2.21, the site's compiler is used only on request. Here, any other is an error.
DOWNLOADED_COMPILER = "build --copt=-Dint=downloaded_compiler\nbuild:clang_local --copt=-Uint\n"
BACKEND = """
import os, shutil
def build_wheel(directory, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy("minisockets-1-py3-none-any.whl", directory))
"""


def build_wheel_content(name, code, requirements=()):
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1"]
    metadata += [f"Requires-Dist: {other}" for other in requirements]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{name}/__init__.py", code)
        archive.writestr(f"{name}-1.dist-info/METADATA", "\n".join(metadata) + "\n")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return content.getvalue()


class ModernSite(Site):
    def __init__(self, root, bazel):
        super().__init__(root, bazel)
        shutil.rmtree(self.source_directory / "tensorflow/tools/pip_package")
        shutil.copytree(OVERLAY_DIRECTORY, self.source_directory, dirs_exist_ok=True)
        self.append_to_source(".bazelrc", DOWNLOADED_COMPILER)
        package = self.source_directory / "tensorflow/__init__.py"
        package.write_text(package.read_text().replace("2.4.0", "2.18.1"))
        self.edit_easyconfig("version = '2.4.0'", "version = '2.18.1'")
        self.prefix = self.prefix.with_name("2.18.1-miniature")
        self.module_file = self.module_file.with_name("2.18.1-miniature.lua")
        self.write_module("zlib", "1", self.root / "software/zlib")
        self.edit_easyconfig("('snappy', 'demo')", "('snappy', 'demo'), ('zlib', 'demo')")
        self.index = self.root / "index"
        self._fill_index()

    def _fill_index(self):
        """Add a wheel, and a source package that needs a third package to build, as lit and jax do."""
        self.index.mkdir()
        picker = self.index / "minipicker-1-py3-none-any.whl"
        picker.write_bytes(build_wheel_content("minipicker", "from minisockets import PORT"))
        (self.index / "minibackend-1-py3-none-any.whl").write_bytes(build_wheel_content("minibackend", BACKEND))
        source = self.root / "minisockets-1"
        source.mkdir()
        (source / "minisockets-1-py3-none-any.whl").write_bytes(build_wheel_content("minisockets", "PORT = 7"))
        (source / "pyproject.toml").write_text('[build-system]\nrequires=["minibackend"]\nbuild-backend="minibackend"')
        sockets = self.index / "minisockets-1.tar.gz"
        with tarfile.open(sockets, "w:gz") as archive:
            archive.add(source, source.name)
        lock = f"minipicker==1 --hash=sha256:{compute_sha256(picker)}\n"
        lock += f"minisockets==1 --hash=sha256:{compute_sha256(sockets)}\n"
        (self.source_directory / "requirements_lock.txt").write_text(lock)
        (self.root / "pip.conf").write_text("[global]\nno-index = true\nfind-links = http://127.0.0.1:8123/\n")

    def run_fetch(self):
        """Run `ebtf fetch` as on a login node, where the index can be reached."""
        self.create_source_archive()
        env = {**self.env, "PIP_CONFIG_FILE": self.root / "pip.conf", "PIP_FIND_LINKS": "http://127.0.0.1:8123/"}
        command = self.bin / "ebtf", "fetch", self.easyconfig
        return support.run_offline("bash", "-c", WITH_HTTP_SERVER, "-", self.index, *command, env=env)
