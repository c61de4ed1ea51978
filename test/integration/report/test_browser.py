"""The filter of the HTML report, in a real browser."""

import json
import os
import re
import shutil
from html import unescape

import pytest
from support import run_offline

from ebtf.core.records import Status, TestResult
from ebtf.report.html import render_page

# Simulates user input from an enclosing page, so that the report and its content security policy stay unmodified.
DRIVER_PAGE = """<iframe src="page.html"></iframe><script>onload = () => {
  const page = frames[0].document;
  const form = page.forms[0];
  const countVisibleRows = () => page.querySelectorAll("#rows tr:not([hidden])").length;
  const enterQuery = (text) => {
    form.query.value = text;
    form.dispatchEvent(new Event("input"));
  };
  const rowCounts = {initial: countVisibleRows()};
  page.getElementById("show-all").click();
  rowCounts.all = countVisibleRows();
  enterQuery("T499 //B");
  rowCounts.query = countVisibleRows();
  enterQuery("");
  for (const tag of ["failed", "expected-failure", "differs"]) {
    page.querySelector(`[value=${tag}]`).click();
    rowCounts[tag] = countVisibleRows();
  }
  document.body.textContent = JSON.stringify({title: page.title, rowCounts});
}</script>"""


def load_body_text(page_path, profile_directory):
    """Open `page_path` in headless Chromium with the profile in `profile_directory`, and return the body's text."""
    browser = shutil.which("chromium") or pytest.fail("chromium is not on PATH: install it")
    options = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    options += ["--allow-file-access-from-files", f"--user-data-dir={profile_directory}"]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    process = run_offline(browser, *options, "--dump-dom", page_path.as_uri(), timeout=120)
    return unescape(re.search(r"<body>(.*)</body>", process.stdout)[1])


@pytest.mark.system
def test_filter_in_browser_shows_only_matching_rows(mixed_status_run, make_run, tmp_path):
    mixed_status_run.records += [TestResult(f"//b:t{index}", Status.PASSED) for index in range(5000)]
    other_run = make_run(TestResult("//a:failed", Status.PASSED), cpu="power9")
    (tmp_path / "page.html").write_text(render_page([mixed_status_run, other_run]), encoding="utf-8")
    (tmp_path / "driver.html").write_text(DRIVER_PAGE)

    body_text = load_body_text(tmp_path / "driver.html", tmp_path / "profile")

    assert json.loads(body_text) == {
        "title": "Failed: TensorFlow 2.4.0",
        "rowCounts": {"initial": 200, "all": 5012, "query": 11, "failed": 6, "expected-failure": 1, "differs": 1},
    }
