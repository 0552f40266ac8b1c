"""Skip a test where there is no GPU."""

from unittest import SkipTest

from vllm.platforms import current_platform


def require_gpu() -> None:
    if not current_platform.is_cuda_alike() or current_platform.device_count() == 0:
        raise SkipTest("this test needs a GPU")
