"""A script that prints the UUID of each device that the CUDA driver lists, in CUDA's order. It creates no context."""

import ctypes
import sys
import uuid


def print_device_uuids() -> None:
    """Print one UUID per line, or exit with the CUDA error code."""
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device_count, device, uuid_bytes = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(device_count)):
        sys.exit(f"listing the devices failed with CUDA error {status}")
    for index in range(device_count.value):
        if status := cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(uuid_bytes, device):
            sys.exit(f"reading the UUID of device {index} failed with CUDA error {status}")
        print(uuid.UUID(bytes=uuid_bytes.raw))


if __name__ == "__main__":
    print_device_uuids()
