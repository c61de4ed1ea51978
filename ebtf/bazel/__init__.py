"""Running Bazel and parsing its output."""
