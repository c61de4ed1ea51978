"""Properties of the current node: its CPU, its GPUs, its file systems and the resource limits of the job."""
