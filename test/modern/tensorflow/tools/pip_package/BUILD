load(":tf_wheel.bzl", "tf_wheel")

tf_wheel(
    name = "wheel",
    source_files = [
        "setup.py",
        "//tensorflow:tensorflow_py",
        "//tensorflow/python/framework:test_lib",
        "@snappy//:library",
        "@zlib//:library",
    ],
)
