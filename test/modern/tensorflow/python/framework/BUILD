# In the wheel, though the wheel does not require the package that it imports.
py_library(
    name = "test_lib",
    srcs = ["test_util.py"],
    visibility = ["//visibility:public"],
    deps = ["@local_xla//xla:shapes", "@pypi_minipicker//:pkg", "@python_rules//python/runfiles"],
)

# These two are not in the wheel, and nothing marks them as being for tests.
py_library(
    name = "samples",
    srcs = ["samples.py"],
)

py_library(
    name = "compiled_helper",
    data = [":_helper.so"],
)

cc_binary(
    name = "_helper.so",
    srcs = ["helper.cc"],
    linkshared = 1,
)

py_test(
    name = "ports_test",
    size = "small",
    srcs = ["ports_test.py"],
    deps = [":samples", ":test_lib", "//tensorflow:tensorflow_py"],
)

py_test(
    name = "errors_test",
    size = "small",
    srcs = ["errors_test.py"],
    deps = [":compiled_helper", "//tensorflow:tensorflow_py"],
)
