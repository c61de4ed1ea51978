"""A minimal binding of the real CUDA driver API. Run as a script, it prints the UUIDs of the visible devices."""

import ctypes
import uuid

libcuda = ctypes.CDLL("libcuda.so.1")


def call_driver(function_name, *arguments):
    """Call `function_name` with `arguments`. Raise RuntimeError with the error's name if it fails."""
    if error_code := getattr(libcuda, function_name)(*arguments):
        error_name = ctypes.c_char_p()
        libcuda.cuGetErrorName(error_code, ctypes.byref(error_name))
        raise RuntimeError(error_name.value.decode())


def list_device_uuids():
    """Return the UUIDs of the visible devices."""
    device_count = ctypes.c_int()
    if not libcuda.cuInit(0):
        call_driver("cuDeviceGetCount", ctypes.byref(device_count))
    uuids = []
    for index in range(device_count.value):
        buffer = ctypes.create_string_buffer(16)
        call_driver("cuDeviceGetUuid_v2", buffer, index)
        uuids.append(str(uuid.UUID(bytes=buffer.raw)))
    return uuids


def allocate_memory(size_mb):
    """Allocate `size_mb` megabytes on the first device, until the process exits."""
    context = ctypes.c_void_p()
    pointer = ctypes.c_uint64()
    size = ctypes.c_size_t(size_mb << 20)
    call_driver("cuInit", 0)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call_driver("cuCtxSetCurrent", context)
    call_driver("cuMemAlloc_v2", ctypes.byref(pointer), size)
    call_driver("cuMemsetD8_v2", pointer, 1, size)
    call_driver("cuCtxSynchronize")


if __name__ == "__main__":
    print(*list_device_uuids())
