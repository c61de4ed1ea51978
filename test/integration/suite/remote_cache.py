"""Start a fake gRPC cache for Bazel, and run a command: remote_cache.py COMMAND...

The cache accepts every upload, and every lookup is a miss.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

# A ServerCapabilities message: SHA-256, updates allowed, versions 2.0 to 2.3.
CAPABILITIES = bytes.fromhex("0a070a010112020801 22020802 2a0408021003")


class FakeCache(grpc.GenericRpcHandler):
    def service(self, details):
        method = details.method.rpartition("/")[2]
        print(method, flush=True)

        def handle_request(request, context):
            if method == "GetActionResult":
                context.abort(grpc.StatusCode.NOT_FOUND, "")
            return CAPABILITIES if method == "GetCapabilities" else b""

        return grpc.unary_unary_rpc_method_handler(handle_request)


server = grpc.server(ThreadPoolExecutor(4), handlers=[FakeCache()])
server.add_insecure_port("127.0.0.1:9092")
server.start()
sys.exit(subprocess.call(sys.argv[1:]))
