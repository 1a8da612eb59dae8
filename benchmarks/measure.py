"""One engine on one workload, in a process of its own."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch

from benchmarks.engines import ENGINES, Setup
from benchmarks.workloads import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Measurement:
    workload: str
    engine: str
    tokens: int
    seconds: float
    peak_mb: float  # above the level after loading

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(name: str, work: Workload, engine: str, setup: Setup) -> Measurement:
    torch.manual_seed(0)
    run = ENGINES[engine](setup)
    peak_mb = _watch_memory(setup.device)  # before the warm-up, whose lazy imports count too
    run(work if setup.device == "cuda" else work.warm_up())  # a GPU compiles for some shapes
    start = time.perf_counter()
    tokens = run(work)  # a Python int, so the device has finished
    return Measurement(name, engine, tokens, time.perf_counter() - start, peak_mb())


def _watch_memory(device: str) -> Callable[[], float]:
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        level = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - level) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # what loading freed must not hide later use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    level = resident_peak()
    return lambda: (resident_peak() - level) / 1e6


def resident_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
