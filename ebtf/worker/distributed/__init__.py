"""The worker of `ebtf verify --distributed`: one process of a tf.distribute cluster."""
