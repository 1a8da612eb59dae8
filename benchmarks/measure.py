"""One engine on one workload, in a process of its own."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from benchmarks.engines import ENGINES, Ours, Setup
from benchmarks.limit import Rates, limit_seconds, measure_rates
from benchmarks.workloads import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Measurement:
    workload: str
    engine: str
    tokens: int
    seconds: float
    peak_mb: float  # above the level after loading
    share: float | None = None  # of the machine's limit

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(
    name: str, work: Workload, engine: str, setup: Setup, rates: Rates | None = None
) -> Measurement:
    """Given the machine's ``rates`` from just before, it takes the better of those and new ones."""
    torch.manual_seed(0)
    run = ENGINES[engine](setup)
    peak_mb = watch_memory(setup.device)  # before the warm-up, whose lazy imports count too
    run(work.with_other_shapes() if setup.device == "cuda" else work.warm_up())
    start = time.perf_counter()
    tokens = run(work)  # a Python int, so the device has finished
    seconds, peak, share = time.perf_counter() - start, peak_mb(), None
    if rates is not None and isinstance(run, Ours):
        best = Rates(*map(max, astuple(rates), astuple(measure_rates(setup.dtype, setup.device))))
        share = limit_seconds(run.model, best, work.prompts, run.lengths) / seconds
    return Measurement(name, engine, tokens, seconds, peak, share)


def medians(results: Sequence[Measurement]) -> list[Measurement]:
    """For each engine on each workload: its run of median speed, with its median share."""
    runs: dict[tuple[str, str], list[Measurement]] = {}
    for result in sorted(results, key=lambda x: x.rate):
        runs.setdefault((result.workload, result.engine), []).append(result)
    found = []
    for key in dict.fromkeys((x.workload, x.engine) for x in results):
        shares = [x.share for x in runs[key] if x.share]
        middle = runs[key][len(runs[key]) // 2]
        found.append(replace(middle, share=median(shares) if shares else None))
    return found


def watch_memory(device: str) -> Callable[[], float]:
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
