py_library(
    name = "tensorflow_py",
    srcs = ["__init__.py"],
    data = ["//tensorflow/core:libkernels.so"],
    visibility = ["//visibility:public"],
    deps = ["//tensorflow/python:library"],
)
