"""What a reward returns and logs for one batch, none of which is trusted."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from rollout.errors import InputError, literal
from rollout.schema import as_python
from rollout.train.data import Sample

_LARGEST = 1e18  # a reward's square must be finite in fp32


class RewardLog:
    """What one call of a reward passes to TRL's ``log_metric`` and ``log_extra``."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):  # JSON has no NaN, and TRL's mean skips them too
            self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(map(_as_cell, as_python(values)))


def read_result(
    label: str, result: Any, samples: Sequence[Sample]
) -> tuple[list[float | None], dict[str, list[Any]]]:
    """Each sample's score, or ``None`` if it is skipped, and the other entries of any dicts."""
    result = as_python(result)
    if not isinstance(result, list | tuple) or len(result) != len(samples):
        found = f"{len(result)} values" if isinstance(result, list | tuple) else repr(result)
        raise InputError(
            f"{label} must return a list of {len(samples)} numbers, one per sample, and "
            f"returned {found:.200}. The first sample is {describe(samples[0])}"
        )
    scores = [_score(label, value, sample) for value, sample in zip(result, samples, strict=True)]
    dicts = [value if isinstance(value, Mapping) else {} for value in result]
    names = dict.fromkeys(name for each in dicts for name in each if name != "score")
    return scores, {str(name): [_as_cell(each.get(name)) for each in dicts] for name in names}


def describe(sample: Sample) -> str:
    example = sample.example
    return (
        f"the completion {literal(sample.text):.300} of the prompt {literal(example.prompt):.300} "
        f"({example.where})"
    )


def _score(label: str, value: Any, sample: Sample) -> float | None:
    if isinstance(value, Mapping):
        if "score" not in value:
            raise InputError(
                f"{label} returned a dict with no 'score', but with {list(value)!r:.200}, for "
                f"{describe(sample)}"
            )
        value = value["score"]
    value = as_python(value)
    if value is None:
        return None
    if not isinstance(value, Real) or not -_LARGEST < value < _LARGEST:  # type: ignore[operator]
        raise InputError(
            f"{label} must be a finite number, and is {value!r:.200} for {describe(sample)}"
        )
    return float(value)


def _as_cell(value: Any) -> float | str | None:
    """A finite number, a text or nothing, which any table and any rank can take."""
    value = as_python(value)
    if isinstance(value, Real):
        return float(value) if -_LARGEST < value < _LARGEST else None  # type: ignore[operator]
    return None if value is None else str(value)
