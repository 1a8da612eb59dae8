"""How much memory a device has."""

import os
import sys
from pathlib import Path

import torch

# Where a container sees its own limit, under version 2 and version 1 of control groups.
CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def total_memory(device: torch.device) -> int:
    """The device's bytes. The processes that torchrun starts on one machine share its CPU's."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[1]
    import psutil  # a GPU does without it

    texts = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    limits = [int(text) for text in texts if text.isdigit()]  # "max" is no limit
    return min([psutil.virtual_memory().total, *limits]) // int(os.getenv("LOCAL_WORLD_SIZE", 1))


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: resident on a CPU, and in tensors elsewhere."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    import resource  # only POSIX systems have it

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def free_memory(device: torch.device) -> int:
    """The bytes that can be allocated right now, with those that torch keeps for reuse."""
    if device.type == "cpu":
        import psutil

        return psutil.virtual_memory().available
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached
