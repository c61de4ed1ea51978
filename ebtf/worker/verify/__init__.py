"""The checks of `ebtf verify`."""
