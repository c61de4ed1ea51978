"""General-purpose utilities that are independent of TensorFlow and EasyBuild."""
