"""A site that installs a fake TensorFlow from a wheel. It needs no compile, so eb takes a few seconds."""

import zipfile

import fakes
import support
from sites import Site

EASYCONFIG = """
easyblock = 'TensorFlowWheelBundle'
name = 'TensorFlow'
version = '2.4.0'
versionsuffix = '-miniature'
homepage = description = 'a wheel'
toolchain = SYSTEM
dependencies = [('Python', SYS_PYTHON_VERSION)]
sanity_pip_check = False
verify_installation = False
exts_list = [(name, version, {'easyblock': 'PythonPackage', 'source_tmpl': 'tensorflow-2.4.0-py3-none-any.whl'})]
"""
MATH_OPS = """
def add(a, b):
    import operators
    return operators.add(a, b)
"""


def write_wheel(directory, name, version, files):
    """Write a wheel that installs `files`, a dictionary of contents by path, and return its file name."""
    dist_info = f"{name}-{version}.dist-info"
    metadata = {
        f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{dist_info}/RECORD": "",
    }
    file_name = f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(directory / file_name, "w") as archive:
        for path, content in {**files, **metadata}.items():
            archive.writestr(path, content)
    return file_name


class WheelSite(Site):
    """`tensorflow.edition` identifies the wheel. Its `add` comes from the module `operators` of a dependency."""

    def __init__(self, root, **options):
        super().__init__(root, with_exclusions=False, **options)
        self.easyconfig.write_text(EASYCONFIG)
        self.set_edition(1)

    def set_edition(self, edition):
        files = {
            "tensorflow/__init__.py": f"{fakes.TENSORFLOW.replace('True', 'False')}edition = {edition}\n",
            "tensorflow/lazy.py": f"edition = {edition}\n",
            "tensorflow/python/__init__.py": "",
            "tensorflow/python/math_ops.py": MATH_OPS,
        }
        write_wheel(self.root / "sources", "tensorflow", "2.4.0", files)

    def set_parameters(self, **parameters):
        with self.easyconfig.open("a") as file:
            file.writelines(f"{name} = {value!r}\n" for name, value in parameters.items())

    def add_extension(self, name, files, **options):
        """Append to exts_list a wheel that installs `files`. Its import name is that of the first file."""
        source = write_wheel(self.root / "sources", name, "1", files)
        options = {"source_tmpl": source, "modulename": next(iter(files)).removesuffix(".py"), **options}
        with self.easyconfig.open("a") as file:
            file.write(f"exts_list += [({name!r}, '1', {options!r})]\n")

    def use_operators(self, version, expression):
        """Depend on a module whose `operators.add(a, b)` returns `expression`."""
        directory = self.root / "software/operators" / version
        fakes.write_file(directory / "operators.py", f"def add(a, b):\n    return {expression}\n")
        fakes.write_file(
            self.root / "modules/all/operators" / version, f"#%Module\nprepend-path PYTHONPATH {directory}\n"
        )
        with self.easyconfig.open("a") as file:
            file.write(f"dependencies = [('Python', SYS_PYTHON_VERSION), ('operators', {version!r})]\n")

    def enable_tests(self):
        """Run the miniature's test of `add` on the wheel, with Bazel."""
        self.set_parameters(test_source="miniature.tar.gz", builddependencies=[("Bazel", "demo")])
        self.set_parameters(test_targets=["//tensorflow/python:math_ops_test"])

    def write_hooks(self, code):
        """Write a file of EasyBuild hooks, and return the option that loads it."""
        (self.root / "hooks.py").write_text(code)
        return f"--hooks={self.root}/hooks.py"

    def run_with_module(self, script, **env):
        """Run a shell `script` after `module load`, and return what it prints."""
        functions = 'module() { eval "$($LMOD_CMD bash "$@")"; }; module load TensorFlow; '
        result = support.run_offline("bash", "-ec", functions + script, env={**self.variables, **env}, cwd="/")
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()
