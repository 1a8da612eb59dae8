"""The decode loop across pipeline stages.

The prompts are dealt to micro-batches, each with its own loop and cache. Every stage runs all of
them, one after another. A scheduler depends only on the prompts, the sampled tokens and the
environments' replies, so the stages agree on each step without telling each other::

    stage 0   A1  B1  A2  B2  A3        hidden states go to the next stage
    stage 1       A1  B1  A2  B2        and the last stage's tokens and replies go to all

After any number of steps, all the stages have the very same rows.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import Ranks, all_gather
from rollout.engine.budget import Budget
from rollout.engine.loop import Changes, DecodeLoop
from rollout.engine.request import Request
from rollout.engine.row import Row
from rollout.engine.row_table import NextTokens
from rollout.engine.sampling import Sampled
from rollout.engine.turns import Outcome


class _StepResult(NamedTuple):
    """What the last stage tells the others after a step."""

    sampled: Sampled | None  # unless no token was asked for
    outcomes: list[Outcome]


def common_budget(budget: Budget, ranks: Ranks) -> Budget:
    """The largest budget that every rank can hold. Stages must schedule alike."""
    budgets = all_gather(budget, ranks)
    limits = "rows", "branches", "cache_tokens", "upfront_cache_tokens"
    return replace(budget, **{name: min(getattr(x, name) for x in budgets) for name in limits})


class Pipeline:
    """This rank's stage of a model, with the methods of a ``DecodeLoop``.

    Every stage must make the same calls. The last one alone calls the environments.

    Args:
        largest_row: The cached tokens of the longest row, if a later request may bring that.
    """

    def __init__(self, link: StageLink, largest_row: int, *loop_arguments: Any) -> None:
        self._link, self._largest_row, self._loop_arguments = link, largest_row, loop_arguments
        self._loops: list[_StageLoop] = []
        self._round_robin: deque[_StageLoop] = deque()  # the next to take a step comes first

    @property
    def unfinished(self) -> int:
        return sum(loop.unfinished for loop in self._loops)

    def add_request(self, request: Request) -> None:
        self._make_loops(request)
        for loop, share in zip(self._loops, request.split(len(self._loops)), strict=True):
            loop.add_request(share)

    def add_rows(self, request: Request, rows: Sequence[Row]) -> None:
        """A prompt's samples stay together, in the micro-batch that has the fewest rows."""
        self._make_loops(request)
        shares: dict[_StageLoop, list[Row]] = {loop: [] for loop in self._loops}
        for _, samples in groupby(rows, key=lambda row: row.prompt_index):
            emptiest = min(shares, key=lambda loop: loop.unfinished + len(shares[loop]))
            shares[emptiest] += samples
        for loop, share in shares.items():
            loop.add_rows(request, share)

    def step(self) -> Changes:
        """Take a step of the next micro-batch."""
        while not self._round_robin[0].unfinished:
            self._round_robin.rotate(-1)
        loop = self._round_robin[0]
        self._round_robin.rotate(-1)
        loop.may_wait = not any(other.is_busy for other in self._loops if other is not loop)
        changes = loop.step()
        if not self.unfinished:
            self.finish_messages()
        return changes

    def finish_messages(self) -> None:
        """Receive and drop what is still on its way. No step may follow for an unfinished row."""
        for loop in self._loops:
            loop.receive_result()
        for micro_batch in range(len(self._loops)):
            self._link.finish_sending(micro_batch)

    def close(self) -> None:
        for loop in self._loops:
            loop.close()

    def _make_loops(self, first: Request) -> None:
        if self._loops:
            return
        link, (model, budget, *others) = self._link, self._loop_arguments
        model.policy.receive_hidden = link.receive_from_previous
        # One micro-batch per stage keeps all stages busy, but each must hold the largest row, and
        # both branches of a guided one.
        rows_that_fit = budget.cache_tokens // max(self._largest_row, first.largest_row(), 1)
        count = max(min(link.stages, budget.rows, budget.branches // 2, rows_that_fit), 1)
        part = replace(
            budget,
            rows=budget.rows // count,
            branches=budget.branches // count,
            cache_tokens=budget.cache_tokens // count,
            can_run_ahead=False,  # the earlier stages lack the tokens, and all must schedule alike
        )
        self._loops = [_StageLoop(link, index, model, part, *others) for index in range(count)]
        self._round_robin.extend(self._loops)


class _StageLoop(DecodeLoop):
    """The loop of one micro-batch on one stage.

    It records each step's tokens at the start of its next step. So the other micro-batches run
    while the later stages work on this one.
    """

    is_busy = False  # whether its last step had anything to compute
    may_wait = False  # for a reply, if it has nothing to compute

    def __init__(self, link: StageLink, micro_batch: int, *loop_arguments: Any) -> None:
        super().__init__(*loop_arguments)
        self._link, self._micro_batch = link, micro_batch
        self._awaited: NextTokens | None = None  # None if no result is due
        self._own_result = _StepResult(None, [])  # on the last stage

    def receive_result(self) -> tuple[NextTokens | None, _StepResult]:
        """The tokens that the last step asked for, and the last stage's result for them."""
        awaited, self._awaited, link = self._awaited, None, self._link
        if awaited is None:
            return None, _StepResult(None, [])
        result = self._own_result if link.is_last else link.receive_value(link.stages - 1)
        return awaited, result

    def _decode(self, changes: Changes) -> None:
        awaited, result = self.receive_result()
        if awaited and result.sampled:
            self._record(awaited, result.sampled, None, changes)
        self._apply(result.outcomes, changes)
        batch = self._scheduler.schedule()
        self.is_busy = bool(batch.spans)
        output = self._runner.forward(batch.spans) if batch.spans else None
        if output is not None:
            routing = [self._routing_so_far(output)] if self._runner.cache.keeps_routing else []
            if not self._link.is_last:
                self._link.send_to_next(output, self._micro_batch, *routing)
        if batch.next_tokens or self._turns.waiting:
            self._awaited = batch.next_tokens
            if self._link.is_last:
                self._send_result(batch.next_tokens, output)

    def _routing_so_far(self, like: Tensor) -> Tensor | None:
        """The forward's routing in this stage and the earlier ones, which the cache then keeps."""
        cache, stage = self._runner.cache, self._link.stage
        parts = [cache.routing, self._link.receive_value(stage - 1) if stage else None]
        if not (known := [x.to(like.device) for x in parts if x is not None]):
            return None
        cache.store_routing(routing := torch.stack(known).amax(0))  # others' layers are 0 in each
        return routing.cpu()

    def _send_result(self, wanted: NextTokens, logits: Any) -> None:
        sampled = self._sampler.start(wanted, logits).wait() if wanted else None
        outcomes = self._turns.outcomes(wait=self.may_wait and not self.is_busy)
        self._own_result = _StepResult(sampled, outcomes)
        self._link.send_to_earlier(self._own_result, self._micro_batch)
