"""The Slurm client."""
