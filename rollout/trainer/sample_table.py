"""The table of samples that a training run logs."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from rollout.rewards.episodes import Episode
from rollout.terminal import prompt_text
from rollout.trainer.experience import Experience
from rollout.usercode.columns import cell_at, has_cell

LOGGED_SAMPLES = 16
_USUAL_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reward_model.ground_truth")


def sample_table(
    experience: Experience, decode: Callable[[list[int]], str], reward_columns: Sequence[str]
) -> list[dict[str, Any]]:
    """Some episodes from all over the batch. ``decode`` must keep the marks between turns."""
    pairs = list(zip(experience.episodes, experience.totals, strict=True))
    pairs = pairs[:: max(1, len(pairs) // LOGGED_SAMPLES)][:LOGGED_SAMPLES]
    paths, cells = (*_USUAL_ANSWER_COLUMNS, *reward_columns), [x.example.columns for x, _ in pairs]
    answer = next((path for path in paths if any(has_cell(x, path) for x in cells)), None)
    rows = [_row(episode, total, answer, decode) for episode, total in pairs]
    names = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in names} for row in rows]


def _row(episode: Episode, total: float | None, answer: str | None, decode: Any) -> dict[str, Any]:
    last, columns = episode.whole, episode.example.columns
    has_replies = last.sampled_count < len(last.completion) and episode.calls is None
    row: dict[str, Any] = {
        "prompt": prompt_text(episode.example.prompt),
        "completion": decode(last.completion) if has_replies else episode.text,
    }
    if answer is not None:
        cell = cell_at(columns, answer) if has_cell(columns, answer) else None
        is_text = isinstance(cell, str | None)
        row["answer"] = cell if is_text else json.dumps(cell, default=str, ensure_ascii=False)
    row |= {"reward": total, **episode.score.parts}
    if episode.advantage is not None:
        row["advantage"] = episode.advantage
    row |= {"tokens": len(last.completion), "finish_reason": last.finish_reason}
    if episode.calls is not None:
        row["calls"] = episode.calls
    for name, value in episode.score.columns.items():
        row[f"logged/{name}" if name in (*row, "version", "step", "reasoning") else name] = value
    return row | ({"reasoning": episode.reasoning} if episode.reasoning else {})
