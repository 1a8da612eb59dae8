"""What a reward returns and logs in one call, none of which is trusted."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from rollout.errors import InputError, literal
from rollout.rewards.episodes import Episode
from rollout.schema import as_python


class Answer(NamedTuple):
    """What one reward says of one episode."""

    score: float | None = None
    others: Mapping[str, Any] = {}  # the other entries of a dict that it returned
    columns: Mapping[str, Any] = {}  # from ``log_extra``
    failure: str | None = None  # why it has no score, if the policy may have caused that
    outage: str | None = None  # or else


class RewardLog:
    """What one call of a reward passes to TRL's ``log_metric`` and ``log_extra``."""

    def __init__(self) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):  # JSON has no NaN, and TRL's mean skips them too
            self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(map(_as_cell, as_python(values)))


def read_answers(
    label: str, result: Any, log: RewardLog, episodes: Sequence[Episode]
) -> dict[Episode, Answer]:
    result, count = as_python(result), len(episodes)
    if not isinstance(result, list | tuple) or len(result) != count:
        found = f"{len(result)} values" if isinstance(result, list | tuple) else repr(result)
        raise InputError(
            f"{label} must return a list of {count} numbers, one per sample, and returned "
            f"{found:.200}. The first sample is {describe(episodes[0])}"
        )
    for name, values in log.columns.items():
        if len(values) != count:
            raise InputError(
                f"{label} gave log_extra {len(values)} values for the column {name!r}, and there "
                f"are {count} samples"
            )
    answers = {}
    for index, (episode, value) in enumerate(zip(episodes, result, strict=True)):
        if isinstance(value, Answer):  # as a judge gives it
            answers[episode] = value
            continue
        entries = value.items() if isinstance(value, Mapping) else ()
        others = {str(name): _as_cell(x) for name, x in entries if name != "score"}
        columns = {name: values[index] for name, values in log.columns.items()}
        answers[episode] = Answer(_score(label, value, episode), others, columns)
    return answers


def is_in_range(value: Any) -> bool:
    """Whether it is a number whose square is finite in fp32, as a reward's must be."""
    return -1e18 < value < 1e18 if isinstance(value, Real) else False  # type: ignore[operator]


def describe(episode: Episode) -> str:
    example = episode.example
    return (
        f"the completion {literal(episode.text):.300} of the prompt {literal(example.prompt):.300} "
        f"({example.where})"
    )


def _score(label: str, value: Any, episode: Episode) -> float | None:
    if isinstance(value, Mapping):
        if "score" not in value:
            raise InputError(
                f"{label} returned a dict with no 'score', but with {list(value)!r:.200}, for "
                f"{describe(episode)}"
            )
        value = value["score"]
    value = as_python(value)
    if value is None:
        return None
    if not is_in_range(value):
        raise InputError(
            f"{label} must be a finite number, and is {value!r:.200} for {describe(episode)}"
        )
    return float(value)


def _as_cell(value: Any) -> float | str | None:
    """A finite number, a text or nothing, which any table and any rank can take."""
    value = as_python(value)
    if isinstance(value, Real):
        return float(value) if is_in_range(value) else None
    return None if value is None else str(value)
