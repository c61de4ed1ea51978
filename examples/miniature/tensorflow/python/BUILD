py_library(
    name = "library",
    srcs = ["math_ops.py", "util/tf_should_use.py"],
    visibility = ["//visibility:public"],
)

# Not in the wheel.
py_library(
    name = "test_data",
    testonly = 1,
    srcs = ["test_data.py"],
    data = ["testdata/sums.txt"],
)

py_test(
    name = "math_ops_test",
    size = "small",
    srcs = ["math_ops_test.py"],
    deps = [":test_data", "//tensorflow:tensorflow_py"],
)

py_test(
    name = "overflow_test",
    size = "small",
    srcs = ["overflow_test.py"],
    deps = ["//tensorflow:tensorflow_py"],
)
