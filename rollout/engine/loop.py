"""The decode loop: schedule, forward, sample, record."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.engine.budget import Budget
from rollout.engine.live_model import LiveModel
from rollout.engine.request import Request
from rollout.engine.row import Row
from rollout.engine.row_table import NextTokens
from rollout.engine.runner import ModelRunner
from rollout.engine.sampling import NOT_FINITE, Sampled, Sampler, Sampling
from rollout.engine.scheduler import Scheduler
from rollout.engine.stopping import finish, stop_if_ended
from rollout.engine.turns import Outcome, Turns
from rollout.errors import NonFiniteLogits, PromptError
from rollout.kernels.device import work_clock
from rollout.result import Stats


class _Forward(NamedTuple):
    """A forward that has been given to the device."""

    next_tokens: NextTokens
    logits: Tensor


class Changes(NamedTuple):
    """What a step has done to the rows."""

    rows: list[Row]  # those that gained a token or a reply, or finished. A row may recur
    finished: list[Row]
    successors: list[Row]  # new rows, each with the id of one that it replaces


class DecodeLoop:
    """Runs the rows that it is given, a step at a time, and counts its work in ``stats``.

    On a GPU, a step starts the next step's forward before it waits for its own tokens. So the
    device is busy while the host records those. A row that has stopped wastes one token there.
    """

    def __init__(self, model: LiveModel, budget: Budget, sampler: Sampler, stats: Stats) -> None:
        self.unfinished = 0
        self._runner = ModelRunner(model, budget, sampler)
        self._scheduler = Scheduler(self._runner, budget, stats)
        self._sampler, self._stats = sampler, stats
        self._turns = Turns(model.policy.vocabulary, stats)
        self._is_stop_token = np.zeros(model.policy.vocab_size, bool)  # of any request
        self._ahead: _Forward | None = None  # the next step's forward, if it has been started

    def forget(self, tokens: Sequence[int]) -> None:
        self._scheduler.release_finished()
        self._runner.cache.forget(tokens)

    def add_request(self, request: Request) -> None:
        """Queue all the rows of ``request``. Each is made only as it is admitted."""
        self._add(request, request.rows(), len(request))

    def add_rows(self, request: Request, rows: Sequence[Row]) -> None:
        """Queue these unfinished rows of ``request``. They may have tokens from another loop."""
        for row in rows:
            if row.turn_start < len(row.completion):  # its last token may have ended a turn
                stop_if_ended(row)
                self._turns.wait_if_stopped(row)
        self._add(request, rows, len(rows))

    def _add(self, request: Request, rows: Iterable[Row], count: int) -> None:
        if not self.unfinished:
            self._ahead = None
            self._scheduler.release_finished()
            self._runner.allow_new_modes()
        if request.settings.options.keep_routing and not self._runner.cache.keeps_routing:
            self._ahead = None  # what the cache holds has no routing
            self._scheduler.set_all_aside()
            self._runner.keep_routing()
        self._runner.expect(request, self.unfinished)
        self._is_stop_token[list(request.settings.sampling.stop_tokens)] = True
        self._scheduler.add(rows)
        self.unfinished += count

    def step(self) -> Changes:
        """Run one forward."""
        changes = Changes([], [], [])
        with timed(self._stats), self._runner.ready(), torch.no_grad():
            self._decode(changes)
        self.unfinished -= len(changes.finished)
        return changes

    def _decode(self, changes: Changes) -> None:
        """Schedule and run a forward, sample from it, and record the tokens and any replies."""
        forward = self._ahead or self._schedule_and_forward()
        self._ahead = None
        if forward is not None:
            wanted = self._scheduler.still_wanted(forward.next_tokens)
            while wanted:  # one round, and another for the rows whose draft was right
                sampling = self._sampler.start(wanted, forward.logits, self._runner.cache.graphs)
                if self._runner.runs_ahead:
                    self._scheduler.advance(wanted, sampling.placeholders())
                    self._ahead = self._schedule_and_forward(sampling)
                wanted = self._record(wanted, sampling.wait(), forward.logits, changes)
        self._apply(self._turns.outcomes(wait=forward is None), changes)

    def _schedule_and_forward(self, sampling: Sampling | None = None) -> _Forward | None:
        """Start a forward, if there is anything to compute. It may read ``sampling``'s tokens."""
        batch = self._scheduler.schedule(is_ahead=sampling is not None)
        if not batch.spans:
            return None
        return _Forward(batch.next_tokens, self._runner.forward(batch.spans, sampling))

    def _record(
        self, wanted: NextTokens, sampled: Sampled, logits: Tensor | None, changes: Changes
    ) -> NextTokens:
        """Add each token to its row. Returns the further tokens that these logits can give."""
        rows, goes_on = wanted.table.rows, np.ones(len(wanted), bool)
        for line, problem in sampled.problems.items():
            where = f" (row {rows[line].id}, token {len(rows[line].completion)})"
            error = NonFiniteLogits if problem == NOT_FINITE else PromptError
            raise error(rows[line].prompt_id, problem, where)
        wanted.append_to_rows(sampled.tokens, sampled.records)
        for line in wanted.table.may_stop(self._is_stop_token[sampled.tokens]):
            row = rows[line]
            if logits is not None and row.settings.logits_limit is not None:
                row.logits.append(logits[wanted.logit_indices.item(line, 0)].clone())
                row.settings.logits_limit.count_token(len(row.completion))
            stop_if_ended(row)
            self._turns.wait_if_stopped(row)
            goes_on[line] = not (row.finish_reason or row.is_waiting)
        stopped = rows[~goes_on].tolist()
        self._scheduler.advance(wanted, sampled.tokens, stopped)
        changes.rows.extend(rows.tolist())
        changes.finished.extend(row for row in stopped if row.finish_reason)
        is_accepted = wanted.are_drafted(sampled.tokens)
        self._stats.generated += len(wanted)
        self._stats.accepted += int(is_accepted.sum())
        return wanted.following(np.flatnonzero(is_accepted & goes_on))

    def _apply(self, outcomes: Sequence[Outcome], changes: Changes) -> None:
        """Give rows their environments' answers."""
        rows = list(map(self._turns.apply, outcomes))
        self._scheduler.resume(rows)
        changes.rows.extend(rows)
        changes.finished.extend(row for row in rows if row.finish_reason and not row.successor)
        changes.successors.extend(row.successor for row in rows if row.successor)

    def abort(self, rows: Sequence[Row]) -> None:
        """End these unfinished rows, and free their cache."""
        self._scheduler.save_routing(rows)
        for row in rows:
            self._turns.cancel(row)
            finish(row, "abort")
        self._scheduler.release_finished()
        self.unfinished -= len(rows)

    def pause(self) -> None:
        """Free all that depends on the weights. The next step computes the running rows again."""
        self._scheduler.save_routing()  # a row may be aborted before then
        self._release()
        self._sampler.policy_version += 1

    def close(self) -> None:
        """Free all memory now, even if a traceback still holds the loop."""
        self._turns.close()
        self._release()

    def _release(self) -> None:
        self._ahead = None
        self._scheduler.set_all_aside()
        self._runner.release()


@contextmanager
def timed(stats: Stats) -> Iterator[None]:
    """Add the block's time to ``stats``, without the time spent compiling kernels."""
    start = work_clock()
    yield
    stats.seconds += work_clock() - start
