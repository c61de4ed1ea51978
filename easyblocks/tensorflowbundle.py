"""A bundle of Python packages, one of which is TensorFlow."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easybuild.easyblocks.generic.pythonbundle import PythonBundle
from easybuild.framework.extensioneasyblock import ExtensionEasyBlock
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.environment import restore_env
from easybuild.tools.filetools import change_dir

from easybuild.easyblocks.generic.tensorflowinstallation import TensorFlowInstallation
from easybuild.easyblocks.generic.testedtensorflow import TestedTensorFlow
from ebtf.core.source import SourceTree
from ebtf.easybuild.hook import get_extra_options, is_tensorflow_source_extension
from ebtf.util.files import remove_tree


class TensorFlowBundle(TensorFlowInstallation, PythonBundle):
    """Install TensorFlow as an extension, with the checks first and the tests last."""

    @staticmethod
    def extra_options() -> dict[str, list]:
        """Return PythonBundle's parameters and the plugin's. The TensorFlow extension inherits them."""
        return {**PythonBundle.extra_options(), **get_extra_options()}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not any(is_tensorflow_source_extension(extension, self.name) for extension in self.cfg.get_ref("exts_list")):
            raise EasyBuildError("TensorFlowBundle needs the TensorFlow sources in exts_list. Use PythonBundle.")

    def collect_exts_file_info(self, *args: Any, **kwargs: Any) -> list[dict]:
        """Describe the extensions, and give TensorFlow the plugin's easyblock.

        It is named here and not in exts_list, which --inject-checksums writes back.
        """
        extensions = super().collect_exts_file_info(*args, **kwargs)
        for extension, entry in zip(extensions, self.cfg.get_ref("exts_list"), strict=False):
            if is_tensorflow_source_extension(entry, self.name):
                extension["easyblock"] = TestedTensorFlow.__name__
        return extensions

    @property
    def tensorflow(self) -> TestedTensorFlow:
        """The easyblock of the TensorFlow extension, or a new instance if EasyBuild has not created it yet."""
        for extension in self.ext_instances:
            if isinstance(extension, TestedTensorFlow):
                return extension
        return self._create_extension_instance()

    def _create_extension_instance(self) -> TestedTensorFlow:
        """Create a separate easyblock instance for the TensorFlow extension.

        EasyBuild creates its own only when it installs extensions.
        """
        extensions = self.exts or self.collect_exts_file_info(fetch_files=False, verify_checksums=False)
        index = [extension["name"] for extension in extensions].index("TensorFlow")
        tensorflow = TestedTensorFlow(self, extensions[index])
        earlier_extensions = [other for other in self.other_extensions if other.precedes_tensorflow]
        tensorflow.pending_modules = [name for other in earlier_extensions for name in other.modules]
        return tensorflow

    @contextlib.contextmanager
    def unpack_source(self) -> Iterator[TestedTensorFlow]:
        """Yield TensorFlow unpacked and patched, before any other extension is built. Then delete that source."""
        environment = dict(os.environ)
        working_directory = os.getcwd()
        tensorflow = self._create_extension_instance()
        ExtensionEasyBlock.install_extension(tensorflow, unpack_src=True)
        yield tensorflow
        change_dir(working_directory)
        remove_tree(Path(tensorflow.ext_dir))
        restore_env(environment)

    def unpack_test_source(self) -> SourceTree:
        """Fetch, unpack and patch TensorFlow alone."""
        self.cfg["exts_list"] = [
            entry for entry in self.cfg.get_ref("exts_list") if is_tensorflow_source_extension(entry, self.name)
        ]
        self.fetch_step()
        self.make_builddir()
        tensorflow = self._create_extension_instance()
        ExtensionEasyBlock.install_extension(tensorflow, unpack_src=True)
        return SourceTree(Path(tensorflow.start_dir))

    def configure_step(self) -> None:
        """Run the preflight checks on TensorFlow, before the first extension is built."""
        if self.dry_run:
            self.dry_run_msg("  check the toolchain, Bazel, CUDA, memory and disks, before the first extension")
        else:
            with self.unpack_source() as tensorflow:
                self.raise_on_fatal_findings(tensorflow.run_preflight_checks())
        super().configure_step()
