"""The process that Bazel sees as the test, while forkserver.py runs the real one: forkclient.py MAIN_FILE [ARG...]

It sends its arguments, environment, working directory and standard streams to the server, and exits with the test's
exit code. If Bazel kills it, the connection closes and the server kills the test.
"""

import _socket  # importing `socket` would take longer than the rest of this script
import marshal
import os
import struct
import sys

# The path of a socket is limited to 107 bytes, so address it through a descriptor of its directory.
directory_descriptor = os.open(os.environ["EBTF_FORK_SERVER"], os.O_RDONLY)
connection = _socket.socket(_socket.AF_UNIX)
connection.connect("/proc/self/fd/%d/socket" % directory_descriptor)
request = marshal.dumps((sys.argv[1:], dict(os.environ), os.getcwd()))
standard_streams = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("3i", 0, 1, 2))
connection.sendmsg([struct.pack("i", len(request))], [standard_streams])
connection.sendall(request)
response = connection.recv(1)
sys.exit(response[0] if response else "The fork server exited before the test finished.")
