"""The parse hook, which gives an unchanged TensorFlow easyconfig the easyblocks and parameters of this plugin."""

import re
from typing import Any

from easybuild.framework.easyconfig import CUSTOM

from ebtf.easybuild import parameters

SOURCE_EASYBLOCKS = {None: "TestedTensorFlow", "EB_TensorFlow": "TestedTensorFlow", "PythonBundle": "TensorFlowBundle"}
WHEEL_NAME = re.compile(r"%\(name(lower)?\)s|tensorflow([-_](cpu|gpu|cpu.aws))?", re.IGNORECASE)
WHEEL_EASYBLOCKS = {"PythonPackage": "TensorFlowWheel", "PythonBundle": "TensorFlowWheelBundle"}


def parse_hook(ec: Any, *args: Any, **kwargs: Any) -> None:
    """Switch the easyconfig `ec` to the plugin's easyblock if it installs TensorFlow. Others stay unchanged."""
    if easyblock := _select_easyblock(ec):
        plugin_parameters = get_extra_options(for_wheel=easyblock in WHEEL_EASYBLOCKS.values())
        ec["easyblock"] = easyblock
        # `ec` was parsed for EasyBuild's easyblock, which drops the plugin's parameters. Its empty defaults would
        # mean "no tests" here.
        values = {name: value for name, value in ec.parser.get_config_dict().items() if name in plugin_parameters}
        for name in plugin_parameters:
            if name in ec and (name in values or ec.get_ref(name)):
                values[name] = ec.get_ref(name)
        ec.unknown_keys = [name for name in ec.unknown_keys if name not in values]
        ec.extra_options = {**ec.extra_options, **plugin_parameters}
        ec.extend_params(plugin_parameters, overwrite=True)
        ec.set_keys(values)
        # EasyBuild takes the class from the text of the file, not from the parsed value.
        ec.rawtxt = f"easyblock = '{easyblock}'\n" + re.sub(r"(?m)^easyblock\s*=.*\n", "", ec.rawtxt)


def get_extra_options(for_wheel: bool = False) -> dict[str, list]:
    """Return the plugin's parameters in the form of `EasyBlock.extra_options`, for a wheel if `for_wheel` is true."""
    definitions = parameters.WHEEL_PARAMETERS if for_wheel else parameters.SOURCE_BUILD_PARAMETERS
    return {name: [default, description, CUSTOM] for name, (default, description) in definitions.items()}


def _select_easyblock(ec: Any) -> str | None:
    """Return the plugin's easyblock for `ec`, or None if `ec` is not for TensorFlow or names a custom easyblock."""
    easyblock = ec["easyblock"]
    extensions = ec.get_ref("exts_list")
    if easyblock == "PythonBundle" and any(
        is_tensorflow_source_extension(extension, ec["name"]) for extension in extensions
    ):
        return SOURCE_EASYBLOCKS[easyblock]
    if ec["name"] != "TensorFlow":
        return None
    if easyblock == "PythonBundle":
        return WHEEL_EASYBLOCKS[easyblock] if any(map(_is_tensorflow_wheel_extension, extensions)) else None
    if easyblock == "PythonPackage":
        return WHEEL_EASYBLOCKS[easyblock] if ".whl" in str(ec.get_ref("sources")) else None
    return SOURCE_EASYBLOCKS.get(easyblock)


def _is_tensorflow_wheel_extension(extension: Any) -> bool:
    """Return whether the `exts_list` entry `extension` installs a wheel of TensorFlow."""
    if isinstance(extension, str) or len(extension) < 3:
        return False
    name, _, options = extension[:3]
    return bool(WHEEL_NAME.fullmatch(name)) and _has_wheel_source(options)


def _has_wheel_source(options: dict[str, Any]) -> bool:
    """Return whether the extension with `options` is installed from a wheel."""
    return ".whl" in str([options.get("source_tmpl"), options.get("sources")])


def is_tensorflow_source_extension(extension: Any, bundle_name: str) -> bool:
    """Return whether the `exts_list` entry `extension` compiles TensorFlow, without a custom easyblock."""
    if isinstance(extension, str) or extension[0].replace("%(name)s", bundle_name) != "TensorFlow":
        return False
    options = extension[2] if len(extension) > 2 else {}
    return options.get("easyblock") in (None, "EB_TensorFlow", "TestedTensorFlow") and not _has_wheel_source(options)
