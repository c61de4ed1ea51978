"""Save a model with nested functions, a loop and an op that calls libm, and a valid and a misnamed inputs file."""

import sys

import numpy as np
import tensorflow as tf


class Model(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(np.full((300, 300), 0.01, "float32"))

    @tf.function
    def apply_layer(self, x):
        return tf.math.lgamma(x @ self.weights + 3, name="suspect")

    @tf.function(input_signature=[tf.TensorSpec([None, 300], name="features")])
    def predict(self, features):
        hidden = self.apply_layer(features)
        return tf.while_loop(lambda index, _: index < 3, lambda index, x: (index + 1, tf.sqrt(x)), (0, hidden))[1]


model_directory, inputs_file, misnamed_inputs_file = sys.argv[1:]
model = Model()
tf.saved_model.save(model, model_directory, model.predict)
np.savez(inputs_file, features=np.ones((5, 300)))
np.savez(misnamed_inputs_file, feature=np.ones((5, 300)))
print("null")
