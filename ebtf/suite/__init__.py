"""TensorFlow's test suite: discover the tests, store them with an installation, run them and triage the failures."""
