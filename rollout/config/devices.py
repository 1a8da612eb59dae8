"""A config's devices, dtypes and attention backends, and the allocator."""

import ctypes
import platform
from contextlib import AbstractContextManager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout.errors import InputError, OptionError
from rollout.kernels.reference.attention import avoiding_cudnn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ATTENTION_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"device: {name} is not available here: {problem}") from error


def attention_backend(name: str) -> AbstractContextManager[None]:
    """A context in which attention runs on that backend. torch's own names work too."""
    short_name = name.lower().removesuffix("_attention")
    if short_name == "auto":
        return avoiding_cudnn()  # this also reaches a reward model's own attention
    if short_name not in _ATTENTION_BACKENDS:
        problem = f"must be auto or one of {', '.join(_ATTENTION_BACKENDS)}, not {name!r}"
        raise OptionError("attention_backend", problem)
    return sdpa_kernel(_ATTENTION_BACKENDS[short_name])


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault gigabytes in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # the names of two of mallopt's parameters
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
