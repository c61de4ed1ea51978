"""Distributed compilation: `dispatch.py` runs in `eb`, and `task.py` in each Slurm task."""
