"""Exclusions select checks by label, so no label of 0.2.0 may change. test_real_verify.py covers the op checks."""

import ast

import pytest
from stored_files import CHECK_LABELS
from support import REPO

from ebtf.speed.timing import IMPORT_WORKLOAD, WORKLOADS
from ebtf.verify import audit


def get_released_names(group):
    names = {label.partition(":")[2] for label in CHECK_LABELS if label.startswith(f"//verify/{group}:")}
    assert names
    return names


@pytest.mark.parametrize(
    ("group", "filename", "table_name"),
    [
        ("libraries", "library_checks.py", "CHECKS"),
        ("saving", "saving_checks.py", "CHECKS"),
        ("models", "reference_models.py", "MODELS"),
    ],
)
def test_check_table_has_released_names_as_literal_keys(group, filename, table_name):
    """The module is parsed, because importing it requires TensorFlow."""
    module = ast.parse((REPO / "ebtf/worker/verify" / filename).read_text())
    assignments = [node for node in module.body if isinstance(node, ast.AnnAssign)]
    (table,) = [node.value for node in assignments if node.target.id == table_name]
    assert {ast.literal_eval(key) for key in table.keys} >= get_released_names(group)


def test_speed_workloads_keep_released_names():
    assert {*WORKLOADS, IMPORT_WORKLOAD} >= get_released_names("speed")


def test_audited_libraries_keep_released_names():
    other_audits = {"capabilities", "cuda_libraries", "files", "instructions", "one_ssl", "system_libs"}
    assert audit.SYSTEM_LIBRARIES.keys() >= get_released_names("audit") - other_audits


@pytest.mark.parametrize("label", sorted(label for label in CHECK_LABELS if label.startswith("//verify:")))
def test_installation_check_keeps_released_label(label):
    assert any(f'"{label}"' in path.read_text() for path in REPO.glob("ebtf/**/*.py"))
