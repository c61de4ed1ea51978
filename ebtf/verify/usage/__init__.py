"""Checks of what users do with an installed TensorFlow: //verify/usage:NAME."""
