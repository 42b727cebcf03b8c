"""Allocate on the first GPU the MiB that each input line gives, replacing the last allocation, and confirm it."""

import ctypes
import sys


def main():
    cuda = ctypes.CDLL("libcuda.so.1")
    context, block = ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    for line in sys.stdin:
        if block.value:
            assert cuda.cuMemFree_v2(block) == 0
            block.value = 0
        if size := int(line) << 20:
            assert cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) == 0
        print("allocated", flush=True)


if __name__ == "__main__":
    main()
