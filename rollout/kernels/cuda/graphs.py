"""CUDA graphs: a step's kernels, recorded once and launched together."""

import threading
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

Step = Callable[[], Tensor]
_recording = threading.Lock()  # threads share the stream on which graphs are recorded


def record(step: Step, device: torch.device, others: Sequence[Step]) -> Step:
    """A function that replays ``step``. On another device than CUDA, that is ``step`` itself.

    ``step`` must read fixed buffers, and must be safe to run again on the same contents. The graph
    shares its memory with ``others``, so an output lasts until any of them runs.
    """
    if device.type != "cuda":
        return step
    # Autocast's cache of cast weights may be emptied while the graph still points into it.
    dtype, is_on = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    autocast = torch.autocast("cuda", dtype, is_on, cache_enabled=False)
    with _recording, torch.cuda.device(device), autocast:
        return _Graph(step, device, next((x for x in others if isinstance(x, _Graph)), None))


class _Graph:
    def __init__(self, step: Step, device: torch.device, share_with: "_Graph | None") -> None:
        self._device, self.cuda_graph = device, torch.cuda.CUDAGraph()
        main_stream, side_stream = torch.cuda.current_stream(), _side_stream(device)
        side_stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(side_stream):
                step()  # compiling a kernel or checking it cannot be recorded
                self._output = self._capture(step, share_with)
        finally:
            main_stream.wait_stream(side_stream)

    def __call__(self) -> Tensor:
        with torch.cuda.device(self._device):
            self.cuda_graph.replay()
        return self._output

    def _capture(self, step: Step, share_with: "_Graph | None") -> Tensor:
        """``torch.cuda.graph`` would empty torch's memory cache for every graph, which is slow."""
        if share_with is None:  # a new pool can take only memory that torch does not hold
            torch.cuda.empty_cache()
        pool = None if share_with is None else share_with.cuda_graph.pool()
        # A trainer's other threads, such as a data loader's, may go on using the device.
        self.cuda_graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return step()
        finally:
            self.cuda_graph.capture_end()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per device, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
