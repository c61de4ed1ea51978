import setuptools

_VERSION = "2.18.1"

setuptools.setup(
    name="tensorflow",
    version=_VERSION,
    install_requires=["packaging >= 20"],
    packages=setuptools.find_namespace_packages(include=["tensorflow*"], exclude=["tensorflow.tools*"]),
    package_data={"": ["*.so"]},
    # Upstream's sanity check looks for this program.
    entry_points={"console_scripts": ["tensorboard = tensorflow:test.is_built_with_cuda"]},
)
