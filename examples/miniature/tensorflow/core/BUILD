cc_library(
    name = "kernel_sources",
    srcs = ["arithmetic.cc", "platform.cc"],
    hdrs = ["kernels.h"],
    deps = ["@snappy"],
    alwayslink = 1,
)

cc_binary(
    name = "libkernels.so",
    linkshared = 1,
    visibility = ["//visibility:public"],
    deps = [":kernel_sources"],
)

cc_test(
    name = "kernels_test",
    size = "small",
    srcs = ["kernels_test.cc"],
    linkstatic = 1,
    deps = [":kernel_sources"],
)
