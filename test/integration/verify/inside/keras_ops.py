"""Print, as JSON, the op types in a training step of common Keras layers, losses and optimisers that have no check."""

import json

import tensorflow as tf

from ebtf.worker.verify.op_checks import create_checks

layers = tf.keras.layers
losses = tf.keras.losses
optimizers = tf.keras.optimizers
SEQUENCE_SHAPE = (2, 6, 4)
IMAGE_SHAPE = (2, 6, 6, 4)
VOLUME_SHAPE = (2, 4, 4, 4, 2)
ACTIVATIONS = "elu exponential gelu relu selu sigmoid softmax softplus softsign swish tanh"
LAYERS = [
    *[(layers.Dense(3, name), SEQUENCE_SHAPE) for name in ACTIVATIONS.split()],
    *[(layer_class(3), SEQUENCE_SHAPE) for layer_class in (layers.GRU, layers.LSTM, layers.SimpleRNN)],
    *[
        (layer_class(3, 3), IMAGE_SHAPE)
        for layer_class in (layers.Conv2D, layers.Conv2DTranspose, layers.SeparableConv2D)
    ],
    *[(layer_class(3, 3), VOLUME_SHAPE) for layer_class in (layers.Conv3D, layers.Conv3DTranspose)],
    *[(layer_class(2), IMAGE_SHAPE) for layer_class in (layers.MaxPool2D, layers.AvgPool2D, layers.UpSampling2D)],
    (layers.GlobalMaxPool2D(), IMAGE_SHAPE),
    *[
        (layer_class(), IMAGE_SHAPE)
        for layer_class in (layers.BatchNormalization, layers.LayerNormalization, layers.PReLU)
    ],
    *[(layer_class(2), VOLUME_SHAPE) for layer_class in (layers.MaxPool3D, layers.AvgPool3D)],
    (layers.LeakyReLU(), IMAGE_SHAPE),
    (layers.Conv1D(3, 3, dilation_rate=2), SEQUENCE_SHAPE),
    (layers.UpSampling2D(interpolation="bilinear"), IMAGE_SHAPE),
    (layers.ReLU(6), IMAGE_SHAPE),
    (layers.Dropout(0.5), IMAGE_SHAPE),
]
LOSSES = "binary_crossentropy categorical_crossentropy cosine_similarity hinge huber KLD MAE MAPE MSE MSLE poisson"
OPTIMISERS = "Adadelta Adagrad Adam Adamax Ftrl Nadam RMSprop SGD"


def get_op_types(function):
    graph = tf.function(function, autograph=False).get_concrete_function().graph.as_graph_def()
    function_nodes = [node for definition in graph.library.function for node in definition.node_def]
    return {node.op for node in [*graph.node, *function_nodes]}


def get_op_types_with_gradient(function, shape):
    def compute_gradients():
        x = tf.random.uniform(shape)
        with tf.GradientTape(watch_accessed_variables=True) as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, [x, *tape.watched_variables()])

    return get_op_types(compute_gradients)


def get_update_op_types(optimiser):
    dense_variable = tf.Variable(tf.ones((4, 3)))
    sparse_variable = tf.Variable(tf.ones((4, 3)))
    sparse_gradient = tf.IndexedSlices(tf.ones((2, 3)), tf.constant([0, 2]), tf.constant([4, 3]))

    def apply_gradients():
        optimiser.apply_gradients([(dense_variable * 2, dense_variable), (sparse_gradient, sparse_variable)])

    return get_op_types(apply_gradients)


attention = layers.MultiHeadAttention(2, 3)
used_op_types = get_op_types_with_gradient(lambda x: attention(x, x), SEQUENCE_SHAPE)
for layer, shape in LAYERS:
    used_op_types |= get_op_types_with_gradient(lambda x, layer=layer: layer(x, training=True), shape)
for name in LOSSES.split():
    used_op_types |= get_op_types_with_gradient(
        lambda x, name=name: losses.get(name)(tf.ones_like(x), x), SEQUENCE_SHAPE
    )
used_op_types |= get_op_types_with_gradient(
    lambda x: losses.sparse_categorical_crossentropy(tf.range(2), x, from_logits=True), (2, 3)
)
for optimiser in [
    *map(optimizers.get, OPTIMISERS.split()),
    optimizers.SGD(momentum=0.9),
    optimizers.Adam(amsgrad=True),
]:
    used_op_types |= get_update_op_types(optimiser)
unchecked_op_types = sorted(used_op_types - set(create_checks()))
print(json.dumps({"used_count": len(used_op_types), "unchecked": unchecked_op_types}))
