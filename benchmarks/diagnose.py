"""Time and memory of `ebtf diagnose` on a long EasyBuild log, beside grep with the same patterns.

    python benchmarks/diagnose.py [--megabytes 1000] [--formats plain gz xz bz2]

The log is synthetic: Bazel's --subcommands output and compiler warnings, with the root-cause error at the end.
"""

import argparse
import bz2
import gzip
import lzma
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ebtf.diagnose.advice import load_signatures

FORMATS: dict[str, tuple[Callable[[bytes], bytes], str]] = {
    "plain": (bytes, "grep"),
    "gz": (gzip.compress, "zgrep"),
    "xz": (lzma.compress, "xzgrep"),
    "bz2": (bz2.compress, "bzgrep"),
}
RECORD = "== 2021-01-05 10:00:00,000 run.py:1 "
START = f"""{RECORD}INFO Starting build step
{RECORD}WARNING Shell command FAILED (exit code 1)
ModuleNotFoundError: No module named 'a_tolerated_probe'
{RECORD}WARNING Shell command FAILED (exit code 1)
"""
ERROR = "gcc: fatal error: Killed signal terminated program cc1plus"
END = f"""ERROR: /b/BUILD:1:1: Compiling conv_ops.cc failed: (Exit 1): gcc failed: error executing command
{ERROR}
FAILED: Build did NOT complete successfully
{RECORD}ERROR EasyBuild encountered an error: shell command 'bazel ...' failed with exit code 1 in build step
"""
CHUNK_MB = 10  # all three formats allow compressed chunks to be concatenated


def generate_action(generator: random.Random) -> str:
    name = f"{generator.choice(['error_codes', 'conv_ops', 'status'])}_{generator.getrandbits(32):x}"
    includes = " ".join(f"-iquote bazel-out/k8-opt/bin/external/lib{n}" for n in generator.sample(range(200), 30))
    path = ":".join(f"/apps/software/package{n}/1.{n}-GCCcore-8.3.0/bin" for n in range(30))
    return f"""SUBCOMMAND: # //tensorflow/core:{name} [action 'Compiling {name}.cc']
(cd /b/execroot/org_tensorflow && \\
  exec env - \\
    PATH={path} \\
  gcc -Werror=return-type -DEIGEN_NO_ERROR {includes} -c {name}.cc -o {name}.o)
INFO: From Compiling {name}.cc:
{name}.cc:{generator.randrange(999)}:7: warning: unused variable 'error' [-Wunused-variable]
"""


def write_log(path: Path, log_format: str, megabytes: int) -> None:
    compress, generator = FORMATS[log_format][0], random.Random(0)
    text = "".join(generate_action(generator) for _ in range(CHUNK_MB * 400))[: CHUNK_MB * 1_000_000 - 1] + "\n"
    with path.open("wb") as stream:
        chunks = [compress(text.encode())] * (megabytes // CHUNK_MB)
        stream.writelines([compress(START.encode()), *chunks, compress(END.encode())])


def build_grep_pattern() -> str:
    """Return the failure signatures as one extended regular expression, as far as one line can hold them."""
    patterns = [kind["pattern"] for kind in load_signatures()]
    text = "|".join(pattern for pattern in patterns if not re.search(r"\\n|\\A|\(\?P=", pattern))
    text = re.sub(r"\(\?(?::|P<\w+>)", "(", text).replace("(?i)", "")
    for python, posix in {"w": "[:alnum:]_", "d": "0-9", "s": "[:space:]"}.items():
        text = re.sub(rf"(\[\^?)\\{python}", rf"\g<1>{posix}", text).replace(f"\\{python}", f"[{posix}]")
    return text


def measure_command(title: str, command: list[str]) -> None:
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "LC_ALL": "C"}) as process:
        assert process.stdout
        lines = [line.strip() for line in process.stdout if line.strip()]
        usage = os.wait4(process.pid, 0)[2]
    wall, cpu = time.monotonic() - start_time, usage.ru_utime + usage.ru_stime
    first = next((line for line in lines if not line.startswith("Root-cause error at")), "")
    verdict = "the root-cause error" if first == ERROR else f"wrong: {first[:40]}"
    print(f"{title:22}{wall:8.1f}{cpu:8.1f}{usage.ru_maxrss / 1000:8.0f}  {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    print(f"{f'{args.megabytes} MB':22}{'wall s':>8}{'CPU s':>8}{'MB':>8}  first line shown")
    for log_format in args.formats:
        with tempfile.TemporaryDirectory() as directory:
            log = Path(directory, f"log.{log_format}")
            with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
                pool.submit(write_log, log, log_format, args.megabytes).result()
            grep = FORMATS[log_format][1]
            measure_command(f"{log_format}: ebtf diagnose", [sys.executable, "-m", "ebtf", "diagnose", str(log)])
            measure_command(f"{log_format}: {grep} -E", [grep, "-E", "-e", build_grep_pattern(), str(log)])


if __name__ == "__main__":
    main()
