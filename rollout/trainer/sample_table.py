"""The table of samples that a training run logs."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rollout.files import writing
from rollout.models.image_files import ImageFile, mapped
from rollout.models.images import images_in
from rollout.rewards.episodes import Episode
from rollout.terminal import prompt_text
from rollout.trainer.experience import Experience
from rollout.trainer.folder import IMAGES
from rollout.usercode.columns import cell_at, has_cell

Table = list[dict[str, Any]]

LOGGED_SAMPLES = 16  # about. Groups stay whole, and each part has one
_LONGEST_SIDE = 768  # of a saved image
_USUAL_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reward_model.ground_truth")
_TAKEN_NAMES = ("version", "step", "reasoning", "images", "error", "part", "data_source", "row")


def sample_table(
    experience: Experience,
    decode: Callable[[list[int]], str],
    reward_columns: Sequence[str],
    *,
    is_whole: bool = False,
) -> Table:
    """Some groups from all over the batch, or all. ``decode`` must keep the marks between turns."""
    chosen = _some_groups(experience.episodes)
    pairs = zip(experience.episodes, experience.totals, strict=True)
    rows = []
    for episode, total in (x for x in pairs if is_whole or x[0].group in chosen):
        paths, columns = (*_USUAL_ANSWER_COLUMNS, *reward_columns), episode.example.columns
        answer = next((path for path in paths if has_cell(columns, path)), None)
        rows.append(_row(episode, total, answer, decode))
    return with_all_columns(rows)


def with_all_columns(rows: Table) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in names} for row in rows]


def _some_groups(episodes: Sequence[Episode]) -> set[int]:
    by_part: dict[str, dict[int, None]] = defaultdict(dict)
    for episode in episodes:
        by_part[episode.example.part][episode.group] = None
    share, chosen = LOGGED_SAMPLES / len(episodes), set[int]()
    for groups in map(list, by_part.values()):
        count = min(max(round(share * len(groups)), 1), len(groups))
        chosen.update(groups[index * len(groups) // count] for index in range(count))
    return chosen


def _row(episode: Episode, total: float | None, answer: str | None, decode: Any) -> dict[str, Any]:
    last, example, columns = episode.whole, episode.example, episode.example.columns
    has_replies = last.sampled_count < len(last.completion) and episode.calls is None
    row: dict[str, Any] = {
        "prompt": prompt_text(example.prompt),
        "completion": decode(last.completion) if has_replies else episode.text,
    }
    if answer is not None:
        cell = cell_at(columns, answer)
        is_text = isinstance(cell, str | None)
        row["answer"] = cell if is_text else json.dumps(cell, default=str, ensure_ascii=False)
    row |= {"reward": total, **episode.score.parts}
    if episode.advantage is not None:
        row["advantage"] = episode.advantage
    row |= {"tokens": episode.sampled_count, "finish_reason": last.finish_reason}
    shown = (x.file for each in episode.rows for x in images_in(each.prompt + each.completion))
    if files := list(dict.fromkeys(shown)):
        row["images"] = files
    if episode.calls is not None:
        row["calls"] = episode.calls
    row |= {"group": episode.group, "where": example.where}
    for name, value in episode.score.columns.items():
        row[f"logged/{name}" if name in (*row, *_TAKEN_NAMES) else name] = value
    if_any = {
        "reasoning": episode.reasoning,
        "error": episode.score.failure or episode.score.outage,
        "part": example.part_name,
        "data_source": example.data_source,
    }
    return row | {name: x for name, x in if_any.items() if x} | {"row": _as_json(columns)}


def _as_json(cell: Any) -> Any:
    """A Parquet file's cell may hold bytes, NaN, or a map with any keys."""
    if isinstance(cell, Mapping):
        return {str(key): _as_json(x) for key, x in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_as_json, cell))
    is_plain = isinstance(cell, str | int | ImageFile | None)
    return cell if is_plain or (isinstance(cell, float) and math.isfinite(cell)) else str(cell)


def with_images_saved(rows: Table, folder: Path) -> Table:
    """The table with the path of a small copy in the place of each image, from ``folder`` on."""

    def save(file: ImageFile) -> str:
        with writing(path := folder / IMAGES / f"{file.digest}.jpg"):
            path.parent.mkdir(exist_ok=True)
            (image := file.open()).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            image.save(path, quality=90)
        return f"{IMAGES}/{path.name}"

    return mapped(rows, cache(save))
