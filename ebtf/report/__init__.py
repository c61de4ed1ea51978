"""Reports of test results: console text, JSON, JUnit XML, Markdown and HTML."""

from pathlib import Path

from ebtf.core.results import RunResults
from ebtf.report.overview import Overview
from ebtf.report.redaction import redact_recursively
from ebtf.util.files import write_atomically


def save_reports(run: RunResults) -> None:
    """Write results.json, junit.xml and report.html to `run.output_directory`, with secrets redacted."""
    from ebtf.report import html, junit  # slow to import

    redact_recursively(run).save()
    write_atomically(run.output_directory / "junit.xml", junit.render_document([run]))
    write_atomically(run.output_directory / "report.html", html.render_page([run]))


def save_combined_reports(overview: Overview, directory: Path) -> None:
    """Write junit.xml and report.html for all runs of `overview` to `directory`."""
    from ebtf.report import html, junit  # slow to import

    write_atomically(directory / "junit.xml", junit.render_document(overview.runs))
    write_atomically(directory / "report.html", html.render_page(overview.runs, overview))
