"""Checks that the I/O profiler Darshan records the files that a TensorFlow job reads."""
