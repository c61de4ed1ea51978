"""Compare an easyconfig with the source of another TensorFlow release, and write a draft for that release."""
