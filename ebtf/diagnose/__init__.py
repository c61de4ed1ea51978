"""Find the root-cause error in a build log or a failed test, and match it against known failure signatures."""
