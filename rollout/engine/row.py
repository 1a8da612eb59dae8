"""A row, which is one sample in the making, and the settings that it carries."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.cache.branch import Branch
from rollout.engine.memory import LogitsLimit
from rollout.engine.options import LogitsProcessor, Options
from rollout.models.chat import Message
from rollout.models.tokenizers import Tokenizer


class Penalties(NamedTuple):
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0


class SampledToken(NamedTuple):
    token: int
    logprob: float
    sampling_logprob: float
    entropy: float
    top_tokens: Sequence[int] = ()  # with ``top_logprobs``
    top_logprobs: Sequence[float] = ()

    @property
    def problem(self) -> str | None:
        """Why the token is meaningless, if it is."""
        if math.isnan(self.entropy):
            return "got NaN or infinite logits from the model; check its weights and dtype"
        if not math.isfinite(self.sampling_logprob):
            return (
                "has no token left to sample: guidance or logits_processors returned NaN or +inf, "
                "or they, the grammar and the minimum length ruled every token out"
            )
        return None


@dataclass(frozen=True)
class SamplingSettings:
    """How a row's tokens are drawn. Rows with equal settings are sampled in one go."""

    temperature: float  # 0 is greedy
    filters: tuple[tuple[Callable[[Tensor, Any], Tensor], Any], ...]  # each with its value
    guidance_scale: float
    penalties: Penalties
    top_logprobs: int
    min_new_tokens: int
    stop_tokens: frozenset[int]
    processors: tuple[LogitsProcessor, ...] = field(compare=False)
    processor_ids: tuple[int, ...]  # they are compared by identity, as not all can be hashed
    grammar: LogitsProcessor | None  # it changes the scores in place

    @property
    def logprob_temperature(self) -> float:
        """The temperature behind ``logprobs``, which is 1 for greedy decoding."""
        return self.temperature or 1.0


@dataclass(frozen=True)
class RowSettings:
    """What all the rows of one request have in common."""

    options: Options
    sampling: SamplingSettings
    tokenizer: Tokenizer | None
    pad_id: int
    logits_limit: LogitsLimit | None  # with ``return_logits``
    first_version: int = 0  # the policy version of the tokens before the first pause


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class Row:
    """One completion of one prompt, with all that has been recorded of it so far.

    Logits processors may read ``index``, ``prompt_index``, ``prompt`` and ``completion``.
    """

    index: int  # within its request
    prompt_index: int
    id: int  # within its session
    prompt_id: int
    settings: RowSettings
    noise_key: int
    branches: list[Branch]  # its own, and with guidance that of the negative prompt
    completion: list[int] = field(init=False)  # that of its branches
    # These have one entry per token of the completion. An array takes an eighth of a list's memory.
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    sampling_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    entropy: "array[float]" = field(default_factory=lambda: array("f"))
    policy_versions: "array[int]" = field(default_factory=lambda: array("i"))
    # These have ``top_logprobs`` entries per token.
    top_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    top_logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    logits: list[Tensor] = field(default_factory=list)  # with ``return_logits``
    finish_reason: str | None = None
    text: str | None = None  # once it has stopped, given a tokenizer
    replies: list[range] = field(default_factory=list)  # where each stands in the completion
    reply_messages: list[list[Message] | None] = field(default_factory=list)  # None for text or ids
    turn_text_start: int = 0  # where the latest turn begins in ``text``, with an environment
    left_thinking: set[int] = field(default_factory=set)  # the turns that ended in the midst of it
    is_waiting: bool = False  # for its environment
    # If a turn ends with at least so many sampled tokens, the environment is not called until this
    # limit is raised. Nothing outside the row has then seen the turn, so it can be taken back.
    hold_from: float = math.inf
    error: str | None = None  # of its environment
    tool_calls: int = 0
    tool_errors: int = 0

    def __post_init__(self) -> None:
        self.completion = self.branches[0].completion

    @property
    def prompt(self) -> list[int]:
        return self.branches[0].prompt

    @property
    def tokens_left(self) -> int:
        """How many tokens it may still gain."""
        return self.branches[0].max_new_tokens - len(self.completion)

    @property
    def turn_start(self) -> int:
        """Where in the completion the policy's latest turn begins."""
        return self.replies[-1].stop if self.replies else 0

    @property
    def is_in_last_turn(self) -> bool:
        """Whether even a reply of one token would leave the policy no turn or no token."""
        return len(self.replies) + 1 == self.settings.options.max_turns or self.tokens_left <= 1

    @property
    def sampled_count(self) -> int:
        return len(self.completion) - sum(map(len, self.replies))

    @property
    def is_held(self) -> bool:
        """Whether it waits for an environment that must not be called yet."""
        return self.is_waiting and self.sampled_count >= self.hold_from

    @property
    def response_mask(self) -> list[bool]:
        """For each token of the completion, whether the policy sampled it."""
        mask = [True] * len(self.completion)
        for reply in self.replies:
            mask[reply.start : reply.stop] = [False] * len(reply)
        return mask

    def append_token(self, sampled: SampledToken, version: int) -> None:
        self.completion.append(sampled.token)
        self.logprobs.append(sampled.logprob)
        self.sampling_logprobs.append(sampled.sampling_logprob)
        self.entropy.append(sampled.entropy)
        self.policy_versions.append(version)
        if sampled.top_tokens:
            self.top_tokens.extend(sampled.top_tokens)
            self.top_logprobs.extend(sampled.top_logprobs)

    def append_reply(self, tokens: Sequence[int], messages: list[Message] | None) -> None:
        """Add an environment's reply, which is 0 in every other field."""
        start = len(self.completion)
        self.replies.append(range(start, start + len(tokens)))
        self.reply_messages.append(messages)
        zeros = [0] * self.settings.sampling.top_logprobs
        for token in tokens:
            self.append_token(SampledToken(token, 0.0, 0.0, 0.0, zeros, zeros), version=0)
        if self.logits:
            self.logits += [torch.zeros_like(self.logits[-1])] * len(tokens)
        self.text = None


@dataclass(slots=True)
class NextToken:
    """A token that is to be sampled from the logits of a forward."""

    row: Row
    logit_indices: Sequence[int]  # which of those logits, for each of the row's branches
    position: int  # in the completion
    draft: Sequence[int] = ()  # guesses at this token and the ones after it

    @property
    def is_wanted(self) -> bool:
        """False if the row has stopped, or gained a reply, since the forward was scheduled."""
        row = self.row
        return not (row.finish_reason or row.is_waiting) and len(row.completion) == self.position

    def following(self) -> "NextToken":
        """The token after this one. Its logits are right only if the draft of this one was."""
        logit_indices = [index + 1 for index in self.logit_indices]
        return NextToken(self.row, logit_indices, self.position + 1, self.draft[1:])
