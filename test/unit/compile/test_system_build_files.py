"""The libraries to link are read from the system BUILD files, and probed with the real compiler."""

import os
import sys

import support
from hypothesis import given, settings
from hypothesis import strategies as st

from ebtf.compile.context import BuildContext, Dependency
from ebtf.compile.system_build_files import parse_link_names
from ebtf.core.source import SourceTree
from ebtf.preflight.check_syslibs import check_system_libraries

RULE = """cc_library(
    name = "{name}",
    linkopts = ["-l{name}", "-pthread"] + select({{
        ":numa": ["-lconditional"],
        "//conditions:default": [],
    }}),
    deps = [":{dependency}"],
)
"""


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.from_regex(r"[a-z][a-z0-9_+-]{0,5}", fullmatch=True), min_size=1, unique=True), st.data())
def test_parse_link_names_returns_unconditional_libraries_of_dependencies(names, data):
    dependencies = [*names[1:], names[-1]]
    rules = [RULE.format(name=name, dependency=other) for name, other in zip(names, dependencies, strict=True)]
    index = data.draw(st.integers(0, len(names) - 1))
    assert parse_link_names("\n".join(rules), [names[index]]) == sorted(names[index:])


def test_check_rejects_miniature_with_empty_snappy_module(tmp_path):
    compiler_options = {"CXXFLAGS": f"-nostdinc -I{tmp_path}"}  # hides any snappy.h of the operating system
    source = SourceTree(support.REPO / "examples/miniature")
    dependencies = {"snappy": Dependency("snappy", "1", tmp_path)}
    context = BuildContext(
        source=source,
        version="2.4.0",
        env=os.environ | compiler_options,
        builddir=tmp_path,
        installdir=tmp_path,
        dependencies=dependencies,
        python=sys.executable,
    )
    (finding,) = check_system_libraries(context)
    assert finding.fatal
    assert "cannot include snappy.h (snappy.h: No such file or directory)" in finding.cause
    assert f"Reinstall snappy: {tmp_path}" in finding.remedy
