"""The table of samples that a training run logs."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rollout.files import writing
from rollout.models.image_files import ImageFile, mapped
from rollout.models.images import images_in
from rollout.rewards.episodes import Episode
from rollout.terminal import prompt_text
from rollout.trainer.experience import Experience
from rollout.usercode.columns import cell_at, has_cell

LOGGED_SAMPLES = 16
_IMAGES, _LONGEST_SIDE = "images", 768  # the folder of the samples' images, and their size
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
    shown = (x.file for each in episode.rows for x in images_in(each.prompt + each.completion))
    if files := list(dict.fromkeys(shown)):
        row["images"] = files
    if episode.calls is not None:
        row["calls"] = episode.calls
    for name, value in episode.score.columns.items():
        row[
            f"logged/{name}" if name in (*row, "version", "step", "reasoning", "images") else name
        ] = value
    return row | ({"reasoning": episode.reasoning} if episode.reasoning else {})


def with_images_saved(rows: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """The table with the path of a small copy in the place of each image, from ``folder`` on."""

    def save(file: ImageFile) -> str:
        with writing(path := folder / _IMAGES / f"{file.digest}.jpg"):
            path.parent.mkdir(exist_ok=True)
            (image := file.open()).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            image.save(path, quality=90)
        return f"{_IMAGES}/{path.name}"

    return mapped(rows, cache(save))
