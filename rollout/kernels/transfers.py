"""Copies between the host and a device that do not wait for the device's queue."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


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
