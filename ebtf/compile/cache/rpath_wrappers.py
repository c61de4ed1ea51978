"""Give EasyBuild's RPATH wrappers a stable path. Bazel repeats every action if a tool's path or $PATH changes."""

import os
import re
import shutil
from pathlib import Path

_BINUTILS = ("ar", "as", "dwp", "ld.bfd", "ld.gold", "nm", "objcopy", "objdump", "ranlib", "strip")
# With `eb --debug` a wrapper logs to EasyBuild's temporary directory, and fails on a node that does not have it.
_LOG_REDIRECTION = re.compile(rb">> *'?[^'\n]*/rpath_wrapper_[^'\n]*\.log'?")


def is_wrapper_directory(directory: str) -> bool:
    """Return whether `directory` contains an RPATH wrapper. EasyBuild creates it under a new path in every run."""
    return Path(directory).name.endswith("_wrapper")


def copy_wrappers(search_path: str, target_directory: Path) -> str:
    """Copy the wrapper directories in `search_path`, a value of $PATH, to `target_directory`. Return the new $PATH."""
    directories = search_path.split(os.pathsep)
    for index, directory in enumerate(directories):
        stable_directory = target_directory / Path(directory).name
        if is_wrapper_directory(directory) and os.path.isdir(directory) and not stable_directory.exists():
            _copy_wrapper_directory(directory, stable_directory)
            directories[index] = str(stable_directory)
    new_search_path = os.pathsep.join(directories)

    linker_directory = target_directory / "ld_wrapper"
    if linker_directory.exists():  # TensorFlow expects all of binutils in the directory of ld
        for tool_name in _BINUTILS:
            if tool_path := shutil.which(tool_name, path=new_search_path):
                (linker_directory / tool_name).symlink_to(tool_path)
    return new_search_path


def _copy_wrapper_directory(directory: str, stable_directory: Path) -> None:
    """Copy `directory` to `stable_directory`, update that path inside its scripts, and disable their logging."""
    shutil.copytree(directory, stable_directory)
    for script in stable_directory.iterdir():
        content = script.read_bytes().replace(os.fsencode(directory), os.fsencode(stable_directory))
        script.write_bytes(_LOG_REDIRECTION.sub(b">> /dev/null", content))
