"""Record and compare intermediate tensors, for `ebtf trace` and `ebtf compare`."""
