"""Tuned linear layers, attention and norms: tensors in, tensors out."""

from importlib.util import find_spec

# Numba takes a second to import, so the kernels that need it are imported on first use.
HAS_NUMBA = find_spec("numba") is not None
