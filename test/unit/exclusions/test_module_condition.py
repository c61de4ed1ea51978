"""The condition when.module."""

import pytest

from ebtf.core.results import BuildInfo
from ebtf.exclusions import conditions


@pytest.mark.parametrize(
    ("patterns", "module_name", "is_met"),
    [
        ("TensorFlow/*-CUDA-*", "TensorFlow/2.15.1-foss-2023a-CUDA-12.1.1", True),
        ("TensorFlow/*-CUDA-*", "TensorFlow/2.15.1-foss-2023a", False),
        ("TensorFlow/2.15.1-foss-2023a", "TensorFlow/2.15.1-foss-2023a-CUDA-12.1.1", False),
        ("TensorFlow/2.15.1", "MPI/GCC/12.3.0/OpenMPI/4.1.5/TensorFlow/2.15.1", True),
        (["*-intel-*", "*-foss-*"], "TensorFlow/2.15.1-foss-2023a", True),
        ("*", "", False),
    ],
)
def test_glob_matches_module_name(patterns, module_name, is_met):
    when = conditions.parse_conditions({"module": patterns}, "common")
    facts = conditions.get_build_facts(BuildInfo("2.15.1", module=module_name))
    assert conditions.find_unmet_keys(when, facts) == ([] if is_met else ["module"])
