"""Rewards for the ``generate`` recipe's rows, on their way to its file."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rollout.app.data.prompts import PromptSet
from rollout.engine.row import Row
from rollout.models.parsing import TurnParser
from rollout.rewards.calling import compute_rewards
from rollout.rewards.function import Reward
from rollout.train.data import Example, Position, Sample, with_failures_lowest

ROWS_PER_CALL = 32  # at least. A reward always gets all the samples of a prompt together
Fields = dict[str, Any]  # for a row's line in the file


class Rewarder:
    def __init__(
        self,
        rewards: Sequence[Reward],
        dataset: PromptSet,
        n: int,
        parser: TurnParser,
    ) -> None:
        self._rewards, self._dataset, self._n = rewards, dataset, n
        self._parser = parser
        if rewards and dataset.has_chats:
            parser.require_reads_reasoning()

    def rewarded(self, rows: Iterable[Row], first_prompt: int) -> Iterator[tuple[Row, Fields]]:
        """``rows`` may come in any order. They are all those from ``first_prompt`` on."""
        if not self._rewards:
            yield from ((row, {}) for row in rows)
            return
        size = math.ceil(ROWS_PER_CALL / self._n) * self._n
        start, total = first_prompt * self._n, len(self._dataset.prompts) * self._n
        batch = range(start, min(start + size, total))
        waiting: dict[int, Row] = {}
        for row in rows:
            waiting[row.index] = row
            while batch and all(index in waiting for index in batch):
                yield from self._reward([waiting.pop(index) for index in batch])
                batch = range(batch.stop, min(batch.stop + size, total))

    def _reward(self, rows: list[Row]) -> Iterator[tuple[Row, Fields]]:
        samples = list(map(self._sample, rows))
        result = compute_rewards(self._rewards, samples, Position(0, 0, 0))
        groups = [row.prompt_index for row in rows]
        totals = with_failures_lowest(result.totals, result.failures, groups)
        for place, (row, sample) in enumerate(zip(rows, samples, strict=True)):
            if row.error is not None:  # its environment failed
                yield row, {"reward": None, "rewards": {}}
                continue
            parts = {name: scores[place] for name, scores in result.by_name.items()}
            fields: Fields = {"reward": totals[place], "rewards": parts}
            if result.failures[place] is not None:
                fields["error"] = result.failures[place]
            if sample.has_turns or sample.messages != [{"role": "assistant", "content": row.text}]:
                fields["conversation"] = sample.messages
            yield row, fields

    def _sample(self, row: Row) -> Sample:
        dataset, index = self._dataset, row.prompt_index
        example = Example(
            dataset.prompts[index],
            row.prompt,
            dataset.columns[index],
            dataset.where(index),
            dataset.template_kwargs[index],
        )
        return Sample.of(row, example, self._parser)
