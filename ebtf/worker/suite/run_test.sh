#!/bin/bash
# Run one Python test against the installed TensorFlow: run_test.sh fork|exec MAIN_FILE [ARG...]
# The mode "fork" uses the fork server, if $EBTF_FORK_SERVER names one. Otherwise the test runs in a new process.
script_directory=${0%/*}
launch_mode=$1
shift
set -- "$TEST_SRCDIR/$TEST_WORKSPACE/$1" "${@:2}"

# Tests of multi-process code start their own executable as a subprocess.
[ -z "${EBTF_STARTED:-}" ] || exec "$EBTF_PYTHON" "$script_directory/launch.py" "$@"

python_arguments=("$script_directory/launch.py")
if [ "$launch_mode" = fork ] && [ -n "${EBTF_FORK_SERVER:-}" ]; then
    python_arguments=(-I -S "$script_directory/forkclient.py")
fi
set -- "$EBTF_PYTHON" "${python_arguments[@]}" "$@"
source "$script_directory/watch_test.sh"
