import io
import signal
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_offline

from ebtf.util import logs, redaction

deterministic = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    "text",
    [
        "https_proxy=http://me:s3cret@proxy:3128",
        "HTTP_PROXY='me:s3cret@proxy:3128'",
        "{'all_proxy': 'me:s3cret@proxy:1080'}",
        "Proxy address me:s3cret@proxy:x is not a valid URL",
        "pip install --proxy me:s3cret@proxy:80",
        "http://me:p@s3cret@proxy",
        "http://me:p/s3cret#?@proxy",
        "http://me:12/s3cret@proxy:80",
        "http://me:p@a/s3cret@proxy:80",
        "http://me@site.org:s3cret@proxy",
        r"http://DOMAIN\me:s3cret@proxy",
        "socks5h://:s3cret@proxy",
        "https://s3cret@proxy/",
        "-Dhttps.proxyPassword=s3cret",
        "Proxy-Authorization: Basic s3cret",
        "curl --proxy-user me:s3cret",
        "http://me:s3\x1b[0mcret@proxy",
    ],
)
def test_sanitize_text_masks_password(text):
    sanitized = logs.sanitize_text(text)
    assert "cret" not in sanitized
    assert "***" in sanitized


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org:8080/a@b",
        "http_proxy=http://proxy:3128 mail me@example.org",
        "//a:b depends on @llvm//:support",
        "no_proxy=localhost,127.0.0.1",
        "Error downloading [https://example.org/a] for @a//:b",
    ],
)
def test_redact_leaves_text_without_password_unchanged(text):
    assert redaction.redact(text) == text


@deterministic
@given(st.text("abc019:/@#%!$&=+-._~?", max_size=20), st.sampled_from(["http://", "https_proxy=", "x_proxy=http://"]))
def test_redact_masks_any_password_and_retains_host(password, prefix):
    assert redaction.redact(f"via {prefix}me:Q{password}Z@host:80 now") == f"via {prefix}***@host:80 now"


@deterministic
@given(st.text(st.sampled_from("\x1b[]0;m\a\r\x00\x9b\u202e\udc80a\n\\")))
def test_sanitize_text_removes_control_characters_and_retains_lines(text):
    assert logs.sanitize_text(text).replace("\n", "").isprintable()
    assert logs.sanitize_text(text).count("\n") == text.count("\n")


def test_sanitize_text_removes_escapes_and_retains_their_text():
    assert logs.sanitize_text("\x1b[1;31mred\x1b[0m \x1b]0;title\atext") == "red text"


@deterministic
@given(st.lists(st.integers(0, 50)))
def test_blocks_contain_every_line_and_truncate_only_long_ones(line_lengths):
    lines = [b"x" * length + b"\n" for length in line_lengths]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(logs, "BLOCK_SIZE", 16)
        blocks = list(logs.iter_blocks(io.BytesIO(b"".join(lines))))
    actual_lines = b"".join(blocks).splitlines(keepends=True)
    assert all(block.endswith(b"\n") and len(block) <= 33 for block in blocks)
    assert len(actual_lines) == len(lines)
    assert all(line == actual for line, actual in zip(lines, actual_lines, strict=True) if len(line) <= 16)


def test_excerpt_of_huge_log_contains_start_and_end(tmp_path):
    log = tmp_path / "log"
    with log.open("wb") as stream:
        stream.write(b"first \xff line\n")
        stream.seek(1 << 30)
        stream.write(b"\nlast line\n")
    text = logs.read_excerpt(log, 3000)
    assert text.startswith("first \ufffd line")
    assert text.endswith("last line\n")
    assert "bytes omitted" in text
    assert len(text) < 3100


def test_excerpt_of_any_size_contains_no_part_of_password(tmp_path):
    log_path = tmp_path / "log"
    log_path.write_text("via http://me:s3cret@proxy:3128\n" * 50)
    for max_bytes in range(200):
        excerpt = logs.read_excerpt(log_path, max_bytes)
        assert "s3" not in excerpt
        assert "ret" not in excerpt


def test_excerpt_of_missing_log_states_reason(tmp_path):
    assert logs.read_excerpt(tmp_path / "missing", 100) == "[no log: No such file or directory]"


