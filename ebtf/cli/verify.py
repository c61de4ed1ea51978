"""`ebtf verify`: check the numerical results of an installed TensorFlow."""

import argparse
import time
from dataclasses import replace
from functools import partial

from ebtf.cli import ExitCode, batch, options, tensorflow_loader
from ebtf.cli.targets import select_targets
from ebtf.core.errors import EbtfError, TensorFlowNotFoundError
from ebtf.core.modules import LoadedModule
from ebtf.core.results import BuildInfo, RunResults
from ebtf.distributed.check import list_scaling_notes, verify_distributed_training
from ebtf.exclusions import Policy
from ebtf.host.node import Node
from ebtf.verify.checks import CHECK_TIMEOUT, verify_installation
from ebtf.verify.module_checks import UNKNOWN_VERSION, create_easyconfig_results
from ebtf.verify.notes import list_notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf verify` to `parser`."""
    options.add_target_arguments(parser)
    parser.add_argument(
        "--timeout",
        type=options.parse_positive_float,
        default=CHECK_TIMEOUT,
        metavar="SECONDS",
        help="the time limit for each check (default: %(default)g)",
    )
    parser.add_argument(
        "--distributed",
        action="store_true",
        help="instead of the other checks, train one model with tf.distribute across the job's GPUs and nodes",
    )
    options.add_output_options(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Verify each TensorFlow that `args` selects, then save and print the results."""
    command = "verify --distributed" if args.distributed else "verify"  # only runs of one command are compared
    return batch.run_targets(command, select_targets(args.targets, args), partial(_verify_target, args), args)


def _verify_target(args: argparse.Namespace, job: batch.Job) -> RunResults:
    """Run the checks on the TensorFlow of `job`, and apply the exclusions."""
    start_time = time.monotonic()
    easyconfig_error = None
    if isinstance(job.target, LoadedModule):
        expected_build, easyconfig_error = tensorflow_loader.load_expected_build(job.target, args.eb_option)
        build = _probe_module_or_keep_build(job.target, expected_build)
        env = tensorflow_loader.get_module_environment(job.target)
    else:
        tensorflow = tensorflow_loader.select_target_tensorflow(job.target, args.python)
        build = _get_build_or_placeholder(tensorflow)
        env = tensorflow.env
    node = Node.detect()
    policy = Policy.load(build, node)

    run = RunResults(build=build, node=node, output_directory=job.output_directory)
    if args.distributed:
        records = verify_distributed_training(build, node, env, run.output_directory, args.timeout)
    else:
        records = verify_installation(build, node, env, run.output_directory, args.timeout, policy.is_skipped_on_cpu)
    records += create_easyconfig_results(easyconfig_error)
    run.records = [policy.apply_exclusions(record) for record in records]
    run.notes = list_notes(run.records) + list_scaling_notes(run.records)
    if easyconfig_error:
        run.notes.append("Without the easyconfig, the features and extensions that it requests were not checked.")
    run.duration_seconds = time.monotonic() - start_time
    return run


def _probe_module_or_keep_build(module: LoadedModule, expected_build: BuildInfo) -> BuildInfo:
    """Return `expected_build` of `module`, completed by importing TensorFlow if that is possible."""
    try:
        return tensorflow_loader.probe_module(module, expected_build).build
    except tensorflow_loader.ImportFailedError:  # the first check will fail, and report the import error with its log
        version = expected_build.version or UNKNOWN_VERSION
        python = tensorflow_loader.find_module_python(module)
        return replace(expected_build, version=version, python=python, module=module.name)


def _get_build_or_placeholder(tensorflow: tensorflow_loader.SelectedTensorFlow) -> BuildInfo:
    """Return the build of `tensorflow`, or one with an unknown version if it is installed but cannot be imported."""
    try:
        return tensorflow.get_build()
    except TensorFlowNotFoundError:
        raise
    except EbtfError:  # not a usage error: the first check will fail and report the import error
        return BuildInfo(version=UNKNOWN_VERSION, python=tensorflow.python)
