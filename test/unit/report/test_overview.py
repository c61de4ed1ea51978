"""Reports of several modules on several node types."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from ebtf.core.records import Status, TestResult
from ebtf.report import console, history, html, junit, summary
from ebtf.report.overview import create_overview


@pytest.fixture
def make_module_run(make_run):
    """Return a function that creates a run of the module TF/`version`, in which the tests `failed_names` fail."""

    def create_run(version, *failed_names, cpu="zen3", command="verify", start_time="2025-01-05T02:00:00+00:00"):
        records = [TestResult(f"//a:{name}", Status.FAILED, message="wrong sum") for name in failed_names]
        records += [TestResult(f"//a:{name}", Status.PASSED) for name in "xyz" if name not in failed_names]
        run = make_run(*records, cpu=cpu, command=command, start_time=start_time)
        return replace(run, build=replace(run.build, module=f"TF/{version}"))

    return create_run


def format_table(runs, previous_runs=()):
    """Return the lines of the console's table, with single spaces."""
    table = console.format_overview(create_overview(runs, previous_runs)).partition("\n\n")[0]
    return [" ".join(line.split()) for line in table.splitlines()]


def test_table_has_row_per_module_and_column_per_node_type(make_module_run):
    runs = [make_module_run("a"), make_module_run("a", "x", "y", cpu="power9"), make_module_run("b")]
    assert format_table(runs) == ["module power9 zen3", "TF/a FAILED (2) passed", "TF/b - passed"]


def test_cell_fails_if_any_node_of_its_type_fails(make_module_run):
    assert format_table([make_module_run("a"), make_module_run("a", "x")])[1:] == ["TF/a FAILED (1)"]


def test_commands_get_separate_rows(make_module_run):
    runs = [make_module_run("a"), make_module_run("a", "x", command="test")]
    assert format_table(runs)[1:] == ["TF/a (test) FAILED (1)", "TF/a (verify) passed"]


def test_cells_show_changes(make_module_run):
    previous_runs = [make_module_run("fixed", "x"), make_module_run("gone"), make_module_run("worse", "x")]
    runs = [make_module_run("added"), make_module_run("fixed"), make_module_run("worse", "x", "y")]
    assert format_table(runs, previous_runs)[1:] == [
        "TF/added passed, new",
        "TF/fixed passed, previously failed",
        "TF/gone no result, previously passed",
        "TF/worse FAILED (2), 1 newly failing",
    ]


def test_newest_previous_run_is_chosen_across_time_zones(make_module_run):
    older_run = make_module_run("a", "x", start_time="2025-01-04T09:00:00+09:00")
    newer_run = make_module_run("a", start_time="2025-01-04T01:00:00+00:00")
    text = console.format_overview(create_overview([make_module_run("a")], [newer_run, older_run]))
    assert "Nothing has changed since the last run (2025-01-04)." in text


def test_run_on_other_node_type_is_not_comparable(make_module_run):
    stored_runs = [make_module_run("a", cpu="power9"), make_module_run("a", command="speed")]
    assert history.select_comparable_runs(stored_runs, [make_module_run("a")], include_other_modules=True) == []


def test_damaged_previous_run_is_skipped_with_message(make_module_run, tmp_path, capsys):
    make_module_run("a").save()
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/results.json").write_text("{")
    assert [run.subject for run in history.load_previous_runs(tmp_path)] == ["TF/a"]
    assert "damaged/results.json" in capsys.readouterr().err


def test_run_is_not_its_own_previous_run(make_module_run, tmp_path):
    runs = [replace(make_module_run("a"), output_directory=tmp_path / name) for name in ("today", "yesterday")]
    for run in runs:
        run.save()
    previous_runs = history.load_previous_runs(tmp_path, excluded_runs=runs[:1])
    assert [run.output_directory.name for run in previous_runs] == ["yesterday"]


def test_headings_of_one_release_name_the_modules(make_module_run):
    assert summary.get_run_headings([make_module_run("a"), make_module_run("b")]) == ["TF/a, zen3", "TF/b, zen3"]


def test_separate_junit_files_have_distinct_suite_and_case_names(make_module_run):
    roots = [ElementTree.fromstring(junit.render_document([make_module_run(version)])) for version in "ab"]
    assert [root.find("testsuite").get("name") for root in roots] == ["TF/a (cpu)", "TF/b (cpu)"]
    assert [root.find(".//testcase").get("name") for root in roots] == ["x [cpu, TF/a]", "x [cpu, TF/b]"]


def test_html_table_escapes_module_name_and_shows_change(make_module_run):
    runs = [make_module_run("<b>", "x"), make_module_run("a", cpu="power9")]
    page = html.render_page(runs, create_overview(runs, [make_module_run("<b>"), make_module_run("gone")]))
    section = page.partition('<section id="modules">')[2].partition("</section>")[0]
    assert "TF/<b>" not in page
    for text in ("TF/&lt;b&gt;", "power9", "failed (1)", "previously passed", "no result", "//a:x: wrong sum"):
        assert text in section
