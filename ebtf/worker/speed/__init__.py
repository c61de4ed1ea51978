"""The workloads of `ebtf speed`."""
