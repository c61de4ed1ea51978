"""The data model: test results, the verdict, installations, labels and versions."""
