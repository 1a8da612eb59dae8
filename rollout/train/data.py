"""Training examples, their samples, and the randomness of a run.

All randomness is a function of the seed and the step, so a resumed run needs no random state.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import torch

from rollout.engine.conversation import Conversation, conversation_of
from rollout.engine.row import Row
from rollout.models.parsing import TurnParser
from rollout.result import Rollouts


@dataclass(frozen=True)
class Example:
    """One row of the dataset."""

    prompt: str | list[dict[str, Any]]  # as typed
    tokens: list[int]
    columns: dict[str, Any]  # the row's other cells
    where: str  # such as "prompts.csv, line 7"
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_input: Any = None  # what ``tokens`` encodes, to which an environment's reset may add


@dataclass(frozen=True, eq=False)
class Sample:
    """One completion of an example, as rewards and logs see it."""

    example: Example
    text: str
    tokens: list[int]
    response_mask: list[bool] = field(default_factory=list)  # true where the policy sampled
    messages: Conversation = field(default_factory=Conversation)  # all that follow the prompt
    final_answer: str = ""  # what follows the last turn's thinking
    reasoning: str | None = None  # the last turn's, if ``text`` lacks it
    has_turns: bool = False
    environment: Any = None  # its own object, with an environment_factory
    error: str | None = None  # of its environment. No reward is called on it then

    @classmethod
    def of(cls, row: Row, example: Example, parser: TurnParser) -> "Sample":
        messages, turn = conversation_of(row, parser, example.template_kwargs.get("tools") or ())
        text, reasoning = row.text or "", None
        if parser.hides_thinking:
            text, reasoning = "".join(str(x.get("content", "")) for x in messages), turn.reasoning
        elif not (row.replies or turn.calls or turn.reasoning is not None):
            messages[0]["content"] = text  # with any stop string that it keeps
        return cls(
            example,
            text,
            row.completion,
            response_mask=row.response_mask,
            messages=messages,
            final_answer=turn.final_answer,
            reasoning=reasoning,
            has_turns=row.settings.options.environment is not None,
            error=row.error,
        )


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    step: int  # the steps done
    steps: int  # in the whole run
    epoch: float  # the passes over the dataset so far


@dataclass
class Rewards:
    """What the rewards say of a batch. The first four have one entry per sample."""

    totals: list[float | None]  # the weighted sums, or None where no reward gave a score
    failures: list[str | None]  # why an environment or a reward gave no answer. That part counts 0
    parts: dict[str, list[float | None]] = field(default_factory=dict)  # by their metrics' names
    table_columns: dict[str, list[Any]] = field(default_factory=dict)  # for the table of samples
    logged: dict[str, list[float]] = field(default_factory=dict)  # what ``log_metric`` was given
    names: list[str] = field(default_factory=list)  # of the rewards

    @property
    def by_name(self) -> dict[str, list[float | None]]:
        """Each reward's own scores, without the other numbers that it returned."""
        return {name: self.parts[f"reward/{name}"] for name in self.names}


class RewardCalls(Protocol):
    """The rewards of one step. Each is called once for a sample, as early as it can be."""

    def samples_ended(self, samples: Sequence[Sample]) -> None:
        """Start the rewards that have workers."""

    def group_ended(self, samples: Sequence[Sample]) -> None:
        """Start the async rewards."""

    def start_the_rest(self, samples: Sequence[Sample]) -> None:
        """Call each reward that has not seen these. Every rank must do so, if only with none."""

    def are_ready(self, samples: Sequence[Sample]) -> bool:
        """Whether ``results`` would not have to wait."""

    def results(self, samples: Sequence[Sample]) -> Rewards: ...

    def close(self) -> None:
        """Cancel the calls that still run."""


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """The reward that replaces that of a sample which is too short, or which never stopped."""

    value: float
    min_length: int
    requires_stop: bool

    def apply(self, rewards: Rewards, out: Rollouts) -> list[float | None]:
        """The rewards to train on. A sample with ``None`` is left out."""
        lengths, totals = out.response_mask.sum(1).tolist(), list(rewards.totals)
        for row, reason in enumerate(out.finish_reasons):
            if lengths[row] < self.min_length or (self.requires_stop and reason != "stop"):
                totals[row] = self.value
        return with_failures_lowest(totals, rewards.failures, out.prompt_index.tolist())


def with_failures_lowest(
    totals: Sequence[float | None], failures: Sequence[str | None], groups: Sequence[int]
) -> list[float | None]:
    """A policy must not gain by failing, so a failed sample gets at most its group's lowest reward.

    If no other in its group has one, the batch's lowest counts. If none has, it is left out.
    """
    lowest: dict[int, float] = {}
    for total, failure, group in zip(totals, failures, groups, strict=True):
        if total is not None and failure is None:
            lowest[group] = min(total, lowest.get(group, total))
    of_batch, found = min(lowest.values(), default=None), list(totals)
    for row, group in enumerate(groups):
        if failures[row] is not None:
            found[row] = (
                None if of_batch is None else min(found[row] or 0, lowest.get(group, of_batch))
            )
    return found


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that depends on the run's ``seed`` and on what it is for."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def example_at(examples: Sequence[Example], seed: int | None, place: int) -> Example:
    """The run's prompt at ``place``. Epochs run end to end, and a ``seed`` shuffles each."""
    epoch, index = divmod(place, len(examples))
    return examples[_order(len(examples), seed, epoch)[index]]


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the prompts' tokens and their order."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example.tokens).encode())
    return digest.hexdigest()


@lru_cache(maxsize=4)
def _order(count: int, seed: int | None, epoch: int) -> Sequence[int]:
    if seed is None:
        return range(count)
    return permutation(count, derive_seed(seed, "epoch", epoch)).tolist()
