"""The kernels that Numba compiles, for the processor at hand.

Inside them, indices are cast to ``u64``, so that Numba does not test for negative ones.
"""
