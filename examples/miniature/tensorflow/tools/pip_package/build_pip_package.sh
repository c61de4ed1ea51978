#!/bin/sh
cd "$0.runfiles/org_tensorflow" && exec "$PYTHON_BIN_PATH" tensorflow/tools/pip_package/setup.py "$1"
