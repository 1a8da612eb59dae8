"""Data-parallel generation: ranks share the prompts, and their rows travel to the first."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, fields, replace
from datetime import timedelta
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch.distributed as dist

from rollout.distributed import groups as ranks
from rollout.engine.loop import Call, Steps
from rollout.engine.row import Row
from rollout.result import Stats


def shared_steps(call: Call, first: int, stages: int, timeout: float) -> Steps:
    """Run this pipeline's share of the prompts from the first rank's ``first`` on.

    The first rank yields its own steps and the others' finished rows, and adds up their stats.
    Threads carry the rows, on a group of their own, so that no loop waits for another.
    """
    prompts = call.request.prompts
    if ranks.count() > 1:
        ranks.require_equal("the dataset's tokens", hash(tuple(map(hash, map(tuple, prompts)))))
    remaining = range(ranks.on_first(lambda: first), len(prompts))
    shares = call.request.share_out(remaining, ranks.count() // stages)
    senders = range(stages, ranks.count(), stages)
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) if senders else None
    with closing(call.steps(shares[ranks.rank() // stages])) as steps:
        if not senders or ranks.rank() % stages:
            yield from steps
        elif ranks.rank() == 0:
            yield from _receive(steps, call.stats, senders, group)
        else:
            _send(steps, call.stats, group)


def _send(steps: Iterable[list[Row]], stats: Stats, group: Any) -> None:
    thread, told = ThreadPoolExecutor(1), Stats()
    last: Future[None] = Future()
    for rows in steps:
        if finished := [replace(row, negative=None) for row in rows if row.finish_reason]:
            gain = Stats(*(a - b for a, b in zip(astuple(stats), astuple(told), strict=True)))
            if last.done():
                last.result()
            last = thread.submit(dist.send_object_list, [(finished, gain)], 0, group)
            told = replace(stats)
    thread.submit(dist.send_object_list, [None], 0, group).result()
    thread.shutdown()


def _receive(
    steps: Iterable[list[Row]], stats: Stats, senders: range, group: Any
) -> Iterator[list[Row]]:
    arrivals: SimpleQueue[Any] = SimpleQueue()
    started, still_open = time.perf_counter(), len(senders)

    def take() -> list[Row]:
        nonlocal still_open
        if isinstance(message := arrivals.get(), Exception):
            raise message
        still_open -= message is None
        rows, gain = message or ([], Stats())
        for name in (field.name for field in fields(Stats) if field.name != "seconds"):
            setattr(stats, name, getattr(stats, name) + getattr(gain, name))
        stats.seconds = max(stats.seconds, time.perf_counter() - started)
        return rows

    for sender in senders:
        Thread(target=_listen, args=(sender, group, arrivals), daemon=True).start()
    for rows in steps:
        yield rows
        while not arrivals.empty():
            yield take()
    while still_open:
        yield take()


def _listen(sender: int, group: Any, arrivals: "SimpleQueue[Any]") -> None:
    """Pass on each message, up to the ``None`` that ends them, or an error."""
    box: list[Any] = [()]
    try:
        while box[0] is not None:
            dist.recv_object_list(box, sender, group)
            arrivals.put(box[0])
    except Exception as error:  # the main thread raises it
        arrivals.put(error)
