import tensorflow


def add(a, b):
    return tensorflow.kernels.add(a, b)
