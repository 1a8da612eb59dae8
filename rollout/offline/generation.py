"""Generation on several ranks: pipelines split the prompts, and rows travel to the first rank."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from rollout.agents import Agents, Play
from rollout.data.task import Task
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import (
    Ranks,
    background_ranks,
    broadcast,
    receive,
    require_equal,
    send,
)
from rollout.engine.events import Event
from rollout.engine.request import Request
from rollout.engine.session import Session
from rollout.kernels.device import work_clock
from rollout.result import Stats, stats_since, stats_sum
from rollout.rewards.episodes import Episode


class Update(NamedTuple):
    events: list[Event]
    finished: list[Episode]  # their rows have the ``id`` and the ``prompt_id`` of their sample


Player = Callable[[Request], Generator[Any, None, None]]  # of updates


def sample(
    session: Session, task: Task, request: Request, *, with_events: bool
) -> Generator[Update, None, None]:
    with closing(session.stream(request, with_events=with_events)) as updates:
        for events, rows in updates:
            parser = task.environments.parser
            yield Update(events, [Episode.of(x, task.examples[x.prompt_id], parser) for x in rows])


def play(
    session: Session, task: Task, request: Request, *, at_once: int
) -> Generator[Update, None, None]:
    """The same, with an agent."""
    n, ids = request.n, dict[Play, int]()
    waiting = (i * n + j for i in request.selected for j in range(n))
    with session, closing(Agents(session.checker, task)) as agents:
        while True:
            for row_id in islice(waiting, at_once - len(ids)):
                seed = request.seeds[row_id // n] * n + row_id % n
                ids[agents.start(task.examples[row_id // n], seed)] = row_id
            if not ids:
                return
            ended = {ids.pop(each): each.episode for each in agents.run(session) if each.episode}
            for row_id, episode in ended.items():
                episode.last_row.id, episode.last_row.prompt_id = row_id, row_id // n
            yield Update([], list(ended.values()))


def generate_on_ranks(
    player: Player,
    stats: Stats,
    request: Request,
    link: StageLink,
    first_prompt: int = 0,
    *,
    timeout: float = 1800,
) -> Generator[Update, None, None]:
    """Run this rank's share of the prompts, from the first rank's ``first_prompt`` on.

    The first rank yields its own steps and the other pipelines' finished rows, and its session's
    ``stats`` count them all. Threads carry the rows, so that no loop waits for another.
    """
    ranks, prompts = link.ranks, request.prompts
    if ranks.size > 1:
        require_equal("the dataset's tokens", hash(tuple(hash(tuple(x)) for x in prompts)), ranks)
    remaining = replace(request, selected=range(broadcast(first_prompt, ranks), len(prompts)))
    own = remaining.split(link.pipelines)[link.pipeline]
    senders = range(link.stages, ranks.size, link.stages)  # the first rank of each other pipeline
    background = background_ranks(ranks, timeout) if senders else ranks
    with closing(player(own)) as updates:
        if senders and ranks.is_first:
            yield from _with_deliveries(updates, stats, senders, background)
        elif ranks.rank in senders:
            _deliver(updates, stats, background)
        else:
            yield from updates


def _deliver(updates: Iterable[Update], stats: Stats, ranks: Ranks) -> None:
    """Send the finished rows with the work since the last such message, and at the end ``None``."""
    thread, delivered = ThreadPoolExecutor(1), Stats()
    sending: Future[None] = Future()
    for rows in filter(None, (update.finished for update in updates)):
        if sending.done():
            sending.result()  # raises if the last delivery failed
        sending = thread.submit(send, (rows, stats_since(delivered, stats)), 0, ranks)
        delivered = replace(stats)
    thread.submit(send, None, 0, ranks).result()
    thread.shutdown()


def _with_deliveries(
    updates: Iterable[Update], stats: Stats, senders: range, ranks: Ranks
) -> Iterator[Update]:
    arrivals: SimpleQueue[Any] = SimpleQueue()
    started, senders_left = work_clock(), len(senders)

    def listen(sender: int) -> None:
        try:
            while (delivery := receive(sender, ranks)) is not None:
                arrivals.put(delivery)
            arrivals.put(None)
        except Exception as error:  # for the main thread to raise
            arrivals.put(error)

    def next_arrival() -> Update:
        nonlocal senders_left
        if isinstance(arrival := arrivals.get(), Exception):
            raise arrival
        senders_left -= arrival is None
        rows, work = arrival or ([], Stats())
        # The pipelines work at the same time, so their seconds do not add up.
        vars(stats).update(vars(stats_sum([stats, work])), seconds=work_clock() - started)
        return Update([], rows)

    for sender in senders:
        Thread(target=listen, args=(sender,), daemon=True).start()
    for update in updates:
        yield update
        while not arrivals.empty():
            yield next_arrival()
    while senders_left:
        yield next_arrival()
