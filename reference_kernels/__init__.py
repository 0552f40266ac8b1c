"""TurboQuant done right: the cache format, a float64 oracle and Triton kernels.

`formats`, `codebook`, `oracle` and `paper` need only torch. `store`, `decode` and their helpers import Triton,
which fixes its mode (compiled or interpreted) for the whole process, so nothing is imported here.
"""
