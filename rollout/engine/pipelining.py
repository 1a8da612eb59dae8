"""The decode loop across pipeline stages.

The prompts are dealt to micro-batches, each with its own loop and cache. Every stage runs all of
them, one after another. A scheduler depends only on the prompts and the sampled tokens, so the
stages agree on each step, and on each message's size, without telling each other::

    stage 0   A1  B1  A2  B2  A3        hidden states go to the next stage
    stage 1       A1  B1  A2  B2        and the last stage's tokens go to all
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.distributed.groups import Group, all_gather
from rollout.distributed.pipeline import StageLink
from rollout.engine.budget import Budget
from rollout.engine.live_model import LiveModel
from rollout.engine.loop import DecodeLoop
from rollout.engine.request import Request
from rollout.engine.row import NextToken, Row
from rollout.engine.sampling import SampledToken, Sampler
from rollout.result import Stats


def common_budget(budget: Budget, group: Group) -> Budget:
    """The largest budget that every rank can hold. Stages must schedule alike."""
    budgets = all_gather(budget, group)
    return replace(
        budget,
        rows=min(each.rows for each in budgets),
        branches=min(each.branches for each in budgets),
        cache_tokens=min(each.cache_tokens for each in budgets),
        upfront_cache_tokens=min(each.upfront_cache_tokens for each in budgets),
    )


class Pipeline:
    """Runs one request on this rank's stage of a model. Every stage gets every row's tokens."""

    def __init__(
        self,
        link: StageLink,
        model: LiveModel,
        request: Request,
        budget: Budget,
        sampler: Sampler,
        stats: Stats,
    ) -> None:
        self._link = link
        model.policy.receive_hidden = link.receive_from_previous
        rows = budget.rows_with(request.branches_per_row)
        count = min(link.stages, rows, budget.cache_tokens // max(request.largest_row(), 1))
        part = replace(
            budget,
            rows=rows // count,
            cache_tokens=budget.cache_tokens // count,
            can_run_ahead=False,  # the earlier stages lack the tokens, and all must schedule alike
        )
        loop_class = _LastStageLoop if link.is_last else _EarlierStageLoop
        self._loops: list[DecodeLoop] = []
        for micro_batch, share in enumerate(request.split(count)):
            loop = loop_class(link, micro_batch, model, part, sampler, stats)
            loop.add(share, share.rows())
            self._loops.append(loop)
        self._due = deque(index for index, loop in enumerate(self._loops) if loop.unfinished)

    @property
    def unfinished(self) -> int:
        return sum(loop.unfinished for loop in self._loops)

    def step(self) -> list[Row]:
        """Take a step of the next micro-batch, and return the rows that it changed."""
        micro_batch = self._due.popleft()
        rows = self._loops[micro_batch].step()
        if self._loops[micro_batch].unfinished:
            self._due.append(micro_batch)
        if not self._due:
            for each in range(len(self._loops)):
                self._link.finish_sending(each)
        return rows

    def close(self) -> None:
        for loop in self._loops:
            loop.close()


class _StageLoop(DecodeLoop):
    """The loop of one micro-batch on one stage."""

    def __init__(self, link: StageLink, micro_batch: int, *loop_arguments: Any) -> None:
        super().__init__(*loop_arguments)
        self._link, self._micro_batch = link, micro_batch


class _LastStageLoop(_StageLoop):
    """The stage that has the logits. It sends what it samples to the other stages."""

    def _record(
        self, wanted: Sequence[NextToken], sampled: Sequence[SampledToken], logits: Tensor | None
    ) -> list[NextToken]:
        self._link.send_to_earlier(torch.tensor(sampled, dtype=torch.float64), self._micro_batch)
        return super()._record(wanted, sampled, logits)


class _EarlierStageLoop(_StageLoop):
    """A stage that cannot sample. It records each step's tokens at the start of its next step.

    So the other micro-batches run while the later stages work on this one.
    """

    _awaited: Sequence[NextToken] = ()

    def _decode(self) -> list[Row]:
        awaited = self._awaited
        if awaited:
            self._record(awaited, self._receive_tokens(len(awaited)), logits=None)
        batch = self._scheduler.schedule()
        if batch.spans:
            self._link.send_to_next(self._runner.forward(batch.spans), self._micro_batch)
        self._awaited = batch.next_tokens
        return [each.row for each in awaited]

    def _receive_tokens(self, count: int) -> list[SampledToken]:
        like = torch.empty(count, 4, dtype=torch.float64)
        table = self._link.receive_from_last(like).tolist()
        return [SampledToken(int(token), *floats) for token, *floats in table]
