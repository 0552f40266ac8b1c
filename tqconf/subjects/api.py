"""The public names for testing your own kernels. docs/own-kernels.md shows how to use them."""

from tqconf.spec.attention import Kernels, Layer

__all__ = ["Kernels", "Layer"]
