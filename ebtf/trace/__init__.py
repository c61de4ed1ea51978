"""Recordings of a model's intermediate tensors, which locate the first op that differs between two TensorFlows."""
