"""Time each `ebtf exclusions` command, start-up included, on the shipped lists and on long ones.

Usage: python benchmarks/exclusions.py. Exits with 1 if the best of the runs of a command misses its target.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ebtf.core.results import BuildInfo
from ebtf.suite.model import Suite

ENTRY_COUNT, TARGET_COUNT, RUN_COUNT = 5_000, 40_000, 5
LABELS = [f"//tensorflow/python/area{n % 20}/package{n % 800}:case{n}_test" for n in range(TARGET_COUNT)]
ARCHITECTURES = ("common", "x86_64", "aarch64", "ppc64le")
EASYCONFIG = "name = 'TensorFlow'\nversion = '2.4.0'\ntest_targets = ['//...', '-//tensorflow:imported_test']\n"
RESOLVE_ALL = """
import sys
from pathlib import Path
from ebtf.exclusions import Policy
from ebtf.host.node import Node
from ebtf.suite.model import Suite
suite = Suite.load(Path(sys.argv[1]))
policy = Policy.load(suite.build, Node.detect())
[policy.resolve_exclusion(label, device) for label in suite.discovered_labels for device in ("cpu", "gpu")]
policy.find_stale_exclusions(suite.discovered_labels, suite.search_patterns)
"""


def write_lists(site: Path) -> None:
    """Between them the entries name every target, and one in ten names a misspelt one too."""
    for first, arch in enumerate(ARCHITECTURES):
        lines = ["format = 1"]
        for n in range(first, ENTRY_COUNT, len(ARCHITECTURES)):
            targets = LABELS[n::ENTRY_COUNT] + ([] if n % 10 else [LABELS[n].replace(":case", ":csae")])
            lines.append(
                f'\n# Entry {n}.\n[[test]]\nid = "entry-{n}"\ntargets = {targets}\nexpect = "fail"\n'
                f'reason = "It fails, for reason {n}."\nwhen.tensorflow = ">=2.{n % 5},<2.{n % 9 + 5}"'
            )
        (site / f"{arch}.toml").write_text("\n".join(lines) + "\n")


def time_command(command: list[str], site: Path) -> tuple[float, float]:
    """Return the wall time and the CPU time of `command`, in seconds."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    env = {**os.environ, "EBTF_EXCLUSIONS": str(site)}
    result = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.stderr:
        sys.exit(result.stderr)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_commands(title: str, target: float, labels: list[str], use_long_lists: bool) -> bool:
    times: dict[str, list[tuple[float, float]]] = {}
    for _ in range(RUN_COUNT):
        with tempfile.TemporaryDirectory() as name:
            directory, site = Path(name), Path(name, "site")
            site.mkdir()
            if use_long_lists:
                write_lists(site)
            Suite(
                build=BuildInfo("2.4.0"), tests=[], search_patterns=["//tensorflow/..."], discovered_labels=labels
            ).save(directory)
            (directory / "X.eb").write_text(EASYCONFIG)
            suite = str(directory / "suite")
            for args in (
                ["list"],
                ["explain", labels[0]],
                ["lint", "--suite", suite],
                ["add", "//tensorflow:new_test", "//tensorflow:other_test", "--reason", "It fails."],
                ["remove", "//tensorflow:new_test"],
                ["import", str(directory / "X.eb")],
            ):
                times.setdefault(args[0], []).append(time_command(["-m", "ebtf", "exclusions", *args], site))
            times.setdefault("decide all", []).append(time_command(["-c", RESOLVE_ALL, suite], site))
    print(f"{title}; target {target} s, best of {RUN_COUNT}")
    best = {name: [min(column) for column in zip(*runs, strict=False)] for name, runs in times.items()}
    for name, (wall, cpu) in best.items():
        print(f"  {name:<11}{wall:5.2f} s, CPU {cpu:.2f} s{'  MISSED' if wall > target else ''}")
    return all(wall <= target for wall, _ in best.values())


if __name__ == "__main__":
    targets_met = [
        measure_commands("Shipped lists, 4,000 targets", 0.3, LABELS[:4000], use_long_lists=False),
        measure_commands(f"{ENTRY_COUNT:,} entries, {TARGET_COUNT:,} targets", 2, LABELS, use_long_lists=True),
    ]
    sys.exit(not all(targets_met))
