"""Benchmarks of an installed TensorFlow, and the search for the cause of a slowdown."""
