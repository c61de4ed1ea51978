"""`ebtf verify --distributed`: train one model with tf.distribute across the GPUs and nodes of the job."""
