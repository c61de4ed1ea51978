"""The HTML report and its chart. Together, these tests render every section of page.html."""

import re

import pytest

from ebtf.core.records import AppliedExclusion, CaseResult, Status, TestResult
from ebtf.report import chart, html


def make_trace(*errors, tolerance=1e-4, first_mismatch=None):
    """Return a value for `TestResult.details["trace"]` with one op for each of `errors`."""
    ops = [{"name": f"op{index}", "op": "MatMul", "error": error} for index, error in enumerate(errors)]
    return {"ops": ops, "culprit": first_mismatch, "tolerance": tolerance}


def test_render_page_escapes_untrusted_text(mixed_status_run):
    page = html.render_page([mixed_status_run])
    assert page.startswith("<!DOCTYPE html>")
    assert page.count("<script>") == 1
    assert "start of log &lt;script&gt;" in page
    assert not re.search(r"s3cret|\x1b|\x00", page)


def test_render_page_references_no_external_resource(mixed_status_run):
    assert not re.search(r"src=|href=\"[^#]|url\(|@import", html.render_page([mixed_status_run]))


def test_render_page_displays_outcome_name_of_expected_failure(mixed_status_run):
    page = html.render_page([mixed_status_run])
    assert "<h2>Expected failures" in page
    assert '<span class="badge expected-failure">expected failure</span>' in page
    assert "excused" not in page.lower()


def test_render_page_with_several_runs_gives_missing_evidence_reason(make_run, mixed_status_run):
    untested_run = make_run(TestResult("//a:b", Status.EMPTY))
    assert html.render_page([mixed_status_run, untested_run]).count("Nothing was tested.") == 1


def test_render_page_shows_run_duration_cuda_version_and_warnings(make_run):
    run = make_run(TestResult("//a:b", Status.PASSED), duration_seconds=125, warnings=["Slow."])
    run.build.cuda = "11.2"
    page = html.render_page([run])
    assert re.search(r"n1 · x86_64 · CUDA 11\.2 · [\d :-]+ · 2 min 5 s", page)
    assert "<strong>Warning:</strong> Slow." in page


@pytest.mark.parametrize(
    ("note", "expected_html"),
    [
        ("Run `ebtf test <PREFIX>` or `eb`.", "Run <code>ebtf test &lt;PREFIX&gt;</code> or <code>eb</code>."),
        ("No `a' in `b'.", "No `a&#39; in `b&#39;."),  # quoted as GNU ld does
    ],
)
def test_render_page_shows_text_between_backticks_as_code(make_run, note, expected_html):
    page = html.render_page([make_run(TestResult("//a:b", Status.PASSED), notes=[note])])
    assert f'<p class="note">{expected_html}</p>' in page


def test_render_page_truncates_long_list_of_failed_cases(make_run):
    cases = [CaseResult(f"T.test_{index}", Status.FAILED) for index in range(25)]
    page = html.render_page([make_run(TestResult("//a:b", Status.FAILED, cases=cases))])
    assert page.count("<li><code>T.test_") == 20
    assert "<li>and 5 more</li>" in page


def test_render_page_shows_link_and_cases_of_exclusion(make_run):
    exclusion = AppliedExclusion("known", "fail", "Off by one.", link="https://example.org/1", cases=["T.test_a"])
    page = html.render_page([make_run(TestResult("//a:b", Status.FAILED, exclusion=exclusion))])
    assert '<a href="https://example.org/1"' in page
    assert "T.test_a only" in page


def test_render_page_shows_benchmark_times_and_ratios(make_run):
    ratio = {"against": "wheel", "median": 4.0, "low": 2.0, "high": 8.0, "limit": 1.0, "verdict": "slower"}
    times = {"wall": [1.0, 2.0, 6.0], "cpu": 0.5, "ratios": [ratio]}
    page = html.render_page([make_run(TestResult("//verify/speed:matmul", Status.PASSED, details={"speed": times}))])
    assert '<td class="number">2.00 s\n<td class="number">500 ms' in page
    assert '<i class="bounds" style="left:62.5%;right:12.5%">' in page
    assert "4.00 (2.00 to 8.00) slower" in page


def test_render_page_marks_first_mismatch_in_chart(make_run):
    trace = make_trace(0, 1e-7, 1e-2, None, first_mismatch="op2")
    point = chart.create_chart(trace).points[2]
    page = html.render_page([make_run(TestResult("//verify/a:b", Status.FAILED, details={"trace": trace}))])
    assert f'class="first-mismatch" cx="{point.x}" cy="{point.y}"' in page


@pytest.mark.parametrize("log_path", ["../private", "{tmp_path}/private", "symlink"])
def test_render_page_omits_log_outside_output_directory(make_run, tmp_path, log_path):
    (tmp_path / "private").write_text("private content")
    run = make_run(TestResult("//a:b", Status.FAILED, log_path=log_path.format(tmp_path=tmp_path)))
    (run.output_directory / "symlink").symlink_to(tmp_path / "private")
    assert "private content" not in html.render_page([run])


def test_render_page_with_many_large_logs_has_bounded_size(make_run):
    run = make_run(*(TestResult(f"//a:t{index}", Status.FAILED, log_path="log") for index in range(300)))
    with (run.output_directory / "log").open("wb") as stream:
        stream.write(b"word " * 20_000)
        stream.seek(1 << 30)
        stream.write(b"word " * 20_000)
    assert len(html.render_page([run])) < 7_000_000


def test_create_chart_draws_larger_errors_higher():
    plot = chart.create_chart(make_trace(0, 1e-7, 1e-2, None))
    zero, small, large, infinite = plot.points
    assert zero.y > small.y > plot.tolerance_line.y > large.y > infinite.y
    assert [point.exceeds_tolerance for point in plot.points] == [False, False, True, True]


@pytest.mark.parametrize(
    "trace",
    [make_trace(), make_trace(0, tolerance=0), make_trace(float("nan"), float("inf")), make_trace(1e-300, 1e300)],
    ids=["no ops", "zero tolerance", "non-finite errors", "extreme errors"],
)
def test_create_chart_with_degenerate_trace_stays_in_bounds(trace):
    plot = chart.create_chart(trace)
    assert all(0 < element.y < chart.HEIGHT for element in [plot.tolerance_line, *plot.points])