def test_error_line_of_missing_log_is_empty(tmp_path):
    assert logs.read_error_line(tmp_path / "missing") == ""


def get_error_line(tmp_path, *command):
    """Run `command`, which must fail, in `tmp_path`, and return the error line of its output."""
    result = run_offline(*command, cwd=tmp_path)
    assert result.returncode in (1, -signal.SIGSEGV)
    (tmp_path / "log").write_text(result.stdout + result.stderr)
    return logs.read_error_line(tmp_path / "log")


UNITTEST_PROGRAM = """
import traceback, unittest
class T(unittest.TestCase):
    def test_a(self):
        try: {}["logged"]
        except KeyError: traceback.print_exc()
    def test_b(self):
        with self.assertRaisesRegex(ValueError, "expected"): raise ValueError("other")
    def test_c(self):
        self.fail("second")
unittest.main()
"""


@pytest.mark.parametrize(
    ("program", "expected_line"),
    [
        (UNITTEST_PROGRAM, 'AssertionError: "expected" does not match "other"'),
        ("print('error_codes.cc: no error'); import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("raise SystemExit('gave up')", "gave up"),
        (
            "import faulthandler, os; faulthandler.enable(); os.kill(os.getpid(), 11)",
            "Fatal Python error: Segmentation fault",
        ),
        (
            "import traceback as t\ntry: raise OSError('libx.so')\nexcept OSError: raise ImportError(t.format_exc())",
            "OSError: libx.so",
        ),
    ],
)
def test_error_line_of_python_program_is_its_exception(tmp_path, program, expected_line):
    assert get_error_line(tmp_path, sys.executable, "-c", program) == expected_line


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ('#warning "x: error: harmless"\nint main(void) { return missing; }', "a.c:2:25: error: "),
        ("int f(void); int main(void) { return f(); }", "undefined reference to"),
    ],
)
def test_error_line_of_gcc_is_compiler_or_linker_error(tmp_path, source, expected_text):
    (tmp_path / "a.c").write_text(source)
    assert expected_text in get_error_line(tmp_path, "gcc", "a.c")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected_line"),
    [
        (
            "a_test.cc:7: Failure\nValue of: ok\n  Actual: false\n[  FAILED  ] A.b\nb.cc:9: Failure\n",
            "a_test.cc:7: Failure Value of: ok Actual: false",
        ),
        (
            "2021-01-05 10:00:00.1: F a/b.cc:3] Check failed: n > 0\nFatal Python error: Aborted\n",
            "Check failed: n > 0",
        ),
        (
            "F0105 10:00:00.000000  77 b.cc:3] Check failed: ok\n*** Check failure stack trace: ***\n",
            "Check failed: ok",
        ),
        ("*** Received signal 11 ***\n*** BEGIN STACK TRACE ***\nmain\n", "*** Received signal 11 ***"),
        ("terminate called after throwing 'x'\n  what():  y\n", "terminate called after throwing 'x' what(): y"),
        ("setup.sh: line 3:  42 Illegal instruction  ./t\nbye\n", "setup.sh: line 3: 42 Illegal instruction ./t"),
        ("Loading:\nERROR: no such package 'a'\nLoading: 0 packages\n", "ERROR: no such package 'a'"),
        ("", ""),
    ],
)
def test_error_line_of_native_test_is_its_first_failure(tmp_path, text, expected_line, newline):
    (tmp_path / "log").write_bytes(text.replace("\n", newline).encode())
    assert logs.read_error_line(tmp_path / "log") == expected_line


def test_error_line_in_huge_log_is_found_with_bounded_memory(tmp_path):
    noise = b"x" * 20_000_000 + b"\n" + b"I error_codes.cc:1] fine\n" * 400_000
    (tmp_path / "log").write_bytes(noise + b"a.cc:7: Failure\nwrong\n[  FAILED  ]\n" + noise)
    tracemalloc.start()
    line = logs.read_error_line(tmp_path / "log")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert line == "a.cc:7: Failure wrong"
    assert peak_bytes < 10_000_000
