#!/bin/bash
# Run a build tree test under watch_test.sh: watch_build_tree_test.sh WRAPPER_PATH WRAPPER_LABEL COMMAND [ARG...]
# WRAPPER_PATH replaces the first argument that equals WRAPPER_LABEL. The label is "-" if there is no wrapper target.
script_directory=${0%/*}
wrapper_path=$1
wrapper_label=$2
shift 2
arguments=("$@")
for index in "${!arguments[@]}"; do
    if [ "$wrapper_label" != - ] && [ "${arguments[index]}" = "$wrapper_label" ]; then
        arguments[index]=$wrapper_path
        break
    fi
done
if grep -qxF -- "$TEST_BINARY" "$script_directory/python_tests"; then
    export PYTHONPATH=$script_directory${PYTHONPATH:+:$PYTHONPATH} # for sitecustomize.py
fi
set -- "${arguments[@]}"
source "$script_directory/watch_test.sh"
