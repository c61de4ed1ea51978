"use strict";
const MAX_VISIBLE_ROWS = 200; // laying out thousands of rows on every key press would be slow
const filterForm = document.getElementById("filter");
const matchCountOutput = document.getElementById("match-count");
const showAllButton = document.getElementById("show-all");
const rows = [...document.getElementById("rows").rows].map((element) => ({
  element,
  text: element.textContent.toLowerCase(),
}));

/** Show the first `maxRows` rows that have the selected tag and contain every search term. Hide the others. */
function applyFilter(maxRows) {
  const searchTerms = filterForm.elements.query.value.toLowerCase().split(/\s+/);
  const selectedTag = filterForm.elements.tag.value;
  let matchCount = 0;
  for (const { element, text } of rows) {
    const hasTag = element.dataset.tags.includes(selectedTag);
    const isMatch = hasTag && searchTerms.every((term) => text.includes(term));
    if (isMatch) {
      matchCount += 1;
    }
    element.hidden = !isMatch || matchCount > maxRows;
  }
  const isTruncated = matchCount > maxRows;
  matchCountOutput.value = isTruncated
    ? `Showing the first ${maxRows} of ${matchCount} matching tests.`
    : `${matchCount} of ${rows.length} tests match.`;
  showAllButton.hidden = !isTruncated;
}

/** Expand the element that the URL fragment names, and scroll to it. */
function openLinkTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target) {
    target.open = true;
    target.scrollIntoView();
  }
}

filterForm.hidden = false; // the form is useless without JavaScript
filterForm.addEventListener("input", () => applyFilter(MAX_VISIBLE_ROWS));
filterForm.addEventListener("submit", (event) => event.preventDefault());
showAllButton.addEventListener("click", () => applyFilter(Infinity));
addEventListener("hashchange", openLinkTarget);
applyFilter(MAX_VISIBLE_ROWS);
openLinkTarget();
