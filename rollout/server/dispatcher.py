"""Runs calls in a session. Any thread hands them in, and the session's own thread takes steps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from rollout.engine.request import Request
from rollout.engine.session import Session
from rollout.engine.snapshot import Snapshot
from rollout.server.call import Refusal

_IDLE_SECONDS = 0.01


class Progress(NamedTuple):
    rows: list[Snapshot]
    is_last: bool


@dataclass(eq=False)
class Job:
    request: Request
    report: Callable[[Progress | Refusal], object]  # it must not wait
    next_report: float  # in tokens. A call that does not stream needs only the last
    is_cancelled: bool = False
    ids: list[int] = field(default_factory=list)
    running: int = 0  # of those rows


class Dispatcher:
    def __init__(self) -> None:
        self._inbox: SimpleQueue[Callable[[Session], None]] = SimpleQueue()
        self._jobs: dict[int, Job] = {}  # by the ids of their rows

    def submit(self, job: Job, saved: Sequence[Snapshot] = ()) -> None:
        self._inbox.put(partial(self._start, job, saved))

    def cancel(self, job: Job) -> None:
        job.is_cancelled = True
        self._inbox.put(partial(self._drop, job))

    def forget(self, tokens: Sequence[int]) -> None:
        self._inbox.put(lambda session: session.forget(tokens))

    def step(self, session: Session) -> list[int]:
        """Take in what has come, and run one forward. With no work, it waits a moment for some.

        Returns the ids of the rows that have ended and belong to no call.
        """
        with suppress(Empty):
            self._inbox.get(not session.unfinished, _IDLE_SECONDS)(session)
            while True:
                self._inbox.get_nowait()(session)
        ended = {row_id: self._jobs.get(row_id) for row_id in session.advance()}
        for job in filter(None, ended.values()):
            job.running -= 1
            if not job.running:
                job.report(Progress(self._remove(job, session), is_last=True))
        for job in {job for job in self._jobs.values() if job.next_report < float("inf")}:
            if (count := sum(map(session.sampled_count, job.ids))) >= job.next_report:
                # Each report is parsed from its start, so those of a long answer come less often.
                job.next_report = count + max(len(job.ids), count // 64)
                job.report(Progress(list(map(session.snapshot, job.ids)), is_last=False))
        return [row_id for row_id, job in ended.items() if job is None]

    def suspend(self, session: Session) -> None:
        """The session is about to end. Its calls go on in the next one that takes a step."""
        for job in dict.fromkeys(self._jobs.values()):
            self.submit(job, self._remove(job, session))

    def _start(self, job: Job, saved: Sequence[Snapshot], session: Session) -> None:
        if not job.is_cancelled:
            job.ids = session.submit(job.request, saved)
            job.running = len(job.ids) - sum(bool(row.finish_reason) for row in saved)
            self._jobs |= dict.fromkeys(job.ids, job)

    def _drop(self, job: Job, session: Session) -> None:
        if job.ids:
            session.abort(job.ids)
            self._remove(job, session)

    def _remove(self, job: Job, session: Session) -> list[Snapshot]:
        ids, job.ids = job.ids, []
        for row_id in ids:
            del self._jobs[row_id]
        return list(map(session.pop, ids))
