"""Preflight check for a system library that loads libzstd, whose symbols TensorFlow's own copy would replace."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ebtf.compile.context import BuildContext, Finding
from ebtf.compile.syslibs import get_requested_names, select_system_libs
from ebtf.compile.system_build_files import read_system_library_usage
from ebtf.core.results import BuildInfo
from ebtf.core.versions import parse_version
from ebtf.exclusions import Policy
from ebtf.host.node import Node

AUDIT_LABEL = "//verify/audit:exported_symbols"
VERSION_SCRIPT = "tensorflow/tf_framework_version_script.lds"


def check_zstd_conflict(context: BuildContext) -> Iterator[Finding]:
    """Yield a finding for each system library of `context` that would fail AUDIT_LABEL after the compilation."""
    source = context.source
    bundles_zstd = "net_zstd" in source.read_text("tensorflow/workspace2.bzl")
    if parse_version(context.version) < (2, 15) or not bundles_zstd or "ZSTD" in source.read_text(VERSION_SCRIPT):
        return
    libs = select_system_libs(context)
    for name, library in sorted(read_system_library_usage(source, get_requested_names(context, libs)).items()):
        if zstd_path := _find_interposable_zstd(context, libs.library_dirs, library.link_names):
            policy = Policy.load(BuildInfo(context.version), Node.detect())
            yield Finding(
                "system libraries",
                f"{name} loads {zstd_path}, which would call the other zstd release that TensorFlow exports. "
                "A package that uses libzstd after TensorFlow's import can then hang or crash.",
                f"Rebuild {name} without zstd (for cURL: --without-zstd), or remove it from the dependencies.",
                fatal=context.verify_installation and policy.must_pass(AUDIT_LABEL, ["cpu"]),
            )


def _find_interposable_zstd(context: BuildContext, directories: Sequence[str], link_names: Sequence[str]) -> str:
    """Return the libzstd that `link_names` in `directories` load, or "" if there is none or it binds to itself."""
    if not link_names:
        return ""
    options = [option for directory in directories for option in (f"-L{directory}", f"-Wl,-rpath,{directory}")]
    options += ["-Wl,--no-as-needed", *(f"-l{name}" for name in link_names)]
    with tempfile.TemporaryDirectory() as directory:
        probe_path = os.path.join(directory, "probe.so")
        context.run_command(context.cxx, "-shared", "-fPIC", "-xc++", os.devnull, "-o", probe_path, *options)
        result = replace(context, env={**context.env, "LD_DEBUG": "bindings"}).run_command("ldd", "-r", probe_path)
    # A library that was linked with -Bsymbolic has no such relocation.
    match = re.search(r"binding file (\S*/libzstd\S*) .* symbol `ZSTD_", result.stdout)
    return match[1] if match else ""
