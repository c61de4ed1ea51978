import signal

import pytest

from ebtf.core.records import BUILD_TREE, AppliedExclusion, CaseResult, Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.util import redaction

# A background job ignores these signals, and the subprocesses that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

UNTRUSTED_TEXT = "\x1b[31m<script>document.title='owned'</script>]]>&\x00\x07 http://me:s3cret@proxy {{ 7 * 7 }}"


@pytest.fixture(autouse=True)
def reset_redaction(monkeypatch):
    monkeypatch.setattr(redaction, "_registry", redaction._Registry())


@pytest.fixture
def make_run(tmp_path):
    """Return a function that creates a `RunResults` with `records` in the directory `name` below `tmp_path`."""

    def create_run(*records, name="run", cpu="zen3", **fields):
        output_directory = tmp_path / name
        output_directory.mkdir(exist_ok=True)
        node = Node("n1", "x86_64", microarchitecture=cpu)
        return RunResults(BuildInfo("2.4.0"), node, list(records), output_directory=output_directory, **fields)

    return create_run


@pytest.fixture
def mixed_status_run(make_run):
    """A run with a record of every status, and UNTRUSTED_TEXT in every field that a test or a site controls."""
    exclusion = AppliedExclusion("known", "fail", f"Needs AVX-512. {UNTRUSTED_TEXT}", link="javascript:alert(1)")
    records = [
        TestResult(f"//a:{status.name.lower()}", status, message=f"why {status.name}", duration_seconds=1)
        for status in Status
    ]
    run = make_run(
        *records,
        TestResult("//a:expected_failure", Status.FAILED, exclusion=exclusion),
        TestResult("//a:unexpected_pass", Status.PASSED, device="gpu", tested_against=BUILD_TREE, exclusion=exclusion),
        TestResult(
            "//a:untrusted_text",
            Status.FAILED,
            message=UNTRUSTED_TEXT,
            log_path="log",
            cases=[CaseResult(UNTRUSTED_TEXT, Status.FAILED)],
            details={"command": [UNTRUSTED_TEXT]},
        ),
        notes=[f"GPU tests did not run. {UNTRUSTED_TEXT}"],
    )
    (run.output_directory / "log").write_bytes(b"\xff\xfe start of log " + UNTRUSTED_TEXT.encode())
    return run
