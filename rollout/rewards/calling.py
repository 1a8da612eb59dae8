"""Calls the reward functions, and trusts nothing that they return."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from typing import Any

from rollout.engine.options import as_python
from rollout.errors import located
from rollout.result import Rollouts
from rollout.train.data import Example

TEXT_ARGUMENTS = ("prompts", "completions")
ID_ARGUMENTS = ("prompt_ids", "completion_ids")  # given only to a function that names them
CONVERSATIONS = "conversations"  # given only in a run with an environment
_LARGEST = 1e18  # its square must be finite in fp32
_EMPTY = inspect.Parameter.empty


class Conversation(list[dict[str, Any]]):
    """The messages that follow a prompt. Its type tells it from a dataset's column of that name."""


@dataclass(frozen=True)
class Sample:
    example: Example
    text: str
    tokens: list[int]
    conversation: Conversation | None = None  # with an environment

    def arguments(self) -> dict[str, Any]:
        prompt = self.example.prompt
        reply = self.conversation or [{"role": "assistant", "content": self.text}]  # as in TRL
        own = (prompt, self.text if isinstance(prompt, str) else reply)
        ids = (self.example.tokens, self.tokens)
        names = TEXT_ARGUMENTS + ID_ARGUMENTS
        more = {} if self.conversation is None else {CONVERSATIONS: self.conversation}
        return self.example.columns | dict(zip(names, own + ids, strict=True)) | more

    def __str__(self) -> str:
        prompt, completion = map(self.arguments().get, TEXT_ARGUMENTS)
        where = self.example.where
        return f"the completion {completion!r:.300} of the prompt {prompt!r:.300} ({where})"


def samples_of(
    examples: Sequence[Example], out: Rollouts, conversations: Sequence[Conversation] = ()
) -> list[Sample]:
    rows = zip(out.prompt_index.tolist(), out.texts or (), out.completions, strict=True)
    return [
        Sample(examples[index], text, tokens, conversation)
        for (index, text, tokens), conversation in zip_longest(rows, conversations)
    ]


class RowFunction:
    """The user's ``function``, which takes its ``own`` arguments and the dataset's columns."""

    def __init__(self, label: str, function: Callable[..., Any], own: Sequence[str]) -> None:
        self.label, self.function, self.own = label, function, own
        # A module's own signature says nothing.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        self.named = {
            p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # The dataset's columns that it asks for by name.
        self.columns = [x for x in (*self.named, *getattr(function, "columns", ())) if x not in own]

    def check_row(self, columns: Mapping[str, Any], where: str) -> None:
        """Refuse a row of the dataset that lacks what the function needs."""
        try:
            for name in set(columns) & set(self.own):
                raise ValueError(f"{name!r} is an argument of its own, so rename that column")
            for name in self.columns:
                is_optional = name in self.named and self.named[name].default is not _EMPTY
                if name == CONVERSATIONS and name not in columns and not is_optional:
                    raise ValueError(f"{name} needs an environment, or a column of that name")
                if name not in columns and not is_optional:
                    raise ValueError(
                        f"there is no column {name!r}, and the config sets no such argument. The "
                        f"other columns are {list(columns)}."
                    )
            for name in set(columns) & set(getattr(self.function, "keywords", ())):
                raise ValueError(f"{name} comes from both the config and a column. Rename one.")
            if check := getattr(self.function, "check_row", None):
                check(columns)
        except ValueError as error:
            raise ValueError(f"{where}: for {self.label}, {error}") from error


class Reward(RowFunction):
    def __init__(
        self, name: str, weight: float, function: Callable[..., Any], *, has_turns: bool = False
    ) -> None:
        own = TEXT_ARGUMENTS + ID_ARGUMENTS + (CONVERSATIONS,) * has_turns
        super().__init__(f"the reward {name}", function, own)
        self.name, self.weight = name, weight

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        try:
            result = self._call(samples)
        except Exception as error:  # it is any code at all
            raise ValueError(
                f"the reward {self.name} raised {located(error)}, on "
                f"{self._culprit(samples, error)}"
            ) from error
        result = as_python(result)
        if not isinstance(result, list | tuple) or len(result) != len(samples):
            found = f"{len(result)} values" if isinstance(result, list | tuple) else repr(result)
            raise ValueError(
                f"the reward {self.name} must return a list of {len(samples)} numbers, one a "
                f"sample, and returned {found:.200}. The first sample is {samples[0]}"
            )
        result = list(map(as_python, result))
        for value, sample in zip(result, samples, strict=True):
            if not isinstance(value, Real) or not abs(float(value)) < _LARGEST:
                raise ValueError(
                    f"the reward {self.name} must be a finite number, and is {value!r:.200} for "
                    f"{sample}"
                )
        return list(map(float, result))

    def _call(self, samples: Sequence[Sample]) -> Any:
        rows = copy.deepcopy([sample.arguments() for sample in samples])  # it may write to them
        names = [
            name
            for name in dict.fromkeys(name for row in rows for name in row)
            if name in self.named or (self.takes_all and name not in ID_ARGUMENTS)
        ]
        return self.function(**{name: [row.get(name) for row in rows] for name in names})

    def _culprit(self, samples: Sequence[Sample], error: Exception) -> str:
        """Halve the batch for as long as one half fails in the same way."""
        while len(samples) > 1:
            halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
            if not (failing := next((x for x in halves if self._fails(x, error)), None)):
                return f"{len(samples)} samples together. The first is {samples[0]}"
            samples = failing
        return str(samples[0])

    def _fails(self, samples: Sequence[Sample], error: Exception) -> bool:
        try:
            self._call(samples)
        except Exception as again:
            return type(again) is type(error)
        return False


def judge(rewards: Sequence[Reward], samples: Sequence[Sample]) -> dict[str, list[float]]:
    """Each sample's weighted sum under ``reward``, and its parts under ``reward/NAME``."""
    parts = [reward(samples) if samples else [] for reward in rewards]  # a rank may have none
    totals = [
        sum(reward.weight * x for reward, x in zip(rewards, row, strict=True))
        for row in zip(*parts, strict=True)
    ]
    named = {f"reward/{reward.name}": part for reward, part in zip(rewards, parts, strict=True)}
    return {"reward": totals, **named}
