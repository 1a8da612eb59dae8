"""Calls the reward functions on a batch, and trusts nothing that they return."""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from rollout.components.columns import ColumnFunction
from rollout.errors import InputError, UserCodeError, summarise
from rollout.schema import as_python
from rollout.train.data import Sample

TEXT_ARGUMENTS = ("prompts", "completions")
ID_ARGUMENTS = ("prompt_ids", "completion_ids")  # given only to a function that names them
CONVERSATIONS = "conversations"  # given only in a run with an environment
_LARGEST = 1e18  # a reward's square must be finite in fp32


class Reward(ColumnFunction):
    """One of a run's reward functions. Calling it gives one checked number per sample."""

    def __init__(
        self, name: str, weight: float, function: Callable[..., Any], *, has_turns: bool = False
    ) -> None:
        provided = [*TEXT_ARGUMENTS, *ID_ARGUMENTS]
        if has_turns:
            provided.append(CONVERSATIONS)
        super().__init__(f"the reward {name}", function, provided)
        self.name, self.weight = name, weight

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        try:
            result = as_python(self._call(samples))
        except Exception as error:  # it is any code at all
            culprit = self._find_culprit(samples, error)
            raise UserCodeError(f"{self.label} raised {summarise(error)}, on {culprit}") from error
        if not isinstance(result, list | tuple) or len(result) != len(samples):
            found = f"{len(result)} values" if isinstance(result, list | tuple) else repr(result)
            raise InputError(
                f"{self.label} must return a list of {len(samples)} numbers, one per sample, and "
                f"returned {found:.200}. The first sample is {_describe(samples[0])}"
            )
        values = list(map(as_python, result))
        for value, sample in zip(values, samples, strict=True):
            if not isinstance(value, Real) or not abs(float(value)) < _LARGEST:
                raise InputError(
                    f"{self.label} must be a finite number, and is {value!r:.200} for "
                    f"{_describe(sample)}"
                )
        return list(map(float, values))

    def explain_missing(self, name: str, row: Mapping[str, Any]) -> str:
        if name == CONVERSATIONS:
            return f"{name} needs an environment, or a column of that name"
        return super().explain_missing(name, row)

    def _call(self, samples: Sequence[Sample]) -> Any:
        rows = copy.deepcopy(list(map(_arguments, samples)))  # it may write to them
        offered = dict.fromkeys(name for row in rows for name in row)
        wanted = [
            name
            for name in offered
            if name in self.parameters or (self.takes_all and name not in ID_ARGUMENTS)
        ]
        return self.function(**{name: [row.get(name) for row in rows] for name in wanted})

    def _find_culprit(self, samples: Sequence[Sample], error: Exception) -> str:
        """Bisect the batch for as long as one part fails in the same way."""
        while len(samples) > 1:
            parts = samples[: len(samples) // 2], samples[len(samples) // 2 :]
            failing = next((part for part in parts if self._fails_alike(part, error)), None)
            if failing is None:
                return f"{len(samples)} samples together. The first is {_describe(samples[0])}"
            samples = failing
        return _describe(samples[0])

    def _fails_alike(self, samples: Sequence[Sample], error: Exception) -> bool:
        try:
            self._call(samples)
        except Exception as again:
            return type(again) is type(error)
        return False


def compute_rewards(rewards: Sequence[Reward], samples: Sequence[Sample]) -> dict[str, list[float]]:
    """Each sample's weighted sum under ``reward``, and its parts under ``reward/NAME``."""
    totals, parts = [0.0] * len(samples), {}
    for reward in rewards:
        values = reward(samples) if samples else []  # a rank may have no samples
        totals = [total + reward.weight * x for total, x in zip(totals, values, strict=True)]
        parts[f"reward/{reward.name}"] = values
    return {"reward": totals, **parts}


def _arguments(sample: Sample) -> dict[str, Any]:
    """All that a reward can ask for about one sample."""
    prompt = sample.example.prompt
    completion: Any = sample.text
    if not isinstance(prompt, str):  # messages are answered with messages, as in TRL
        completion = sample.conversation or [{"role": "assistant", "content": sample.text}]
    arguments = sample.example.columns | {
        "prompts": prompt,
        "completions": completion,
        "prompt_ids": sample.example.tokens,
        "completion_ids": sample.tokens,
    }
    if sample.conversation is not None:
        arguments[CONVERSATIONS] = sample.conversation
    return arguments


def _describe(sample: Sample) -> str:
    completion, example = _arguments(sample)["completions"], sample.example
    return (
        f"the completion {completion!r:.300} of the prompt {example.prompt!r:.300} "
        f"({example.where})"
    )
