"""A device's memory, copies that do not wait for its queue, and a clock for the work on it."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.distributed.fsdp import is_shard
from rollout.internals.torch import flatten_subclass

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


def tensor_bytes(x: Tensor) -> int:
    """What it takes, even if it is quantised. A shard counts as the whole tensor."""
    if is_shard(x) or not (flat := flatten_subclass(x)):
        return x.numel() * x.dtype.itemsize
    return sum(map(tensor_bytes, flat[0].values()))


def to_device(integers: Any, device: torch.device) -> Tensor:
    """An int64 tensor on ``device``. ``torch.tensor(device=...)`` would wait for a GPU's queue."""
    on_host = torch.from_numpy(np.array(integers, dtype=np.int64, order="C"))
    if device.type != "cuda":
        return on_host.to(device)
    return on_host.pin_memory().to(device, non_blocking=True)


class Download:
    """A copy to the host. ``wait`` waits for that alone, and not for work that is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_host = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._copied = None
        if tensor.is_cuda:
            self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host


class _Compilation(threading.local):
    seconds = 0.0  # that this thread has spent on it


compilation = _Compilation()


def work_clock() -> float:
    """Seconds since some moment. Only differences within one thread mean anything."""
    return time.perf_counter() - compilation.seconds
