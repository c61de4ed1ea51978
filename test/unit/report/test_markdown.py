"""The section that is added to EasyBuild's test report."""

from ebtf.core.records import AppliedExclusion, Status, TestResult
from ebtf.report import markdown


def test_render_section_lists_results_by_outcome(make_run):
    run = make_run(
        TestResult("//a:a", Status.PASSED),
        TestResult("//a:b", Status.TIMED_OUT, message="No output."),
        TestResult("//a:c", Status.FAILED, exclusion=AppliedExclusion("known", "fail", "Off by one.")),
        TestResult("//a:d", Status.SKIPPED, device="gpu", message="No GPU."),
    )
    assert markdown.render_section("Tests", run).splitlines() == [
        "#### Tests",
        "",
        "    FAILED: 1 passed, 1 failed, 1 expected failure, 1 untested",
        "",
        "    Failed (1):",
        "      //a:b (cpu) timed out: No output.",
        "",
        "    Expected failures (1):",
        "      //a:c (cpu) expected failure: [known] Off by one.",
        "",
        "    Untested (1):",
        "      //a:d (gpu) skipped: No GPU.",
    ]
