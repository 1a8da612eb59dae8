"""A row in the decode loop, and the settings that it carries. Only the engine sees these."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.cache.branch import Branch
from rollout.engine.budget import LogitsLimit
from rollout.engine.detokenizer import Detokenizer
from rollout.engine.noise import noise_key
from rollout.engine.options import LogitsProcessor, Options
from rollout.engine.sampling_mask import MaskMaker
from rollout.engine.snapshot import EarlierRow, Form, Reply, Snapshot
from rollout.models.chat import Message
from rollout.models.tokenizers import Tokenizer


class Penalties(NamedTuple):
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0


@dataclass(frozen=True)
class SamplingSettings:
    """How a row's tokens are drawn. Rows with equal settings are sampled in one go."""

    temperature: float  # 0 is greedy
    filters: tuple[tuple[Callable[[Tensor, Any], Tensor], Any], ...]  # each with its value
    guidance_scale: float
    penalties: Penalties
    top_logprobs: int
    layout: np.dtype  # of the records to keep
    min_new_tokens: int
    stop_tokens: frozenset[int]
    processors: tuple[LogitsProcessor, ...] = field(compare=False)
    processor_ids: tuple[int, ...]  # they are compared by identity, as not all can be hashed
    grammar: LogitsProcessor | None  # it changes the scores in place

    @property
    def logprob_temperature(self) -> float:
        """The temperature behind ``logprobs``, which is 1 for greedy decoding."""
        return self.temperature or 1.0

    @property
    def reads_rows(self) -> bool:
        """Whether Python must read a row's tokens before its next one can be drawn."""
        return bool(self.processors or self.grammar) or self.penalties != Penalties()


@dataclass(frozen=True)
class RowSettings:
    """What all the rows of one request have in common."""

    options: Options
    sampling: SamplingSettings
    tokenizer: Tokenizer | None
    form: Form
    logits_limit: LogitsLimit | None  # with ``return_logits``
    make_mask: MaskMaker | None  # with ``keep_sampling_mask``


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class Row(Snapshot):
    """A row that is still changing, with what the loop needs to know of it.

    Logits processors may read ``index``, ``prompt_index``, ``prompt`` and ``completion``.
    """

    index: int  # within its request
    prompt_index: int
    settings: RowSettings
    first_key: int  # of its noise
    branches: list[Branch]  # its own, and with guidance that of the negative prompt

    detokenizer: Detokenizer | None = None  # with stop strings or an environment
    cut_text: str = ""  # what a stop string has taken off ``text``
    turn_text_start: int | None = None  # where the latest turn begins in ``text``, once it is read
    is_thinking: bool = False  # whether that turn has ended in the midst of thinking
    is_waiting: bool = False  # for its environment
    # If a turn ends with at least so many sampled tokens, the environment is not called until this
    # limit is raised. Nothing outside the row has then seen the turn, so it can be taken back.
    hold_from: float = math.inf
    successor: "Row | None" = None  # which has taken its id, and goes on in its place

    def __post_init__(self) -> None:
        self.prompt, self.completion = self.branches[0].prompt, self.branches[0].completion
        self.form = self.settings.form

    @property
    def noise_key(self) -> int:
        """A successor counts its positions from 0 again, so it needs other noise."""
        return noise_key(self.first_key, len(self.earlier)) if self.earlier else self.first_key

    @property
    def tokens_left(self) -> int:
        """How many tokens it may still gain."""
        return self.branches[0].max_new_tokens - len(self.completion)

    @property
    def turn_start(self) -> int:
        """Where in the completion the policy's latest turn begins."""
        return self.replies[-1].place.stop if self.replies else 0

    @property
    def turn(self) -> list[int]:
        return self.completion[self.turn_start :]

    @property
    def turn_number(self) -> int:
        return len(self.replies) + sum(len(each.row.replies) + 1 for each in self.earlier)

    @property
    def is_in_last_turn(self) -> bool:
        """Whether even a reply of one token would leave the policy no turn or no token."""
        return self.turn_number + 1 == self.settings.options.max_turns or self.tokens_left <= 1

    @property
    def is_held(self) -> bool:
        """Whether it waits for an environment that must not be called yet."""
        return self.is_waiting and self.sampled_in_all >= self.hold_from

    def copy(self, sampled: int | None = None) -> Snapshot:
        self.make_mask_if_finished()
        return Snapshot.copy(self, sampled)

    def make_mask_if_finished(self) -> None:
        if self.finish_reason and self.settings.make_mask and self.sampling_mask is None:
            starts = [0, *(reply.place.stop for reply in self.replies)]
            ends = [*(reply.place.start for reply in self.replies), len(self.completion)]
            turns = list(map(slice, starts, ends))
            self.sampling_mask = self.settings.make_mask(self.completion, self.records, turns)

    def resume(self, snapshot: Snapshot) -> None:
        """Give a new row all that another has gained."""
        saved = snapshot.copy()
        self.completion += saved.completion  # in place, as its branches share it
        if saved.earlier:
            # Not in place, as the samples of a prompt share one list.
            self.prompt = self.branches[0].prompt = saved.prompt
            for branch in self.branches:
                branch.max_new_tokens = saved.max_new_tokens
        for name in (each.name for each in fields(Snapshot)):
            if name not in ("id", "prompt_id", "prompt", "form", "completion"):
                setattr(self, name, getattr(saved, name))

    def start_again(
        self, prompt: list[int], limit: int, reply: list[int], messages: list[Message] | None
    ) -> None:
        """Finish, and let a successor go on from ``prompt`` for up to ``limit`` tokens."""
        self.finish_reason, completion = "stop", list[int]()
        ended = replace(self.copy(), chat=None, earlier=[], tool_calls=0, tool_errors=0)
        prompts = [prompt, *(branch.prompt for branch in self.branches[1:])]
        same = "id prompt_id index prompt_index settings hold_from chat tool_calls tool_errors"
        self.successor = Row(
            **{name: getattr(self, name) for name in same.split()},
            first_key=self.first_key,
            branches=[Branch(each, completion, limit) for each in prompts],
            earlier=[*self.earlier, EarlierRow(ended, reply, messages)],
            max_new_tokens=limit,
        )

    def append_reply(self, tokens: Sequence[int], messages: list[Message] | None) -> None:
        place = range(len(self.completion), len(self.completion) + len(tokens))
        self.replies.append(Reply(place, messages, self.is_thinking))
        self.completion += tokens
        self.packed_records += bytes(len(tokens) * self.form.layout.itemsize)
        if self.logits:
            self.logits += [torch.zeros_like(self.logits[-1])] * len(tokens)
        self.text = self.turn_text_start = None
