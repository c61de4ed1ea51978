"""Properties of the parsers of response files, tool arguments and Bazel options."""

import os
import re
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from ebtf.compile.cache.arguments import find_nested_references, find_path_references, split_response_file
from ebtf.compile.cache.option_scopes import extract_shell_options, group_arguments

DETERMINISTIC = settings(max_examples=100, derandomize=True, deadline=None, database=None)
SYNTAX_TEXT = st.lists(
    st.sampled_from([*"@-=,:/\\'\" \n(){}$a\0", "-Wl,", "-I", "--copt=", "INPUT(", "*cc1:\n", "%include <"])
).map("".join)
PATHS = st.from_regex(r"(/[a-z][a-z0-9_.+-]{0,6}){1,3}", fullmatch=True)
INPUT_FORMS = ["{}", "@{}", "-T{}", "-Wl,-T,{}", "-Wl,--script={}", "-Wa,@{}", "-fnew-option={}", "-fnew=key={}"]


def find_paths(arguments, files=None):
    return {reference.path for reference in find_path_references(arguments, lambda path: (files or {}).get(path, ""))}


@DETERMINISTIC
@given(st.lists(st.text("ab \t\n'\"\\@", min_size=1)))
def test_split_response_file_inverts_escaping(arguments):
    text = "\n".join(re.sub(r"\W", r"\\\g<0>", argument) for argument in arguments)
    assert split_response_file(text) == arguments


def test_split_response_file_agrees_with_gcc_on_quotes(tmp_path):
    text = """ -DA='one two'\t"-DB=it's"\n-DC=a\\ b '-DD=x\\'y\\'z' -DE="p"'q'r """
    (tmp_path / "flags").write_text(text)

    def get_macros(*arguments):
        return subprocess.check_output(["gcc", "-w", "-E", "-dM", "-xc", os.devnull, *arguments])

    assert get_macros(*split_response_file(text)) == get_macros(f"@{tmp_path}/flags")


@DETERMINISTIC
@given(PATHS, st.sampled_from(INPUT_FORMS), st.integers(0, 3))
def test_find_path_references_finds_path_at_any_response_file_depth(path, form, depth):
    argument = form.format(path)
    files = {}
    for level in range(depth):
        files[f"level{level}"] = f"-O2 '{argument}' @level{level}"
        argument = f"@level{level}"
    assert path in find_paths(["-g", argument], files)


@DETERMINISTIC
@given(PATHS, st.sampled_from(["-Wl,-Map={}", "-Wl,-rpath,{}", "-Wp,-MD,{}", "-MF{}", "-fprofile-generate={}"]))
def test_find_path_references_omits_outputs_and_keeps_next_argument(path, form):
    assert find_paths([form.format(path), "/INPUT"]) == {"/INPUT"}


@DETERMINISTIC
@given(SYNTAX_TEXT)
def test_parsers_accept_malformed_text(text):
    references = [*find_path_references([text], lambda _: text), *find_nested_references(text, {}, lambda _: text)]
    assert all(isinstance(reference.path, str) for reference in references)
    groups = group_arguments([f"--copt={text}", *extract_shell_options(text, {})], {})
    assert groups["--copt="][0] == text
