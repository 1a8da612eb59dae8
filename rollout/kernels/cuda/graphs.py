"""CUDA graphs: a step's kernels, recorded once and launched together."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

WARM_UPS = 3


class Graph:
    """Replays ``step``, which reads fixed buffers, and does no harm if it runs again on the same.

    A graph shares its memory with the one given as ``beside``, so an output lasts only until
    either of them runs again.
    """

    def __init__(
        self, step: Callable[[], Tensor], device: torch.device, beside: "Graph | None"
    ) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream = _side_stream(device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # compilation and tuning cannot be recorded
                for _ in range(WARM_UPS):
                    step()
            torch.cuda.current_stream().wait_stream(stream)
            pool = None if beside is None else beside._graph.pool()
            # A trainer's other threads, such as a data loader's, may go on using the device.
            with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
                self._output = step()

    def __call__(self) -> Tensor:
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._output


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
