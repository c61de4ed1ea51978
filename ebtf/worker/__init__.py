"""Code that runs in the tested TensorFlow's Python, which may be as old as 3.6.

bootstrap.py is the entry point and protocol.py defines the messages. No other part of ebtf is importable here.
"""
