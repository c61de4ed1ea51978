"""Test discovery: query Bazel for the test targets, and determine the files and packages that each one requires."""
