"""The back end for NVIDIA GPUs: a Triton kernel for paged attention, and CUDA graphs."""
