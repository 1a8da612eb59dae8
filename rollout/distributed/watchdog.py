"""A recipe under torchrun: joining the other ranks, and ending them all when one fails.

A rank that waits in a collective cannot tell a slow peer from a dead one, and torchrun watches its
own machine alone. So each rank has a thread that talks to the others through torchrun's store.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rollout.distributed import groups as ranks

RANK_TIMEOUT = 120.0
_BEAT = 0.25  # seconds
_GRACE = 12 * _BEAT  # for every live rank to show itself, or to read a message


def process_count() -> int:
    """Known before the ranks have joined."""
    return int(os.environ.get("WORLD_SIZE", 1))


class Job:
    """``show`` prints the cause of a failure, on each machine's first rank."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.timeout, self._show = RANK_TIMEOUT, show
        self._local_rank = int(os.environ.get("LOCAL_RANK", 0))
        store: Any
        store, self.rank, self.count = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"rollout/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        # A client serves one thread at a time, and the main thread's may wait for long.
        self._store, self._own = store, store.clone()
        self._heard = time.monotonic()
        self._ending, self._left = threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=x, daemon=True) for x in (self._talk, self._time)]
        for thread in self._threads:
            thread.start()
        if self._local_rank < torch.cuda.device_count():
            torch.cuda.set_device(self._local_rank)

    def settle(self, key: str, value: Any) -> Any:
        """The first rank's ``value``, which JSON can hold."""
        if self.rank == 0:
            self._store.set(f"settled/{key}", json.dumps(value))
        return json.loads(self._store.get(f"settled/{key}"))

    def connect(self, device: torch.device, rank_timeout: float, collective_timeout: float) -> None:
        self.timeout = rank_timeout
        if device.type == "cuda" and device.index not in (None, self._local_rank):
            raise ValueError(
                f"device: each process needs a GPU of its own, and local rank {self._local_rank} "
                f"would share {device}. Use device=cuda, and --nproc_per_node up to the "
                f"{torch.cuda.device_count()} GPUs here."
            )
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore("group", self._store),
            rank=self.rank,
            world_size=self.count,
            timeout=timedelta(seconds=collective_timeout),
        )

    def leave(self) -> None:
        """Once every rank is done. The store may go with the first to exit."""
        ranks.everyones(None)
        self._left.set()
        for thread in self._threads:
            thread.join()
        dist.destroy_process_group()

    def fail(self, message: str, status: int = 1, *, may_be_an_echo: bool = False) -> NoReturn:
        """End every rank. An echo is the error that a collective gives when a peer is gone."""
        cause, silent = f"rank {self.rank}: {message}", list[int]()
        with suppress(RuntimeError):  # the store is gone
            if may_be_an_echo and (silent := self._silent()):
                cause = f"rank {silent[0]} was killed, or its machine is lost"
            cause = self._store.compare_set("failure", "", cause).decode()
        self._end(cause, status, shows=self.rank - self._local_rank in silent)

    def _silent(self) -> list[int]:
        others = [rank for rank in range(self.count) if rank != self.rank]
        before = {rank: self._store.add(f"beat/{rank}", 0) for rank in others}
        deadline = time.monotonic() + _GRACE
        while before and time.monotonic() < deadline:
            time.sleep(_BEAT)
            before = {x: n for x, n in before.items() if self._store.add(f"beat/{x}", 0) == n}
        return list(before)

    def _talk(self) -> None:
        """Show that this rank lives, and listen to the next one."""
        watched, beats = (self.rank + 1) % self.count, 0
        try:
            while not self._left.wait(_BEAT):
                self._own.add(f"beat/{self.rank}", 1)
                if (now := self._own.add(f"beat/{watched}", 0)) != beats:
                    beats, self._heard = now, time.monotonic()
                elif time.monotonic() - self._heard > self.timeout:
                    silence = f"has been silent for rank_timeout ({self.timeout:g} s)"
                    self._own.compare_set("failure", "", f"rank {watched} {silence}")
                if self._own.check(["failure"]):
                    self._end(self._own.get("failure").decode(), 1)
        except RuntimeError:
            if not self._left.wait(_GRACE):
                self._end("the first machine is lost, or its launcher was killed", 1)

    def _time(self) -> None:
        """A store that is frozen never answers, so ``_talk`` would not notice it."""
        while not self._left.wait(_BEAT):
            if time.monotonic() - self._heard > self.timeout + _GRACE:
                self._show(f"error: the first machine has been silent for {self.timeout:g} s")
                os._exit(1)

    def _end(self, cause: str, status: int, *, shows: bool = False) -> NoReturn:
        """No clean-up runs, as it could wait for a peer. What is on disk is whole at all times."""
        self._ending.acquire()
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun's last lines quote it
            details = {"py_callstack": ascii(cause)[1:-1], "timestamp": str(int(time.time()))}
            with suppress(OSError):
                Path(path).write_text(
                    json.dumps({"message": {"message": "", "extraInfo": details}})
                )
        if self._local_rank == 0 or shows:
            self._show(f"{'error: ' * (status == 1)}{cause}")
        with suppress(RuntimeError):  # stay until all have read it, as the store may go with this
            self._own.add("told", 1)
            deadline = time.monotonic() + _GRACE
            while self._own.add("told", 0) < self.count and time.monotonic() < deadline:
                time.sleep(_BEAT / 5)
        sys.stdout.flush()
        os._exit(status)
