"""The usage checks on a fake TensorFlow with one fault each. test_real_verify.py runs them on sound, real wheels."""

import os
import shutil
import subprocess
import sys

import pytest
from fakes import write_executable, write_file
from support import get_tool_path

from ebtf.core.records import Status
from ebtf.core.results import BuildInfo
from ebtf.verify.usage.checks import run_usage_checks

TENSORFLOW = """
import contextlib, os, types
__version__ = "2.18.0"
_include = os.path.join(os.path.dirname(__file__), "include")
sysconfig = types.SimpleNamespace(
    get_include=lambda: _include, get_compile_flags=lambda: ["-I" + _include], get_link_flags=list
)
Graph = lambda: types.SimpleNamespace(as_default=contextlib.nullcontext)
Session = lambda: contextlib.nullcontext(types.SimpleNamespace(run=int))
range, reduce_sum = range, sum
"""
CRASH_AFTER_TENSORFLOW = "import os, sys\nif 'tensorflow' in sys.modules: os.abort()\n"
SCRIPT = "#!{python}\nimport sys\nfrom {module} import main\nsys.exit(main())\n"


class FakeModule:
    """A module whose Python finds only the standard library and the directories in `search_path`."""

    def __init__(self, root):
        self.root = root
        self.location = root / "prefix/lib/python/site-packages"
        self.search_path = [self.location]
        self.python = write_executable(root / "python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
        self.install_tensorflow()

    def install(self, name, files, version="1.0", requires=(), scripts=None, location=None):
        """Install the distribution `name` with `files`, and the console `scripts` as {name: module}."""
        location = location or self.location
        metadata_directory = location / f"{name}-{version}.dist-info"
        entry_points = "[console_scripts]\n"
        for path, text in files.items():
            write_file(location / path, text)
        for script, module in (scripts or {}).items():
            write_executable(self.root / "prefix/bin" / script, SCRIPT.format(python=sys.executable, module=module))
            entry_points += f"{script} = {module}:main\n"
        paths = [*files, *(f"../../../bin/{script}" for script in scripts or {})]
        fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {text}" for text in requires)]
        write_file(metadata_directory / "METADATA", "\n".join(["Metadata-Version: 2.1", *fields]))
        write_file(metadata_directory / "RECORD", "".join(f"{path},,\n" for path in paths))
        write_file(metadata_directory / "entry_points.txt", entry_points)

    def install_tensorflow(self, files=None, **options):
        self.install("tensorflow_cpu", {"tensorflow/__init__.py": TENSORFLOW, **(files or {})}, "2.18.0", **options)

    def install_native_package(self, name, code=""):
        self.install(name, {f"{name}/__init__.py": code, f"{name}/_core.so": ""})

    def compile_library(self, path, source):
        argv = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", self.location / path]
        subprocess.run(argv, input=source, text=True, check=True)

    def run_check(self, name, extensions=None, timeout=60, **variables):
        """Run only the check `name`, with the additional environment `variables`, and return its result."""
        build = BuildInfo("2.18.0", python=str(self.python), location=str(self.location), extensions=extensions or {})
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": ":".join(map(str, self.search_path)), **variables}
        label = f"//verify/usage:{name}"
        results = run_usage_checks(build, env, self.root, self.root / "logs", timeout, lambda other: other != label)
        return next(result for result in results if result.label == label)


@pytest.fixture
def module(tmp_path):
    return FakeModule(tmp_path)


def assert_failure(result, expected_text):
    assert result.status is Status.FAILED
    assert expected_text in result.message


def get_case_statuses(result):
    return {case.name: case.status.value for case in result.cases}


class TestRequirements:
    def test_missing_indirect_requirement_is_named(self, module):
        module.install_tensorflow(requires=["keras>=1"])
        module.install("keras", {"keras/__init__.py": ""}, requires=["h5py"])
        assert_failure(module.run_check("requirements"), "keras 1.0 requires h5py, which is not installed")

    def test_mismatched_version_is_named(self, module):
        module.install_tensorflow(requires=["keras (>=3.5)"])
        module.install("keras", {"keras/__init__.py": ""}, version="2.15")
        assert_failure(module.run_check("requirements"), "has version 2.15")

    def test_deleted_package_with_remaining_metadata_is_named(self, module):
        module.install_tensorflow(requires=["h5py"])
        module.install("h5py", {"h5py/__init__.py": ""})
        shutil.rmtree(module.location / "h5py")
        assert_failure(module.run_check("requirements"), "lacks h5py")

    def test_deleted_directory_of_tensorflow_is_named_once(self, module):
        module.install_tensorflow({"tensorflow/include/a.h": "", "tensorflow/include/core/b.h": ""})
        shutil.rmtree(module.location / "tensorflow/include")
        assert module.run_check("requirements").message.endswith("lacks tensorflow/include")

    def test_deleted_init_file_of_namespace_passes(self, module):
        module.install_tensorflow(requires=["protobuf"])
        module.install("protobuf", {"google/__init__.py": "", "google/protobuf/__init__.py": ""})
        (module.location / "google/__init__.py").unlink()
        assert module.run_check("requirements").status is Status.PASSED

    def test_requirement_of_extension_is_checked(self, module):
        module.install("tf_keras", {"tf_keras/__init__.py": ""}, requires=["tensorflow>=2.18", "absent"])
        result = module.run_check("requirements", extensions={"tf-keras": ["tf_keras"]})
        assert [case.name for case in result.failed_cases] == ["absent"]

    def test_requirements_of_other_platforms_and_unused_extras_are_ignored(self, module):
        module.install_tensorflow(requires=['a; python_version < "3"', 'b; extra == "cuda"', "six>=1.0.*"])
        module.install("six", {"six.py": ""})
        assert get_case_statuses(module.run_check("requirements")) == {"tensorflow-cpu": "passed", "six": "passed"}


class TestShadowing:
    @pytest.fixture
    def user_directory(self, module):
        module.install_tensorflow(requires=["gast"])
        module.install("gast", {"gast/__init__.py": ""})
        module.search_path.insert(0, module.root / "user")
        return module.root / "user"

    def test_other_version_before_the_module_is_named(self, module, user_directory):
        module.install("gast", {"gast/__init__.py": ""}, version="2.0", location=user_directory)
        assert_failure(module.run_check("shadowing"), f"gast 2.0 in {user_directory} shadows")

    def test_file_without_metadata_is_named(self, module, user_directory):
        write_file(user_directory / "gast.py", "")
        assert_failure(module.run_check("shadowing"), "gast of an unknown version")

    def test_other_version_after_the_module_passes(self, module, user_directory):
        module.install("gast", {"gast/__init__.py": ""}, version="2.0", location=user_directory)
        module.search_path.reverse()
        assert module.run_check("shadowing").status is Status.PASSED


class TestScripts:
    def test_tensorboard_without_pkg_resources_fails(self, module):
        module.install_tensorflow(requires=["tensorboard"])
        module.install(
            "tensorboard", {"tensorboard.py": "import pkg_resources"}, scripts={"tensorboard": "tensorboard"}
        )
        assert_failure(module.run_check("scripts"), "tensorboard: ModuleNotFoundError: No module named 'pkg_resources'")

    @pytest.mark.parametrize(("requires", "expected_status"), [([], "skipped"), (["tensorboard"], "failed")])
    def test_script_of_missing_tensorboard_fails_only_if_required(self, module, requires, expected_status):
        module.install_tensorflow(requires=requires, scripts={"tensorboard": "tensorboard.main"})
        assert get_case_statuses(module.run_check("scripts")) == {"tensorboard": expected_status}

    def test_script_that_exits_with_error_fails(self, module):
        module.install_tensorflow({"tensorflow/tool.py": "main = lambda: 1"}, scripts={"toco": "tensorflow.tool"})
        assert_failure(module.run_check("scripts"), "toco: --help exits with 1")

    def test_missing_interpreter_is_named(self, module):
        module.install_tensorflow(scripts={"toco": "tensorflow.tool"})
        write_executable(module.root / "prefix/bin/toco", "#!/removed/bin/python\n")
        assert_failure(module.run_check("scripts"), "/removed/bin/python")

    def test_deleted_script_is_named(self, module):
        module.install_tensorflow(scripts={"toco": "tensorflow.tool"})
        (module.root / "prefix/bin/toco").unlink()
        assert_failure(module.run_check("scripts"), "toco: this script of tensorflow-cpu is missing")


class TestExtensions:
    def test_library_that_aborts_fails_only_its_case(self, module):
        module.compile_library("tensorflow/a.so", "void abort(void); void PyInit_a(void) { abort(); }")
        module.compile_library("tensorflow/b.so", "int value;")
        result = module.run_check("extensions")
        assert_failure(result, "tensorflow/a.so: crashed with SIGABRT")
        assert get_case_statuses(result) == {"tensorflow/a.so": "failed", "tensorflow/b.so": "passed"}

    def test_library_with_undefined_function_fails(self, module):
        module.compile_library("tensorflow/a.so", "void absent(void); void call(void) { absent(); }")
        assert_failure(module.run_check("extensions"), "undefined symbol: absent")

    def test_missing_extension_of_easyconfig_is_named(self, module):
        assert_failure(module.run_check("extensions", extensions={"google-pasta": ["pasta"]}), "google-pasta: Module")

    def test_timeout_names_the_case(self, module):
        write_file(module.location / "hung.py", "import time; time.sleep(600)")
        result = module.run_check("extensions", extensions={"hung": ["hung"]}, timeout=3)
        assert (result.status, result.message) == (Status.TIMED_OUT, "hung: timed out after 3 s")

    def test_crash_in_interpreter_shutdown_fails(self, module):
        write_file(module.location / "tensorflow/__init__.py", "import atexit, os; atexit.register(os.abort)")
        assert_failure(module.run_check("extensions"), "crashed: Aborted during the interpreter's shutdown")


class TestImportOrder:
    @pytest.fixture(autouse=True)
    def install_sound_package(self, module):
        module.install_native_package("sound")

    def test_crash_after_tensorflow_is_reported_with_both_orders(self, module):
        module.install_native_package("triton", CRASH_AFTER_TENSORFLOW)
        result = module.run_check("import_order")
        expected = "`import tensorflow, triton` fails (crashed: Aborted); `import triton, tensorflow` works"
        assert_failure(result, expected)
        assert get_case_statuses(result) == {"sound": "passed", "triton": "failed"}

    def test_package_that_crashes_the_import_of_tensorflow_is_found(self, module):
        module.install_native_package("root")
        module.install_tensorflow({"tensorflow/__init__.py": f"{TENSORFLOW}\nif 'root' in os.sys.modules: os.abort()"})
        result = module.run_check("import_order")
        assert_failure(result, "`import tensorflow, root` works; `import root, tensorflow` fails")
        assert get_case_statuses(result) == {"root": "failed", "sound": "passed"}

    @pytest.mark.parametrize(("requires", "expected_status"), [([], "skipped"), (["h5py"], "failed")])
    def test_package_that_never_imports_fails_only_if_required(self, module, requires, expected_status):
        module.install_tensorflow(requires=requires)
        module.install_native_package("h5py", "raise ImportError('libhdf5.so')")
        assert get_case_statuses(module.run_check("import_order")) == {"h5py": expected_status, "sound": "passed"}


class TestCustomOp:
    def test_missing_include_directory_fails_without_compiler(self, module):
        assert_failure(module.run_check("custom_op", PATH="/nonexistent"), "tensorflow/include does not exist")

    def test_missing_indirect_header_is_named(self, module):
        header_path = "tensorflow/include/tensorflow/core/framework/common_shape_fns.h"
        module.install_tensorflow({header_path: '#include "tsl/float8.h"\n'})
        assert_failure(module.run_check("custom_op"), "tsl/float8.h: No such file")

    def test_node_without_compiler_skips(self, module):
        module.install_tensorflow({"tensorflow/include/a.h": ""})
        assert module.run_check("custom_op", PATH="/nonexistent").status is Status.SKIPPED


class TestKeras:
    def test_keras_that_nothing_requires_is_skipped(self, module):
        assert module.run_check("keras").status is Status.SKIPPED

    def test_required_keras_that_does_not_work_fails(self, module):
        module.install_tensorflow(requires=["keras"])
        assert module.run_check("keras").status is Status.FAILED

    def test_legacy_variable_without_tf_keras_fails(self, module):
        result = module.run_check("tf_keras", TF_USE_LEGACY_KERAS="1")
        assert_failure(result, "TF_USE_LEGACY_KERAS=1 selects tf_keras, which is not installed")


def test_tensorflow_that_depends_on_sys_prefix_fails_in_virtual_environment(module):
    module.python = get_tool_path("tensorflow-2.4/bin/python")  # unlike sys.executable, never a virtual environment
    module.install_tensorflow(
        {"tensorflow/__init__.py": "import sys; open(sys.prefix + '/include/python3.8/Python.h')"}
    )
    assert_failure(module.run_check("venv"), "in a virtual environment: FileNotFoundError")
