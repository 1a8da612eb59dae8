"""CUDA graphs: a step's kernels, recorded once and launched together."""

import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.errors import log_once
from rollout.kernels import cuda
from rollout.kernels.device import to_device

Step = Callable[[], Tensor]

_TRIES = 2  # a step's first run may wait for the device only to check or compile a kernel
_MOST_GRAPHS = 512  # a session whose requests all differ would otherwise record without end
_WAIT_WARNING = "called a synchronizing CUDA operation"
_FREE_SHARE = 0.1  # of the device, which stays free for NCCL and the driver if it can

_lock = threading.RLock()  # the warnings' settings are the whole process's
_free_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def bucket(tokens: int) -> int:
    """The size to which a step is filled up, so that a few graphs serve every step.

    A small step's time goes into reading the weights, so idle tokens cost less than recordings do.
    From 256 on, there are four sizes to each doubling.
    """
    if tokens <= 32:
        return 8 if tokens <= 8 else 32
    return tokens + -tokens % max(64, 2 ** (tokens - 1).bit_length() // 8)


class Graphs:
    """Steps that run one after another, and so can share all their memory.

    A step's first run is a plain one, which is its warm-up too. If that did not wait for the
    device, its second run records it. So no run costs the host more than a plain one does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.logits: Tensor | None = None  # [k, v]: where every forward leaves its own
        self.workspace_bytes = 0  # the most that one step allocates, as far as is known
        self._inputs: dict[Hashable, Tensor] = {}
        self._recorder: Recorder | None = None
        self._replays: dict[Hashable, Step] = {}
        self._warm: set[Hashable] = set()
        self._waits: Counter[Hashable] = Counter()

    def load(self, numbers: np.ndarray) -> Tensor:
        """Send ``numbers`` to the one buffer for their shape, which a step may read."""
        if numbers.shape not in self._inputs:
            buffer = torch.empty(numbers.shape, dtype=torch.long, device=self._device)
            self._inputs[numbers.shape] = buffer
        return self._inputs[numbers.shape].copy_(to_device(numbers, self._device))

    def run(self, key: Hashable, step: Step) -> Tensor:
        """``step()``, whose result lasts until the next run of any step.

        Steps with the same ``key`` must launch the same kernels on the same buffers.
        """
        if key in self._replays:
            return self._replays[key]()
        if not cuda.is_gpu(self._device) or self._waits[key] == _TRIES:
            return step()
        if len(self._warm) > _MOST_GRAPHS:
            self.forget()
        self._recorder = recorder = self._recorder or Recorder(self._device)
        if key in self._warm:
            self._replays[key] = recorder.record(step, self.workspace_bytes)
            return self._replays[key]()
        result, has_waited = recorder.warm_up(step)
        self._waits[key] += has_waited
        if not has_waited:
            self._warm.add(key)
        elif self._waits[key] == _TRIES:
            log_once("no graph", "Some steps wait for the GPU, and so run without a CUDA graph.")
        return result

    def forget(self) -> None:
        """Drop the graphs, as when something that they point into has moved."""
        for table in (self._replays, self._warm, self._waits):
            table.clear()
        if self._recorder is not None:
            self._recorder.close()
        self._recorder = None

    def clear(self) -> None:
        """Free the buffers too."""
        self.forget()
        self._inputs, self.logits = {}, None


class Recorder:
    """Records graphs on a stream that no other recorder has, into one pool of memory.

    They all point into that stream's cuBLAS workspace, which torch 2.13 frees with any one of them.
    So they also go together.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, None
        with _lock:  # a stream is used again, because older versions never free its workspace
            free = _free_streams[device]
            self._stream = free.pop() if free else torch.cuda.Stream(device)

    def warm_up(self, step: Step) -> tuple[Tensor, bool]:
        """The step's result, and whether it waited for the device, which a graph cannot."""
        with self._on_own_stream(), _noticing_waits() as waits:
            return step(), bool(waits)

    def record(self, step: Step, workspace_bytes: int) -> Step:
        """A function that replays ``step``. Recording does not run it."""
        graph, is_first = torch.cuda.CUDAGraph(), self._pool is None
        with self._on_own_stream():
            # A pool can take only memory that torch does not hold. But emptying torch's cache is
            # slow, and so is the trainer's next step after it.
            free, total = torch.cuda.mem_get_info(self._device)
            if is_first and free < workspace_bytes + _FREE_SHARE * total:
                torch.cuda.empty_cache()
            # A trainer's other threads, such as a data loader's, may go on using the device.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                if is_first:  # one block for all to divide up. Else each larger step adds its own
                    torch.empty(workspace_bytes, dtype=torch.uint8, device=self._device)
                result = step()
            except RuntimeError as error:  # torch cannot undo a failed capture, so we cannot go on
                error.add_note('This came up in recording a CUDA graph. layout="padded" has none.')
                raise
            finally:
                graph.capture_end()
        self._pool = graph.pool()  # type: ignore[assignment]

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return result

        return replay

    def close(self) -> None:
        """Call it once its graphs are gone."""
        _free_streams[self._device].append(self._stream)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        # Autocast's cache of cast weights may be emptied while a graph still points into it.
        dtype, is_on = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        autocast = torch.autocast("cuda", dtype, is_on, cache_enabled=False)
        main_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        try:
            with _lock, torch.cuda.device(self._device), torch.cuda.stream(self._stream), autocast:
                yield
        finally:
            main_stream.wait_stream(self._stream)


@contextmanager
def _noticing_waits() -> Iterator[list[Warning]]:
    """This thread's waits for the device. The mode "error" would raise in a reward's thread too."""
    waits, thread, mode = list[Warning](), threading.get_ident(), torch.cuda.get_sync_debug_mode()
    show = warnings.showwarning

    def notice(message: Any, *place: Any) -> None:
        if _WAIT_WARNING not in str(message):
            show(message, *place)
        elif threading.get_ident() == thread:
            waits.append(message)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WAIT_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = notice  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode(max(mode, 1))  # 1 warns
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
