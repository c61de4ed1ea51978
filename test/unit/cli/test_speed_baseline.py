"""`ebtf speed --against` with the output directory of several modules."""

import shutil
from dataclasses import replace

from stored_files import FIXTURE_DIRECTORY

from ebtf.cli import speed
from ebtf.core.results import RunResults
from ebtf.host.node import Node
from ebtf.verify.module_checks import create_failed_run


def test_baseline_maps_each_module_with_times_to_its_own_run(tmp_path):
    for name in ("a", "b"):
        run = RunResults.load(shutil.copytree(FIXTURE_DIRECTORY / "speed", tmp_path / name))
        replace(run, build=replace(run.build, module=f"TF/{name}"), node=Node.detect()).save()
    create_failed_run("TF/broken", "It cannot be loaded.", tmp_path / "broken").save()
    baseline = speed._load_baseline(str(tmp_path), [])
    assert {module: run.output_directory.name for module, run in baseline.items()} == {"TF/a": "a", "TF/b": "b"}
