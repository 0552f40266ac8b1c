"""Print the UUID of each GPU in the order in which CUDA numbers them, or exit with CUDA's error.

This is a program of its own, since a process that has initialised CUDA can neither fork nor choose its GPU.
"""

import ctypes
import sys
import uuid

CAUSES = {
    803: "driver mismatch: the CUDA library and the kernel module have different versions",
    804: "driver mismatch: this GPU cannot use the CUDA library of a cuda-compat package, so update the driver",
}


def check(status: int) -> None:
    if status:
        sys.exit(f"{CAUSES.get(status, 'the driver refuses')} (CUDA error {status})")


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    check(cuda.cuInit(0))
    check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    for number in range(count.value):
        device = ctypes.c_int()
        raw = ctypes.create_string_buffer(16)
        check(cuda.cuDeviceGet(ctypes.byref(device), number))
        check(cuda.cuDeviceGetUuid(raw, device))
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


if __name__ == "__main__":
    main()
