"""Short tasks that inspect a Python environment or the CUDA driver."""
