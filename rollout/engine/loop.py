"""The decode loop: schedule, forward, sample, record."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.budget import Budget
from rollout.engine.live_model import LiveModel
from rollout.engine.request import Request
from rollout.engine.row import NextToken, Row, SampledToken
from rollout.engine.runner import ModelRunner
from rollout.engine.sampling import NOT_FINITE, Sampler, Sampling
from rollout.engine.scheduler import Scheduler
from rollout.engine.stopping import Stopper
from rollout.engine.turns import Outcome, Turns
from rollout.errors import NonFiniteLogits, PromptError
from rollout.kernels.device import work_clock
from rollout.result import Stats


class _Forward(NamedTuple):
    """A forward that has been given to the device."""

    next_tokens: list[NextToken]
    logits: Tensor


class DecodeLoop:
    """Runs the rows that it is given, a step at a time, and counts its work in ``stats``.

    On a GPU, a step starts the next step's forward before it waits for its own tokens. So the
    device is busy while the host records those. A row that has stopped wastes one token there.
    """

    def __init__(self, model: LiveModel, budget: Budget, sampler: Sampler, stats: Stats) -> None:
        self.unfinished = 0
        self._runner = ModelRunner(model, budget, sampler)
        self._scheduler = Scheduler(self._runner.cache, self._runner.drafter, budget, stats)
        self._sampler, self._stats = sampler, stats
        self._stopper, self._turns = Stopper(), Turns(model.policy.vocab_size, stats)
        self._ahead: _Forward | None = None  # the next step's forward, if it has been started

    def expect_anything(self) -> None:
        """Prepare for an open session, in which requests of any size may come at any time."""
        self._runner.expect_anything()

    def add_request(self, request: Request) -> None:
        """Queue all the rows of ``request``. Each is made only as it is admitted."""
        self._add(request, request.rows(), len(request))

    def add_rows(self, request: Request, rows: Sequence[Row]) -> None:
        """Queue these unfinished rows of ``request``. They may have tokens from another loop."""
        for row in rows:
            if row.turn_start < len(row.completion):  # its last token may have ended a turn
                self._stopper.check(row)
                self._turns.wait_if_stopped(row)
        self._add(request, rows, len(rows))

    def _add(self, request: Request, rows: Iterable[Row], count: int) -> None:
        if not self.unfinished:
            self._ahead = None
            self._scheduler.release_finished()
            self._runner.allow_new_modes()
        self._runner.expect(request)
        self._scheduler.add(rows)
        self.unfinished += count

    def step(self) -> list[Row]:
        """Run one forward, and return the rows that gained a token or a reply, or that finished."""
        with timed(self._stats), self._runner.ready(), torch.no_grad():
            rows = self._decode()
        self.unfinished -= sum(row.finish_reason is not None for row in rows)
        return rows

    def _decode(self) -> list[Row]:
        """Schedule and run a forward, sample from it, and record the tokens and any replies."""
        forward = self._ahead or self._schedule_and_forward()
        self._ahead = None
        changed = []
        if forward is not None:
            wanted = [each for each in forward.next_tokens if each.is_wanted]
            changed = [each.row for each in wanted]
            while wanted:  # one round, and another for the rows whose draft was right
                sampling = self._sampler.start(wanted, forward.logits)
                if self._runner.runs_ahead:
                    self._ahead = self._schedule_and_forward(sampling)
                wanted = self._record(wanted, sampling.wait(), forward.logits)
        answered = self._apply(self._turns.outcomes(wait=forward is None))
        return list(dict.fromkeys(changed + answered))  # each row once

    def _schedule_and_forward(self, sampling: Sampling | None = None) -> _Forward | None:
        """Start a forward, if there is anything to compute. It may read ``sampling``'s tokens."""
        batch = self._scheduler.schedule(sampling.placeholders() if sampling else None)
        if not batch.spans:
            return None
        return _Forward(batch.next_tokens, self._runner.forward(batch.spans, sampling))

    def _record(
        self, wanted: Sequence[NextToken], sampled: Sequence[SampledToken], logits: Tensor | None
    ) -> list[NextToken]:
        """Add each token to its row. Returns the further tokens that these logits can give."""
        following = []
        for next_token, result in zip(wanted, sampled, strict=True):
            row = next_token.row
            if result.problem:
                where = f" (row {row.id}, token {len(row.completion)})"
                error = NonFiniteLogits if result.problem == NOT_FINITE else PromptError
                raise error(row.prompt_id, result.problem, where)
            if logits is not None and row.settings.logits_limit is not None:
                row.settings.logits_limit.count_token(len(row.completion) + 1)
                row.logits.append(logits[next_token.logit_indices[0]].clone())
            row.completion.append(result.token)
            row.packed_records += result.records
            self._stopper.check(row)
            self._turns.wait_if_stopped(row)
            if next_token.draft and next_token.draft[0] == result.token:
                self._stats.accepted += 1
                if not (row.finish_reason or row.is_waiting):
                    following.append(next_token.following())
        self._stats.generated += len(sampled)
        return following

    def _apply(self, outcomes: Sequence[Outcome]) -> list[Row]:
        """Give rows their environments' answers, and return those rows."""
        rows = list(map(self._turns.apply, outcomes))
        self._scheduler.resume(rows)
        return rows

    def abort(self, rows: Sequence[Row]) -> None:
        """End these unfinished rows, and free their cache."""
        for row in rows:
            self._turns.cancel(row)
            self._stopper.finish(row, "abort")
        self._scheduler.release_finished()
        self.unfinished -= len(rows)

    def pause(self) -> None:
        """Free all that depends on the weights. The next step computes the running rows again."""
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
