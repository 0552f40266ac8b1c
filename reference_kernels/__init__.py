"""TurboQuant done right: the cache format, a float64 oracle and Triton kernels.

`formats`, `codebook`, `oracle`, `paper` and `plan` need only torch. `store`, `decode`, `prefill` and their helpers
import Triton, which fixes its mode (compiled or interpreted) for the whole process, so nothing is imported here.
"""
