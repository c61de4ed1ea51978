sh_binary(
    name = "build_pip_package",
    srcs = ["build_pip_package.sh"],
    data = ["setup.py", "//tensorflow:tensorflow_py"],
)
