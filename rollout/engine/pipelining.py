"""The decode loop across pipeline stages.

The prompts are dealt to micro-batches, each with its own run of the loop and its own cache. Every
stage runs all of them, in turns. A scheduler depends only on the prompts and the sampled tokens,
so the stages agree on each step, and on each message's size, without telling each other::

    stage 0   A1  B1  A2  B2  A3        hidden states go to the next stage
    stage 1       A1  B1  A2  B2        and the last one's samples go to all
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.distributed import groups as ranks
from rollout.engine.budget import Budget
from rollout.engine.loop import Call, Steps
from rollout.engine.sampling import Sample
from rollout.engine.scheduler import Pick
from rollout.models.stages import Stage


def stage_of_rank(stages: int) -> Stage:
    """Neighbouring ranks form a pipeline, so one fits a machine where it can."""
    return Stage(ranks.rank() % stages, stages)


class StageCall(Call):
    """A call on one ``stage`` of a model. Every stage of the pipeline gets every row."""

    def __init__(self, stage: Stage, *arguments: Any) -> None:
        self._stage, self._rank = stage, ranks.rank()
        super().__init__(*arguments)
        self.model.receive = self._receive_hidden
        self._lane = 0  # the micro-batch whose turn it is
        self._unsampled: dict[int, list[Pick]] = {}  # by micro-batch
        self._sending: dict[int, list[Any]] = defaultdict(list)

    def _agree(self, budget: Budget) -> Budget:
        limits = zip(*ranks.everyones((budget.rows, budget.cache_tokens)), strict=True)
        rows, cache_tokens = map(min, limits)
        ranks.require_equal("engine.layout", self.modes.layout)
        return replace(budget, rows=rows, cache_tokens=cache_tokens)

    def _run(self, prompts: Sequence[int], budget: Budget) -> Steps:
        fitting = budget.cache_tokens // max(self.request.most_room(), 1)
        count = min(self._stage.count, budget.rows, fitting)
        part = replace(budget, rows=budget.rows // count, cache_tokens=budget.cache_tokens // count)
        with ExitStack() as stack:
            turns: deque[tuple[int, Steps]] = deque()
            for lane, share in enumerate(self.request.share_out(prompts, count)):
                turns.append((lane, stack.enter_context(closing(super()._run(share, part)))))
            while turns:
                self._lane, steps = turn = turns.popleft()
                if picks := self._unsampled.pop(self._lane, None):
                    self._record(picks, self._receive_samples(len(picks)))
                    yield [pick.row for pick in picks]
                if (rows := next(steps, None)) is not None:
                    turns.append(turn)
                    yield rows if self._stage.is_last else []
                else:
                    self._send(None, ())

    def _advance(self, picks: list[Pick], output: Tensor) -> None:
        """The samples are waited for at this micro-batch's next turn, so the others run first."""
        if not self._stage.is_last:
            self._unsampled[self._lane] = picks
            self._send(output.contiguous(), [self._rank + 1])
        elif picks:
            samples = self._sample(picks, output)
            table = torch.tensor(list(map(astuple, samples)), dtype=torch.float64)
            self._send(table, range(self._rank - self._stage.index, self._rank))
            self._record(picks, samples)

    def _send(self, tensor: Tensor | None, targets: Sequence[int]) -> None:
        """A micro-batch has one message under way, which bounds how far a stage runs ahead."""
        for request in self._sending.pop(self._lane, ()):
            request.wait()
        if tensor is not None:
            self._sending[self._lane] = [dist.isend(tensor, target) for target in targets]

    def _receive_hidden(self, like: Tensor) -> Tensor:
        hidden = like.new_empty(like.shape)
        dist.recv(hidden, self._rank - 1)
        return hidden

    def _receive_samples(self, count: int) -> list[Sample]:
        table = torch.empty(count, 4, dtype=torch.float64)
        dist.recv(table, self._rank - self._stage.index + self._stage.count - 1)
        return [Sample(int(token), *floats) for token, *floats in table.tolist()]
