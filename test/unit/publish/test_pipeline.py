"""The pipeline as the gate of --module-only, over random histories of installations and exclusions."""

import contextlib
import random
from pathlib import Path

import fakes
import pytest

from ebtf.core.errors import EbtfError
from ebtf.core.installation import Installation
from ebtf.core.records import Status, TestResult
from ebtf.core.results import BuildInfo, RunResults
from ebtf.host.node import Node
from ebtf.pipeline import run_installation
from ebtf.publish import manifest
from ebtf.publish.manifest import Manifest
from ebtf.publish.transaction import InstallMode
from ebtf.validation import ValidationConfig

LABELS = tuple(f"//tensorflow/made_up:{name}" for name in "abc")
STATUS_WEIGHTS = {Status.PASSED: 12, Status.FAILED: 6, Status.EMPTY: 0}  # 1 for the others


class FakeInstaller:
    """Installs a file with the number of the attempt, and reports `statuses` for the tests."""

    version = "2.4.0"
    print_message = staticmethod(print)

    def __init__(self, transaction, number, statuses):
        self.transaction = transaction
        self.number = number
        self.statuses = statuses
        self.pending_module_file = transaction.layout.prefix.parent.with_name("pending.lua")

    def validate_new_tensorflow(self):
        directory = self.transaction.build_directory
        layout = self.transaction.layout
        fakes.write_file(directory / "number", str(self.number))
        Installation(directory, BuildInfo(self.version), {}).save()
        records = [TestResult(label, status) for label, status in zip(LABELS, self.statuses, strict=True)]
        run = RunResults(
            BuildInfo(self.version), Node("n", "x86_64"), records, output_directory=directory / "ebtf/results"
        )
        run.save()
        Manifest(manifest.compute_digests(directory, layout), manifest.compute_signature(layout)).save(directory)
        return run

    def report_verdict(self, run):
        if not run.verdict.allows_module:
            raise EbtfError("verdict")

    @contextlib.contextmanager
    def use_runtime_environment(self, load_pending_module=False):
        yield ValidationConfig(layout=None, parameters=None, module_variables={}, build_variables={}, log_message=print)

    def run(self, mode):
        """Return whether the installation was committed."""
        with contextlib.suppress(EbtfError), self.transaction.acquire_lock(timeout=0):
            for _ in run_installation(self, self.transaction, mode):
                self.pending_module_file.write_text(str(self.transaction.build_directory))
        return self.transaction.is_committed


def is_publishable(statuses, exclusions):
    """Restate the verdict without the product's code."""
    for label, status in zip(LABELS, statuses, strict=True):
        if status in ("did not run", "ran against another copy"):
            return False
        if status in ("failed", "timed out", "did not build") and exclusions.get(label) not in ("skip", "fail"):
            return False
    return "passed" in statuses or "flaky" in statuses


@pytest.mark.parametrize("seed", range(8))
def test_module_is_written_only_if_current_exclusions_cover_every_failure(
    tmp_path, monkeypatch, create_transaction, seed
):
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(tmp_path))
    rng = random.Random(seed)
    exclusions = {}
    attempts = []
    published_number = None
    outcomes = set()
    for _ in range(60):
        transaction = create_transaction(tmp_path)
        action = rng.choice(["edit", "install", "module only"])
        if action == "edit":
            exclusions[rng.choice(LABELS)] = rng.choice(["skip", "fail", "fail", "flaky", "pass"])
            tables = [f'[[test]]\ntargets = "{k}"\nexpect = "{v}"\nreason = "r"\n' for k, v in exclusions.items()]
            (tmp_path / "common.toml").write_text("format = 1\n" + "".join(tables))
            continue
        if action == "install":
            attempts.append(rng.choices(list(Status), [STATUS_WEIGHTS.get(s, 1) for s in Status], k=len(LABELS)))
            is_committed = FakeInstaller(transaction, len(attempts), attempts[-1]).run(InstallMode.BUILD)
            assert is_committed == is_publishable(attempts[-1], {})
        else:
            is_committed = FakeInstaller(transaction, None, None).run(InstallMode.MODULE_ONLY)
            assert is_committed == (bool(attempts) and is_publishable(attempts[-1], exclusions))
        outcomes.add(is_committed)
        published_number = len(attempts) if is_committed else published_number
        if published_number:
            directory = Path(transaction.layout.module_file.read_text())
            assert (directory / "number").read_text() == str(published_number)
            assert [record.status for record in RunResults.load(directory).records] == attempts[published_number - 1]
    assert outcomes == {True, False}
