#!/bin/bash
# Run a test, and fail it unless it runs to completion: watch_test.sh COMMAND [ARG...]
# The report of a test that crashes or exits prematurely is deleted, so that an exclusion of single cases cannot match.
{ "$@" 2>&3 3>&-; } 3>&2 2>/dev/null  # suppresses the shell's own message about a crash
exit_code=$?
# GoogleTest and launch.py create this file when they start, and delete it when they finish.
if [ -e "${TEST_PREMATURE_EXIT_FILE:-}" ] || [ $exit_code -gt 1 ]; then
    rm -f "$XML_OUTPUT_FILE" "${TEST_PREMATURE_EXIT_FILE:-}"
    if [ $exit_code = 0 ]; then
        printf '\nFATAL: the test exited with code 0 before it reached its end\n' # its last output line may be incomplete
        exit 1
    fi
    [ $exit_code -le 128 ] || echo "Fatal: the test was ended by signal SIG$(kill -l $exit_code)"
fi
exit $exit_code
