"""Interrupt rebuilds at random while a user keeps loading the module: python benchmarks/kills.py [COUNT [SEED]]

Each rebuild has an edition of its own, and one in three of those that are interrupted would fail its tests. After every
sixth, one may finish. No load may fail, or get an edition that has not passed. One long job starts before each finished
rebuild and runs to the end. After every rebuild each job imports a submodule, which must be of the job's edition.
It needs root, for a small file system to fill, and the tools that scripts/test installs.
"""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / name) for name in ("test", "examples")]

import sites
import support

INTERRUPTIONS = [signal.SIGKILL, signal.SIGHUP, signal.SIGTERM, "full disk"]
RECORD_EDITION = "assert not tensorflow.is_broken\nopen({!r}, 'a').write('%d\\n' % tensorflow.edition)"


class ModuleLoader(threading.Thread):
    """Loads the module and imports TensorFlow, in a loop."""

    def __init__(self, site):
        super().__init__(daemon=True)
        self.site, self.loads, self.bad_loads, self.done = site, Counter(), [], threading.Event()

    def run(self):
        while not self.done.is_set():
            edition = self.site.evaluate_with_module("tf.edition")
            self.loads[edition] += 1
            if edition not in (self.site.root / "passed").read_text().split():
                self.bad_loads.append(edition)


class Job:
    """A process that imports TensorFlow once, and then one more submodule on each request."""

    CODE = """
import importlib, sys, tensorflow
print(tensorflow.edition, flush=True)
for line in sys.stdin:
    sys.modules.pop("tensorflow.python.math_ops", None)
    print(importlib.import_module("tensorflow.python.math_ops").edition, flush=True)
"""

    def __init__(self, site):
        command = ["bash", "-c", 'eval "$($LMOD_CMD bash load TensorFlow)" && exec python -Bc "$0"', self.CODE]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env={**os.environ, **site.variables}, cwd="/", text=True, **pipes)
        self.edition = self.process.stdout.readline()

    def check_late_import(self):
        """Return whether a submodule that is imported now belongs to the edition that this job started with."""
        with contextlib.suppress(BrokenPipeError):
            print(file=self.process.stdin, flush=True)
        return bool(self.edition) and self.process.stdout.readline() == self.edition


def start_rebuild(site, edition, is_broken=False):
    site.append_to_source("tensorflow/__init__.py", f"edition, is_broken = {edition}, {is_broken}\n")
    site.append_to_source("tensorflow/python/math_ops.py", f"edition = {edition}\n")
    site.create_source_archive()
    env = {**os.environ, "PYTHONUNBUFFERED": "1", **{key: str(value) for key, value in site.env.items()}}
    with open(site.root / "console", "w") as console:
        command = [support.OFFLINE, *site.get_eb_command("--rebuild")]
        return subprocess.Popen(command, env=env, stdout=console, stderr=console, start_new_session=True)


def complete_rebuild(site, edition):
    start_time = time.monotonic()
    assert start_rebuild(site, edition).wait() == 0, (site.root / "console").read_text()
    assert site.evaluate_with_module("tf.edition") == str(edition)
    return time.monotonic() - start_time


def interrupt_rebuild(site, eb, interruption, rng):
    if interruption != "full disk":
        rng.choice([os.kill, os.killpg])(eb.pid, interruption)
        eb.wait()
        return
    with contextlib.suppress(OSError), open(site.root / "disk/filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    eb.wait()
    (site.root / "disk/filler").unlink()


def run_rebuilds(site, interruption_count, rng):
    complete_rebuild(site, 0)
    loader, interrupted, edition, finished = ModuleLoader(site), Counter(), 0, 0
    loader.start()
    jobs = [Job(site)]
    late_imports = []
    duration = complete_rebuild(site, 1000)
    while interrupted.total() < interruption_count:
        edition += 1
        eb, interruption = (
            start_rebuild(site, edition, is_broken=edition % 3 == 0),
            INTERRUPTIONS[interrupted.total() % len(INTERRUPTIONS)],
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            eb.wait(delay := duration * rng.random() ** 0.5)  # more often late, when there is more to lose
            duration = delay  # it was quicker than the last
            continue
        steps = re.findall(r"^== (\w[^.\n]*)\.\.\.$", (site.root / "console").read_text(), re.MULTILINE)
        interrupt_rebuild(site, eb, interruption, rng)
        interrupted[getattr(interruption, "name", interruption), steps[-1] if steps else "starting"] += 1
        late_imports += [job.check_late_import() for job in jobs]
        if interrupted.total() % 6 == 0:
            finished += 1
            jobs.append(Job(site))
            duration = complete_rebuild(site, 1000 + finished)
            late_imports += [job.check_late_import() for job in jobs]
    for job in jobs:
        job.process.communicate()
    loader.done.set()
    loader.join()
    for (interruption, step), count in sorted(interrupted.items()):
        print(f"{count:3} by {interruption} while {step}")
    print(
        f"{interrupted.total()} rebuilds interrupted, and {finished + 1} finished. Of {loader.loads.total()} loads,",
        end=" ",
    )
    print(
        f"which saw {len(loader.loads)} editions, {len(loader.bad_loads)} failed or got an untested build.",
        *loader.bad_loads,
    )
    print(f"Of {len(late_imports)} late imports by {len(jobs)} jobs, {late_imports.count(False)} failed or were mixed.")
    return bool(loader.bad_loads) or not all(late_imports)


def main(interruption_count=30, seed=1):
    with tempfile.TemporaryDirectory() as directory:
        site = sites.Site(Path(directory), bazel=4)
        site.add_test("edition_test", sites.make_unittest_source(proof=RECORD_EDITION.format(f"{directory}/passed")))
        site.set_parameters(test_targets=["//tensorflow/python:edition_test"])
        disk = site.root / "disk"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk], check=True)
        try:
            for path, name in (site.prefix.parent, "software"), (site.module_file.parent, "modules"):
                (disk / name / path.name).mkdir(parents=True)
                path.symlink_to(disk / name / path.name)
            return run_rebuilds(site, interruption_count, random.Random(seed))
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
