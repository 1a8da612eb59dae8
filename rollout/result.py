"""``Rollouts``: completions with the masks, positions and logprobs that PPO needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout import masks
from rollout.errors import InputError, require_version

# Of a pickle. Version 1 has no number, no ``policy_version``, and perhaps no ``errors``.
# Version 2 has no ``top_tokens`` and ``top_logprobs``.
VERSION = 3
_PER_TOKEN_FIELDS = ("response_mask", "logprobs", "sampling_logprobs", "entropy", "policy_version")
_FIELDS_WITH_A_THIRD_DIMENSION = ("logits", "top_tokens", "top_logprobs")  # each may be None


@dataclass
class Stats:
    """Counts of real tokens, never padding, and of tool calls.

    ``prefilled + reused`` is the rows' prompts and replies. ``recomputed`` is what rows computed
    a second time, after a pause or after they were set aside for lack of memory.
    """

    prefilled: int = 0
    reused: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0
    recomputed: int = 0
    tool_calls: int = 0
    tool_errors: int = 0  # calls that were malformed, named no tool, or raised

    @property
    def acceptance_rate(self) -> float:
        """The share of drafted tokens that were right, or 0 if there were none."""
        return self.accepted / max(self.drafted, 1)


def stats_sum(parts: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, parts), strict=True)))


def stats_since(earlier: Stats, now: Stats) -> Stats:
    return Stats(*(a - b for a, b in zip(astuple(now), astuple(earlier), strict=True)))


@dataclass(eq=False, repr=False, kw_only=True)
class Rollouts:
    """``b`` rows of left-padded prompts (``p`` columns) and right-padded completions (``r``).

    Row ``i * n + j`` is sample ``j`` of prompt ``i``. Per-token fields are 0 where
    ``response_mask`` is false.
    """

    tokens: Tensor  # [b, p + r]
    attention_mask: Tensor  # [b, p + r], true on real tokens
    position_ids: Tensor  # [b, p + r], from 0 at a row's first real token; 0 on padding
    prompt_length: int  # p
    response_mask: Tensor  # [b, r], true on tokens that the policy sampled
    logprobs: Tensor  # [b, r], of log_softmax(logits / temperature): what the trainer recomputes
    sampling_logprobs: Tensor  # [b, r], after processors and filters; 0 when greedy
    entropy: Tensor  # [b, r], of the distribution behind logprobs
    # [b, r], the number of the session's pauses before each token was sampled. By default, zeros
    policy_version: Tensor = None  # type: ignore[assignment]
    lengths: Tensor  # [b], of the completions, with any replies
    prompt_index: Tensor  # [b]
    finish_reasons: list[str]  # "stop", "length", "error" or "abort"
    errors: list[str | None] = field(default_factory=list)  # the message of each "error"
    completions: list[list[int]]
    texts: list[str] | None  # given a tokenizer
    logits: Tensor | None  # [b, r, v], with return_logits
    # [b, r, k], with top_logprobs=k: the likeliest tokens of the distribution behind logprobs
    top_tokens: Tensor | None = None
    top_logprobs: Tensor | None = None
    temperature: float  # the one behind logprobs, so 1 when greedy
    pad_id: int
    stats: Stats  # of the whole call, even after rows are selected

    def __post_init__(self) -> None:
        self.errors = self.errors or [None] * len(self.finish_reasons)
        if self.policy_version is None:
            self.policy_version = torch.zeros_like(self.response_mask, dtype=torch.long)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        later_fields = dict.fromkeys(("policy_version", "top_tokens", "top_logprobs"))
        state = {"version": 1, "errors": [], **later_fields} | state
        require_version("the saved Rollouts", state.pop("version"), VERSION)
        vars(self).update(state)
        self.__post_init__()

    @property
    def responses(self) -> Tensor:
        """``[b, r]``, the last ``r`` columns of ``tokens``."""
        return self.tokens[:, self.prompt_length :].contiguous()

    def causal_mask(self) -> Tensor:
        """torchtune's boolean ``[b, p + r, p + r]`` mask. Padding attends to itself alone."""
        return masks.causal_mask(self.attention_mask)

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        b, r = self.response_mask.shape
        return f"Rollouts(b={b}, p={self.prompt_length}, r={r}, {self.stats})"

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "Rollouts":
        """The rows that an index, a slice, indices or a boolean mask select. Widths stay."""
        everything = torch.arange(len(self))
        index = everything[rows if isinstance(rows, slice) else _index_tensor(rows)].reshape(-1)
        chosen = index.tolist()
        return self._map(lambda x: x[index.to(x.device)], lambda x: [x[i] for i in chosen])

    def to(self, device: torch.device | str) -> "Rollouts":
        """A copy whose tensors are on ``device``."""
        target = torch.device(device)
        return self._map(lambda x: x.to(target), list)

    @classmethod
    def cat(cls, parts: Iterable["Rollouts"]) -> "Rollouts":
        """Join results of any widths. ``prompt_index`` is offset, so groups never merge."""
        parts = list(parts)
        if not parts:
            raise InputError("Rollouts.cat needs at least one result")
        if len(temperatures := {part.temperature for part in parts}) > 1:
            raise InputError(f"Rollouts.cat cannot mix the temperatures {sorted(temperatures)}")
        parts = [part for part in parts if len(part)] or parts[:1]
        p = max(part.prompt_length for part in parts)
        r = max(part.response_mask.shape[1] for part in parts)
        wide, offset = [], 0
        for part in parts:
            wide.append(part._widen(p, r, parts[0].pad_id, offset))
            if len(part):
                offset += int(part.prompt_index.max()) + 1
        joined: dict[str, Any] = {}
        for each in fields(cls):
            values = [getattr(part, each.name) for part in wide]
            if len({value is None for value in values}) > 1:
                raise InputError(f"Rollouts.cat: only some of the results have {each.name}")
            if isinstance(values[0], Tensor):
                if len({value.shape[2:] for value in values}) > 1:
                    raise InputError(f"Rollouts.cat: the results' {each.name} differ in size")
                joined[each.name] = torch.cat(values)
            elif isinstance(values[0], list):
                joined[each.name] = [item for value in values for item in value]
        return replace(wide[0], **joined, stats=stats_sum(part.stats for part in parts))

    def _map(
        self, on_tensor: Callable[[Tensor], Tensor], on_list: Callable[[list[Any]], list[Any]]
    ) -> "Rollouts":
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        changed: dict[str, Any] = {
            name: on_tensor(value) if isinstance(value, Tensor) else on_list(value)
            for name, value in values.items()
            if isinstance(value, Tensor | list)
        }
        return replace(self, **changed)

    def _widen(self, p: int, r: int, pad_id: int, offset: int) -> "Rollouts":
        """The same rows with more padding, and with ``offset`` added to ``prompt_index``."""
        left, right = p - self.prompt_length, r - self.response_mask.shape[1]
        attention_mask = F.pad(self.attention_mask, (left, right))
        per_token: dict[str, Any] = {
            name: F.pad(getattr(self, name), (0, right)) for name in _PER_TOKEN_FIELDS
        }
        for name in _FIELDS_WITH_A_THIRD_DIMENSION:
            if (value := getattr(self, name)) is not None:
                per_token[name] = F.pad(value, (0, 0, 0, right))
        return replace(
            self,
            **per_token,
            tokens=F.pad(self.tokens, (left, right)).masked_fill(~attention_mask, pad_id),
            attention_mask=attention_mask,
            position_ids=F.pad(self.position_ids, (left, right)),
            prompt_length=p,
            prompt_index=self.prompt_index + offset,
            pad_id=pad_id,
        )


torch.serialization.add_safe_globals([Rollouts, Stats])  # so torch.load needs no weights_only=False


def _index_tensor(rows: int | Sequence[int] | Tensor) -> Tensor:
    index = torch.as_tensor(rows).cpu()
    return index if index.numel() else index.long()  # an empty list comes as floats
