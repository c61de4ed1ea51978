"""Test execution: run a suite with `bazel test`, on this node or in a Slurm job array."""
