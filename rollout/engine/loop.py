"""The decode loop: schedule, forward, sample, record."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from rollout.engine.budget import Budget
from rollout.engine.live_model import LiveModel
from rollout.engine.request import Request
from rollout.engine.row import NextToken, Row
from rollout.engine.runner import ModelRunner
from rollout.engine.sampling import SampledToken, Sampler
from rollout.engine.scheduler import Scheduler
from rollout.engine.stopping import Stopper
from rollout.engine.turns import Turns
from rollout.errors import NonFiniteLogits, PromptError
from rollout.kernels.clock import work_clock
from rollout.result import Stats


class DecodeLoop:
    """Runs the rows that it is given, a step at a time, and counts its work in ``stats``."""

    def __init__(self, model: LiveModel, budget: Budget, sampler: Sampler, stats: Stats) -> None:
        self.unfinished = 0
        self._runner = ModelRunner(model, budget, sampler)
        self._scheduler = Scheduler(self._runner.cache, self._runner.drafter, budget, stats)
        self._sampler, self._stats = sampler, stats
        self._stopper, self._turns = Stopper(), Turns(model.policy.vocab_size)
        self._policy_version = 0

    def add(self, request: Request, rows: Iterable[Row]) -> None:
        """Queue all the rows of ``request``. An iterator is read only as they are admitted."""
        if not self.unfinished:
            self._scheduler.release_finished()
            self._runner.allow_new_modes()
        self._runner.expect(request)
        self._scheduler.add(rows)
        self.unfinished += len(request)

    def step(self) -> list[Row]:
        """Run one forward, and return the rows that gained a token or a reply, or that finished."""
        with timed(self._stats), self._runner.ready():
            rows = self._decode()
        self.unfinished -= sum(row.finish_reason is not None for row in rows)
        return rows

    def _decode(self) -> list[Row]:
        batch = self._scheduler.schedule()
        if batch.spans:
            logits = self._runner.forward(batch.spans)
            wanted = batch.next_tokens
            while wanted:  # one round, and another for the rows whose draft was right
                sampled = self._sampler.sample(wanted, logits)
                wanted = self._record(wanted, sampled, logits)
        answered = self._turns.collect_replies(wait=not batch.spans)
        self._scheduler.resume(answered)
        changed = [each.row for each in batch.next_tokens] + answered
        return list(dict.fromkeys(changed))

    def _record(
        self, wanted: Sequence[NextToken], sampled: Sequence[SampledToken], logits: Tensor | None
    ) -> list[NextToken]:
        """Add each token to its row. Returns the further tokens that these logits can give."""
        following = []
        for next_token, result in zip(wanted, sampled, strict=True):
            row = next_token.row
            if result.problem:
                where = f" (row {row.id}, token {len(row.completion)})"
                error = NonFiniteLogits if math.isnan(result.entropy) else PromptError
                raise error(row.prompt_id, result.problem, where)
            if logits is not None and row.settings.logits_limit is not None:
                row.settings.logits_limit.count_token(len(row.completion) + 1)
                row.logits.append(logits[next_token.logit_indices[0]].clone())
            row.append_token(*result, self._policy_version)
            self._stats.generated += 1
            self._stopper.check(row)
            self._turns.ask_if_stopped(row)
            if next_token.draft and next_token.draft[0] == result.token:
                self._stats.accepted += 1
                if not (row.finish_reason or row.is_waiting):
                    following.append(next_token.following())
        return following

    def abort(self, rows: Sequence[Row]) -> None:
        """End these unfinished rows, and free their cache."""
        for row in rows:
            self._turns.cancel(row)
            self._stopper.finish(row, "abort")
        self._scheduler.release_finished()
        self.unfinished -= len(rows)

    def pause(self) -> None:
        """Free all that depends on the weights. The next step computes the running rows again."""
        self._scheduler.preempt_all()
        self._runner.release()
        self._policy_version += 1

    def close(self) -> None:
        """Free all memory now, even if a traceback still holds the loop."""
        self._turns.close()
        self._scheduler.preempt_all()
        self._runner.release()


@contextmanager
def timed(stats: Stats) -> Iterator[None]:
    start = work_clock()
    yield
    stats.seconds += work_clock() - start
