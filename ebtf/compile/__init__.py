"""Configure, analyse and compile TensorFlow. `build.py` has the stages in the order in which they run."""
