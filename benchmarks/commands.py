"""Time the easyblock's steps and the commands on a small and a tenfold input: python benchmarks/commands.py

`ebtf exclusions` and `ebtf diagnose` have benchmarks of their own. It needs the tools that scripts/test installs.
"""

import re
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / name) for name in ("test", "examples")]

import fakes
import sites
import support

TEST_COUNT, FILE_COUNT, LAYER_COUNT = 40, 2000, 30  # of the small input
MODEL = """
import sys, tensorflow as tf
model = tf.Module()
model.weights = [tf.Variable(tf.eye(64)) for _ in range(int(sys.argv[2]))]
def layers(x):
    for weights in model.weights:
        x = tf.tanh(x @ weights)
    return x
tf.saved_model.save(model, sys.argv[1], tf.function(layers, input_signature=[tf.TensorSpec([8, 64])]))
"""


def parse_step_durations(log):
    starts = re.findall(r"^== (\S+ \S+) \S+ INFO (?:Starting (\w+) step|Closing log)", log, re.MULTILINE)
    timestamps = [datetime.strptime(timestamp, "%Y-%m-%d %H:%M:%S,%f") for timestamp, _ in starts]
    return {
        f"  step {name}": (b - a).total_seconds()
        for (_, name), a, b in zip(starts, timestamps, timestamps[1:], strict=False)
        if name
    }


def measure_commands(scale, directory):
    site, times = sites.Site(directory, bazel=4, form=sites.STANDALONE_EASYCONFIG), {}

    def time_call(name, expected_exit_code, function, *arguments):
        start_time = time.monotonic()
        result = function(*arguments)
        times[name] = time.monotonic() - start_time
        assert result.returncode == expected_exit_code, f"{name}: {result.stdout} {result.stderr}"
        return result

    for index in range(TEST_COUNT * scale):
        bodies = {f"case{case}": "pass" for case in range(20)} | ({} if index % 20 else {"bad": "raise KeyError()"})
        site.add_test(f"t{index}_test", sites.make_unittest_source(**bodies))
    for index in range(FILE_COUNT * scale):
        fakes.write_file(site.source_directory / f"tensorflow/unused/{index % 100}/{index}.h", f"// {index}\n" * 500)
        fakes.write_file(site.snappy / f"include/more/{index % 100}/{index}.h", f"// {index}\n" * 500)
    site.create_source_archive()
    time_call("ebtf hooks", 0, site.run_ebtf, "hooks")
    time_call("ebtf check", 0, site.run_ebtf, "check", site.easyconfig)
    time_call("ebtf fetch", 0, site.run_ebtf, "fetch", site.easyconfig)
    site.create_source_archive = lambda: None
    times |= parse_step_durations(site.read_log(time_call("eb", 0, site.run_eb, "--ignore-test-failure")))
    time_call("ebtf test", 1, site.run_ebtf, "test", site.prefix, "--output", "again")
    time_call("ebtf report", 1, site.run_ebtf, "report", site.prefix, "again", "--html", "a.html", "--junit", "a.xml")
    time_call("ebtf triage", 0, site.run_ebtf, "triage", site.prefix, "--accept", "--reason", "on purpose")
    time_call("eb --module-only", 0, site.run_eb, "--module-only", "--rebuild")
    python = support.get_tool_path("tensorflow-2.4/bin/python")
    support.run_offline(python, "-c", MODEL, directory / "model", LAYER_COUNT * scale, check=True)
    time_call("ebtf trace", 0, site.run_ebtf, "trace", "trace", "--python", python, "--model", "model")
    time_call("ebtf compare", 0, site.run_ebtf, "compare", "trace", "trace", "--python", python)
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        small, large = measure_commands(1, Path(first)), measure_commands(10, Path(second))
    for name in small:
        if large[name] > 0.3 or not name.startswith(" "):
            print(f"{name:22} {small[name]:6.1f} s {large[name]:6.1f} s")
