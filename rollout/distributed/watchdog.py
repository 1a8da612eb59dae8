"""A recipe under torchrun: joining the other ranks, and ending them all when one fails.

A rank that waits in a collective cannot tell a slow peer from a dead one, and torchrun watches its
own machine alone. So each rank has a thread that sends heartbeats through torchrun's store, and
watches those of the next rank.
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

from rollout.distributed.ranks import ALONE, Ranks, all_gather
from rollout.errors import InputError

RANK_TIMEOUT = 120.0
_HEARTBEAT_SECONDS = 0.25
_GRACE_SECONDS = 12 * _HEARTBEAT_SECONDS  # for every live rank to show itself, or read a message


def process_count() -> int:
    """The processes that torchrun has started. It is known before they have joined a group."""
    return int(os.environ.get("WORLD_SIZE", 1))


class Job:
    """This process's part in a torchrun job.

    Args:
        show: Prints the cause of a failure. It is called on each machine's first rank.
    """

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._timeout = show, RANK_TIMEOUT
        self._local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self._ranks = ALONE
        store: Any
        store, self.rank, self.size = next(dist.rendezvous("env://"))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        store = self._store = dist.PrefixStore(f"rollout/{restarts}", store)
        # A client of the store serves one thread at a time, and the main thread may wait for long.
        self._thread_store = store.clone()
        self._last_heard = time.monotonic()
        self._ending, self._has_left = threading.Lock(), threading.Event()
        self._threads = [
            threading.Thread(target=target, daemon=True)
            for target in (self._exchange_heartbeats, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()
        if self._local_rank < torch.cuda.device_count():
            torch.cuda.set_device(self._local_rank)

    def first_ranks_value(self, key: str, value: Any) -> Any:
        """The first rank's ``value``, which JSON must be able to hold. It needs no group."""
        if self.rank == 0:
            self._store.set(f"value/{key}", json.dumps(value))
        return json.loads(self._store.get(f"value/{key}"))

    def join(self, device: torch.device, rank_timeout: float, collective_timeout: float) -> Ranks:
        """Form the group of all the job's processes."""
        self._timeout = rank_timeout
        if device.type == "cuda" and device.index not in (None, self._local_rank):
            raise InputError(
                f"device: each process needs a GPU of its own, and local rank {self._local_rank} "
                f"would share {device}. Use device=cuda, and --nproc_per_node up to the "
                f"{torch.cuda.device_count()} GPUs here."
            )
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore("group", self._store),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=collective_timeout),
        )
        self._ranks = Ranks.of(dist.group.WORLD)
        return self._ranks

    def leave(self) -> None:
        """Wait until every rank is done, because the store may go with the first that exits."""
        all_gather(None, self._ranks)
        self._has_left.set()
        for thread in self._threads:
            thread.join()
        dist.destroy_process_group()

    def fail(self, message: str, status: int = 1, *, peer_may_be_gone: bool = False) -> NoReturn:
        """End every rank.

        A collective also raises when a peer has died. With ``peer_may_be_gone``, a silent rank is
        reported as the cause in place of ``message``.
        """
        cause, silent = f"rank {self.rank}: {message}", list[int]()
        with suppress(RuntimeError):  # the store is gone
            if peer_may_be_gone and (silent := self._silent_ranks()):
                cause = f"rank {silent[0]} was killed, or its machine is lost"
            cause = self._store.compare_set("failure", "", cause).decode()  # the first one counts
        first_on_machine = self.rank - self._local_rank
        self._exit(cause, status, must_show=first_on_machine in silent)

    def _silent_ranks(self) -> list[int]:
        """The ranks that send no heartbeat within the grace period."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        before = {rank: _heartbeats(self._store, rank) for rank in others}
        silent, deadline = others, time.monotonic() + _GRACE_SECONDS
        while silent and time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_SECONDS)
            silent = [rank for rank in silent if _heartbeats(self._store, rank) == before[rank]]
        return silent

    def _exchange_heartbeats(self) -> None:
        store, watched, count = self._thread_store, (self.rank + 1) % self.size, 0
        try:
            while not self._has_left.wait(_HEARTBEAT_SECONDS):
                store.add(f"heartbeats/{self.rank}", 1)
                if (new_count := _heartbeats(store, watched)) != count:
                    count, self._last_heard = new_count, time.monotonic()
                elif time.monotonic() - self._last_heard > self._timeout:
                    silence = f"has been silent for rank_timeout ({self._timeout:g} s)"
                    store.compare_set("failure", "", f"rank {watched} {silence}")
                if store.check(["failure"]):
                    self._exit(store.get("failure").decode(), 1)
        except RuntimeError:
            if not self._has_left.wait(_GRACE_SECONDS):
                self._exit("the first machine is lost, or its launcher was killed", 1)

    def _watch_store(self) -> None:
        """A store that is frozen never answers, so the heartbeat thread would not notice it."""
        while not self._has_left.wait(_HEARTBEAT_SECONDS):
            if time.monotonic() - self._last_heard > self._timeout + _GRACE_SECONDS:
                self._show(f"error: the first machine has been silent for {self._timeout:g} s")
                os._exit(1)

    def _exit(self, cause: str, status: int, *, must_show: bool = False) -> NoReturn:
        """End this process without clean-up, which could wait for a peer.

        What is on disk is whole at all times.
        """
        self._ending.acquire()
        _write_error_file(cause)
        if self._local_rank == 0 or must_show:
            self._show(f"error: {cause}" if status == 1 else cause)
        # The store may go with this process, so stay until every rank has read the cause.
        with suppress(RuntimeError):
            self._thread_store.add("informed", 1)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._thread_store.add("informed", 0) < self.size and time.monotonic() < deadline:
                time.sleep(_HEARTBEAT_SECONDS / 5)
        sys.stdout.flush()
        os._exit(status)


def _heartbeats(store: Any, rank: int) -> int:
    return store.add(f"heartbeats/{rank}", 0)  # ``get`` would wait for the first


def _write_error_file(cause: str) -> None:
    """torchrun quotes this file in its last lines."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": ascii(cause)[1:-1], "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": "", "extraInfo": details}}))
