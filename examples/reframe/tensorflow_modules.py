"""A ReFrame test that runs `ebtf verify` on each TensorFlow module, on each partition that has it.

reframe --checkpath tensorflow_modules.py --run
"""

import json
import shlex
from pathlib import Path

import reframe as rfm
import reframe.utility.sanity as sn
from reframe.core.builtins import parameter, performance_function, run_after, run_before, sanity_function
from reframe.utility import find_modules

OUTPUT_DIRECTORY = "results"


@rfm.simple_test
class VerifyTensorFlow(rfm.RunOnlyRegressionTest):
    descr = "Verify a TensorFlow module with ebtf"
    module_info = parameter(find_modules("TensorFlow/"), fmt=lambda info: info[2])
    executable = "ebtf"
    sourcesdir = None
    time_limit = "1h"

    @run_after("init")
    def select_module(self):
        partition, environment, module_name = self.module_info
        self.valid_systems = [partition]
        self.valid_prog_environs = [environment]
        # ebtf loads the module itself, and reports one that cannot be loaded.
        self.executable_opts = ["verify", shlex.quote(module_name), "--output", OUTPUT_DIRECTORY, "--json"]
        self.keep_files = [OUTPUT_DIRECTORY]

    @run_before("run")
    def request_gpus(self):
        """Request the partition's GPUs, if it defines the resource `gpu` with the placeholder num_gpus_per_node."""
        if gpus := self.current_partition.select_devices("gpu"):
            self.extra_resources = {"gpu": {"num_gpus_per_node": gpus[0].num_devices}}

    def read_report(self):
        """Return the JSON object that ebtf printed, or None. The job's output may contain other lines."""
        lines = Path(self.stagedir, self.job.stdout).read_text().splitlines()
        return next((json.loads(line) for line in lines if line.startswith('{"format"')), None)

    @sanity_function
    def assert_passed(self):
        if not (report := self.read_report()):
            return sn.assert_true(False, msg=f"ebtf printed no results: see {self.job.stderr}")
        failed_labels = [record["label"] for record in report["records"] if record["outcome"] == "failed"]
        return sn.assert_true(report["passed"], msg=f"failed: {', '.join(failed_labels) or 'nothing was tested'}")

    @performance_function("checks")
    def count_passed_checks(self):
        return self.read_report()["counts"]["passed"]
