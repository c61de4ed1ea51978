"""Make a small HPC site for the miniature: sources, and modules for the tools on this machine.

python examples/minisite.py DIRECTORY BAZEL   prints the shell commands that point eb at the new site
"""

import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent


class Site:
    def __init__(self, root: Path, bazel: Path, python_prefix: Path = Path(sys.prefix)) -> None:
        self.root = root.absolute()
        self.source_directory = self.root / "tensorflow-miniature"
        self.prefix = self.root / "software/TensorFlow/2.4.0-miniature"
        self.snappy = self.root / "software/snappy"
        shutil.copytree(EXAMPLES / "miniature", self.source_directory, dirs_exist_ok=True)
        self.create_source_archive()
        self.install_snappy(header=1, library=1)
        (self.root / "software/Bazel/bin").mkdir(parents=True, exist_ok=True)
        (self.root / "software/Bazel/bin/bazel").unlink(missing_ok=True)
        (self.root / "software/Bazel/bin/bazel").symlink_to(bazel.absolute())
        version = subprocess.check_output([bazel, "--version"], text=True).split()[1].rstrip("-")
        self.write_module("Bazel", version, self.root / "software/Bazel", PATH="bin")
        version = subprocess.check_output([python_prefix / "bin/python", "--version"], text=True).split()[1]
        self.write_module("Python", version, python_prefix, PATH="bin")
        self.write_module("snappy", "1", self.snappy, CPATH="include", LIBRARY_PATH="lib")

    @property
    def variables(self) -> dict[str, str]:
        return {"EASYBUILD_PREFIX": str(self.root), "MODULEPATH": str(self.root / "modules/all")}

    def create_source_archive(self) -> None:
        """Pack `source_directory` into the source path. Call this again after changing it."""
        (self.root / "sources").mkdir(exist_ok=True)
        with tarfile.open(self.root / "sources/miniature.tar.gz", "w:gz") as archive:
            archive.add(self.source_directory, self.source_directory.name)

    def install_snappy(self, header: int, library: int) -> None:
        """Install a fake snappy whose header and library report the versions `header` and `library`."""
        for subdirectory in ("include", "lib"):
            (self.snappy / subdirectory).mkdir(parents=True, exist_ok=True)
        declarations = f'#define SNAPPY_EDITION {header}\nextern "C" int snappy_edition();\n'
        (self.snappy / "include/snappy.h").write_text(declarations)
        code = f"int snappy_edition(void) {{ return {library}; }}"
        command = "gcc -fPIC -c -xc - -o snappy.o && ar rcs libsnappy.a snappy.o && rm snappy.o"
        subprocess.run(command, shell=True, cwd=self.snappy / "lib", input=code, text=True, check=True)

    def write_module(self, name: str, version: str, root: Path, **paths: str) -> None:
        lines = ["#%Module", f"setenv EBROOT{name.upper()} {{{root}}}", f"setenv EBVERSION{name.upper()} {version}"]
        lines += [f"prepend-path {variable} {{{root / subdirectory}}}" for variable, subdirectory in paths.items()]
        file = self.root / "modules/all" / name / (version if name == "Python" else "demo")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    site = Site(Path(sys.argv[1]), Path(sys.argv[2]))
    print("export", shlex.join(f"{key}={value}" for key, value in site.variables.items()))
