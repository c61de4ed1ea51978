"""Check that a custom op compiles with the flags of tf.sysconfig, loads and runs."""

import os
import re
import shlex
import subprocess
from typing import List

import tensorflow

from ebtf.worker.errors import CheckFailedError, CheckSkipped

SOURCE_PATH = os.path.join(os.path.dirname(__file__), "custom_op.cc")
TENSORFLOW_VERSION = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
# A later option from tf.sysconfig overrides this one.
STANDARD_OPTION = "-std=c++17" if TENSORFLOW_VERSION >= (2, 10) else "-std=c++14"


def check_custom_op() -> None:
    """Compile custom_op.cc in the working directory, load it, and compare the op's output with the expected one."""
    tf = getattr(getattr(tensorflow, "compat", None), "v1", tensorflow)
    include_directory = tf.sysconfig.get_include()
    if not os.path.isdir(include_directory):
        raise CheckFailedError(f"TensorFlow's C++ headers are missing: {include_directory} does not exist")
    library_path = os.path.abspath("custom_op.so")
    options = ["-shared", "-fPIC", "-w", "-DNDEBUG", STANDARD_OPTION, *tf.sysconfig.get_compile_flags()]
    _run_compiler([*_find_compiler(), *options, SOURCE_PATH, "-o", library_path, *tf.sysconfig.get_link_flags()])
    if os.statvfs(library_path).f_flag & os.ST_NOEXEC:
        raise CheckSkipped("the op compiles, but cannot be loaded from a TMPDIR that is mounted with noexec")
    with tf.Graph().as_default(), tf.Session() as session:
        values = session.run(tf.load_op_library(library_path).ebtf_double([1.5, -2.0])).tolist()
    if values != [3.0, -4.0]:
        raise CheckFailedError(f"the custom op returns {values}, expected [3.0, -4.0]")


def _find_compiler() -> List[str]:
    """Return the command of the first C++ compiler that supports STANDARD_OPTION. Raise CheckSkipped if none does."""
    for command in filter(None, [["g++"], shlex.split(os.environ.get("CXX", "")), ["c++"], ["clang++"]]):
        argv = [*command, STANDARD_OPTION, "-fsyntax-only", "-xc++", "-"]
        try:
            if subprocess.run(argv, input=b"#include <cstdint>\n").returncode == 0:
                return command
        except OSError:
            continue
    raise CheckSkipped(f"there is no C++ compiler for {STANDARD_OPTION} on PATH or in CXX")


def _run_compiler(argv: List[str]) -> None:
    """Run `argv` and log its output. Raise CheckFailedError with the first error if it fails."""
    print(" ".join(map(shlex.quote, argv)), flush=True)
    env = dict(os.environ, LC_ALL="C")
    process = subprocess.run(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    print(process.stdout, flush=True)
    if process.returncode:
        match = re.search(r"(?:error|\bld[.\w]*): (.+)", process.stdout)
        reason = match.group(1) if match else f"exit code {process.returncode}"
        raise CheckFailedError(f"a custom op does not compile with the flags of tf.sysconfig: {reason}")
