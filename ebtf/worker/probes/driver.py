"""Query the CUDA driver."""

import ctypes
from typing import Dict


def query_driver() -> Dict[str, str]:
    """Open the first GPU, and return the CUDA version that the driver supports or else the error.

    The result has the keys "cuda_version" and "error", one of which is empty.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"cuda_version": "", "error": str(error)}

    context = ctypes.c_void_p()
    error_code = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    if error_code:
        error_name = ctypes.c_char_p()
        driver.cuGetErrorName(error_code, ctypes.byref(error_name))
        message = error_name.value.decode() if error_name.value else f"CUDA_ERROR {error_code}"
        return {"cuda_version": "", "error": message}

    encoded_version = ctypes.c_int()  # 1000 * major + 10 * minor
    driver.cuDriverGetVersion(ctypes.byref(encoded_version))
    major, remainder = divmod(encoded_version.value, 1000)
    return {"cuda_version": f"{major}.{remainder // 10}", "error": ""}
