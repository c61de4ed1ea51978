"""The job and the log reader of `ebtf io`."""
