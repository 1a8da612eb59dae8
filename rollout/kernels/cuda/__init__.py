"""The back end for NVIDIA GPUs: Triton kernels, CUDA graphs and flash attention.

A kernel runs only after ``checks`` has compared it with its plain twin. The modules that need
Triton are imported on first use.
"""

from contextlib import AbstractContextManager
from importlib.util import find_spec

import torch
from torch import Tensor

HAS_TRITON = find_spec("triton") is not None
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DEVICE_TYPE = "cuda"  # the tests make it "cpu", to run this back end in Triton's interpreter


def is_gpu(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


def runs_triton(device: torch.device) -> bool:
    return HAS_TRITON and is_gpu(device)


def on_device_of(x: Tensor) -> AbstractContextManager[None]:
    """Triton launches a kernel on the current device, wherever its tensors are."""
    return torch.cuda.device(x.device if x.is_cuda else -1)
