"""The table of samples that a training run logs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.app.output.terminal import prompt_text
from rollout.components.paths import cell_at, has_cell
from rollout.train.experience import Experience

LOGGED_SAMPLES = 16
_USUAL_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reward_model.ground_truth")


@dataclass(frozen=True)
class SampleTable:
    decode_with_marks: Callable[[list[int]], str]
    reward_columns: Sequence[str]  # those that the rewards read

    def rows(self, experience: Experience) -> list[dict[str, Any]]:
        """Some samples from all over the batch."""
        count = len(experience.samples)
        indices = range(0, count, max(1, count // LOGGED_SAMPLES))[:LOGGED_SAMPLES]
        cells = [experience.samples[index].example.columns for index in indices]
        paths = (*_USUAL_ANSWER_COLUMNS, *self.reward_columns)
        answer = next((path for path in paths if any(has_cell(x, path) for x in cells)), None)
        rows = [self._row(experience, index, answer) for index in indices]
        if any(thoughts := [experience.samples[index].reasoning for index in indices]):
            return [{**row, "reasoning": x} for row, x in zip(rows, thoughts, strict=True)]
        return rows

    def _row(self, experience: Experience, index: int, answer: str | None) -> dict[str, Any]:
        sample, rewards, out = experience.samples[index], experience.rewards, experience.out
        has_replies = int(out.response_mask[index].sum()) < len(sample.tokens)
        row: dict[str, Any] = {
            "prompt": prompt_text(sample.example.prompt),
            "completion": self.decode_with_marks(sample.tokens) if has_replies else sample.text,
        }
        if answer is not None:
            row["answer"] = _as_text(sample.example.columns, answer)
        row["reward"] = experience.totals[index]
        row |= {name: values[index] for name, values in rewards.parts.items()}
        if experience.advantages is not None:
            row["advantage"] = experience.advantages[index]
        row |= {"tokens": len(sample.tokens), "finish_reason": out.finish_reasons[index]}
        for name, values in rewards.table_columns.items():
            is_taken = name in (*row, "version", "step", "reasoning")
            row[f"logged/{name}" if is_taken else name] = values[index]
        return row


def _as_text(columns: dict[str, Any], path: str) -> str | None:
    cell = cell_at(columns, path) if has_cell(columns, path) else None
    if isinstance(cell, str | None):
        return cell
    return json.dumps(cell, default=str, ensure_ascii=False)
