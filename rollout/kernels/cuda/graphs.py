"""CUDA graphs: a step's kernels, recorded once and launched together."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

WARM_UPS = 3


class Graph:
    """Records ``step``, and replays it when called.

    ``step`` must read fixed buffers, and must be safe to run several times on the same contents.
    The graph shares its memory with ``share_with``, so an output lasts until either runs again.
    """

    def __init__(
        self, step: Callable[[], Tensor], device: torch.device, share_with: "Graph | None"
    ) -> None:
        self._device, self.cuda_graph = device, torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream = _side_stream(device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # compilation and tuning cannot be recorded
                for _ in range(WARM_UPS):
                    step()
            torch.cuda.current_stream().wait_stream(stream)
            pool = None if share_with is None else share_with.cuda_graph.pool()
            # A trainer's other threads, such as a data loader's, may go on using the device.
            with torch.cuda.graph(self.cuda_graph, pool, stream, capture_error_mode="thread_local"):
                self._output = step()

    def __call__(self) -> Tensor:
        with torch.cuda.device(self._device):
            self.cuda_graph.replay()
        return self._output


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per device, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
