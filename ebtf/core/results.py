"""The results of one run, with the build that was tested and the node. Every report is generated from these."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ebtf import __version__
from ebtf.core.errors import EbtfError
from ebtf.core.records import Outcome, TestResult
from ebtf.core.verdict import Verdict, compute_verdict
from ebtf.core.versions import VersionString
from ebtf.host.node import Node
from ebtf.util import logs
from ebtf.util.files import load_json, save_json
from ebtf.util.serialization import SchemaError, decode_json, json_keys, report_damaged_file, to_json_object

FORMAT_VERSION = 3
JOURNAL_FILENAME = "journal.jsonl"  # the results that arrived after results.json was written
METADATA_DIRECTORY = "ebtf"  # the subdirectory of an installation that contains `results` and `suite`


@json_keys(
    version="version",
    python="python",
    location="location",
    cuda="cuda",
    capabilities="capabilities",
    system_libs="system_libs",
    instructions="instructions",
    module="module",
    features="features",
    extensions="extensions",
)
@dataclass
class BuildInfo:
    """The properties of the TensorFlow under test."""

    version: VersionString
    _: KW_ONLY
    python: str = ""  # the path of the interpreter
    location: str = ""  # the directory that contains the installed `tensorflow` package
    cuda: VersionString = ""  # empty for a build without CUDA
    capabilities: list[VersionString] = field(default_factory=list)  # CUDA compute capabilities, such as 7.0 or 9.0a
    system_libs: list[str] = field(default_factory=list)  # as in TF_SYSTEM_LIBS
    instructions: list[str] = field(default_factory=list)  # instruction sets that the compiler flags enable: AVX2
    module: str = ""  # such as TensorFlow/2.15.1-foss-2023a; empty for a TensorFlow that was not selected by module
    features: list[str] = field(default_factory=list)  # that the easyconfig requests: xla, mkl, cudnn, nccl, tensorrt
    extensions: dict[str, list[str]] = field(default_factory=dict)  # the import names of each other entry of exts_list


def _format_current_time() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@json_keys(
    build="build",
    node="node",
    records="records",
    notes="notes",
    warnings="warnings",
    start_time="started",
    duration_seconds="seconds",
    prefix="prefix",
    output_directory=None,
    nodes="nodes",
    ebtf_version="ebtf",
    command="command",
)
@dataclass
class RunResults:
    """The results of one run. `output_directory` contains results.json and the logs that `records` refer to."""

    build: BuildInfo
    node: Node
    records: list[TestResult] = field(default_factory=list)
    _: KW_ONLY
    notes: list[str] = field(default_factory=list)  # information for the reader, such as "GPU tests did not run"
    warnings: list[str] = field(default_factory=list)  # problems that do not fail the run
    start_time: str = field(default_factory=_format_current_time)
    duration_seconds: float = 0.0
    prefix: str = ""  # the directory that contains the stored test suite of this run
    output_directory: Path = Path()
    nodes: list[Node] = field(default_factory=list)  # with Slurm: the submitting node, then the nodes of the tasks
    ebtf_version: str = __version__  # the release that produced these results
    command: str = ""  # verify, test or speed; empty for the results of `eb` and of other commands

    @property
    def subject(self) -> str:
        """The module's name or, if there is none, "TensorFlow VERSION"."""
        return self.build.module or f"TensorFlow {self.build.version}"

    @property
    def failures(self) -> list[TestResult]:
        """The records whose outcome is failed."""
        return [record for record in self.records if record.outcome is Outcome.FAILED]

    @property
    def outcome_counts(self) -> Counter[Outcome]:
        """The number of records with each outcome."""
        return Counter(record.outcome for record in self.records)

    @property
    def verdict(self) -> Verdict:
        """The verdict on this run's records."""
        return compute_verdict(self.records)

    def get_node(self, record: TestResult) -> Node:
        """Return the node on which the test of `record` ran."""
        for task_node in self.nodes[1:]:
            if task_node.name == record.details.get("node"):
                return task_node
        return self.nodes[0] if self.nodes else self.node

    def read_log_excerpt(self, record: TestResult, max_bytes: int) -> str:
        """Return about `max_bytes` of the log of `record`, or "" if it has none.

        Results may come from another user, so a log outside `output_directory` is not read.
        """
        if not record.log_path:
            return ""
        log_path = self.output_directory / record.log_path
        if not log_path.resolve().is_relative_to(self.output_directory.resolve()):
            return "[the log is outside the run's output directory]"
        return logs.read_excerpt(log_path, max_bytes)

    def save(self) -> None:
        """Write results.json, and delete the journal that it supersedes."""
        content = {"passed": self.verdict.passed, **to_json_object(self)}
        save_json(self.output_directory / "results.json", FORMAT_VERSION, content)
        (self.output_directory / JOURNAL_FILENAME).unlink(missing_ok=True)

    @staticmethod
    def find_file(path: Path) -> Path | None:
        """Return the results.json at `path`, which is that file, its directory, or an installation prefix."""
        candidate_paths = [path, path / "results.json", path / METADATA_DIRECTORY / "results" / "results.json"]
        return next(filter(Path.is_file, candidate_paths), None)

    @classmethod
    def load(cls, path: Path) -> RunResults:
        """Read the results at `path`: a results.json, its directory, or an installation prefix."""
        results_path = cls.find_file(path)
        if results_path is None:
            raise EbtfError(f"No results in {path}. Pass a results.json, its directory, or a tested installation.")

        run = load_json(results_path, FORMAT_VERSION, "test results", cls, _migrate_results)
        journal_records = _read_journal(results_path.with_name(JOURNAL_FILENAME))
        updates = {record.key: record for record in journal_records}
        run.records = [updates.get(record.key, record) for record in run.records]
        run.output_directory = results_path.parent
        return run


def _migrate_results(content: dict[str, Any]) -> None:
    """Edit the parsed `content` of a results.json of any format to match the keys of `RunResults`."""
    for key in ("passed", "records"):
        if key not in content:
            raise SchemaError(f"missing key {key!r}")
    del content["passed"]  # derived from the records
    content.setdefault("ebtf", "0.1.0")  # the only release that wrote format 1


def _read_journal(path: Path) -> list[TestResult]:
    """Return the records in the journal at `path`, or an empty list if it does not exist."""
    if not path.exists():
        return []
    complete_lines = path.read_bytes().split(b"\n")[:-1]  # a killed process may have truncated the last line
    records = []
    for line_number, line in enumerate(complete_lines, start=1):
        with report_damaged_file(path, f"a test result on line {line_number}"):
            records.append(decode_json(TestResult, line))
    return records
