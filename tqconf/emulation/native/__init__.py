"""Run Triton kernels as machine code for the CPU. Triton's own front end makes their IR, and that becomes C.

An emulated server launches dozens of small kernels in each step, for which Triton's interpreter is too slow. The kernel
and engine layers keep the interpreter, which checks each address and has matrix products and 8-bit floats.
"""
