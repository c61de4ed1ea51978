load("//third_party:repo.bzl", "pip_package", "runfiles_library", "tf_http_archive")

def declare_repositories():
    native.local_repository(name = "local_xla", path = "third_party/xla")
    pip_package(name = "pypi_minipicker", deps = ["@pypi_minisockets//:pkg"])
    pip_package(name = "pypi_minisockets")
    runfiles_library(name = "python_rules")
    tf_http_archive(
        name = "snappy",
        system_build_file = "//third_party/systemlibs:snappy.BUILD",
    )
    tf_http_archive(
        name = "zlib",
    )
