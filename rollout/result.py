"""``Rollouts``: completions with the masks, positions and logprobs that PPO needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout import masks
from rollout.engine.row import Row

_FLOAT_FIELDS = ("logprobs", "sampling_logprobs", "entropy")


@dataclass
class Stats:
    """Real tokens, never padding. ``prefilled + reused`` is all rows' prompts and replies."""

    prefilled: int = 0
    reused: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0

    @property
    def acceptance_rate(self) -> float:
        """The share of drafted tokens that were right, or 0 if there were none."""
        return self.accepted / max(self.drafted, 1)


@dataclass(eq=False, repr=False, kw_only=True)
class Rollouts:
    """``b`` rows of left-padded prompts (``p`` columns) and right-padded completions (``r``).

    Row ``i * n + j`` is sample ``j`` of prompt ``i``. Float fields are 0 where ``response_mask``
    is false.
    """

    tokens: Tensor  # [b, p + r]
    attention_mask: Tensor  # [b, p + r], true on real tokens
    position_ids: Tensor  # [b, p + r], from 0 at a row's first real token; 0 on padding
    prompt_length: int  # p
    response_mask: Tensor  # [b, r], true on tokens that the policy sampled
    logprobs: Tensor  # [b, r], of log_softmax(logits / temperature): what the trainer recomputes
    sampling_logprobs: Tensor  # [b, r], after processors and filters; 0 when greedy
    entropy: Tensor  # [b, r], of the distribution behind logprobs
    lengths: Tensor  # [b], of the completions, with any replies
    prompt_index: Tensor  # [b]
    finish_reasons: list[str]  # "stop", "length" or "error"
    errors: list[str | None] = field(default_factory=list)  # the message of each "error"
    completions: list[list[int]]
    texts: list[str] | None  # given a tokenizer
    logits: Tensor | None  # [b, r, v], with return_logits
    temperature: float  # the one behind logprobs, so 1 when greedy
    pad_id: int
    stats: Stats  # of the whole call, also after rows are selected

    def __post_init__(self) -> None:
        self.errors = self.errors or [None] * len(self.finish_reasons)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"errors": []} | state)  # a pickle may be older than that field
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
            raise ValueError("Rollouts.cat needs at least one result")
        if len(temperatures := {part.temperature for part in parts}) > 1:
            raise ValueError(f"Rollouts.cat cannot mix the temperatures {sorted(temperatures)}")
        parts = [part for part in parts if len(part)] or parts[:1]
        p = max(part.prompt_length for part in parts)
        r = max(part.response_mask.shape[1] for part in parts)
        wide, offset = [], 0
        for part in parts:
            wide.append(part._widen(p, r, parts[0].pad_id, offset))
            offset += int(part.prompt_index.max()) + 1 if len(part) else 0
        joined: dict[str, Any] = {}
        for each in fields(cls):
            values = [getattr(part, each.name) for part in wide]
            if len({value is None for value in values}) > 1:
                raise ValueError(f"Rollouts.cat: only some of the results have {each.name}")
            if isinstance(values[0], Tensor):
                joined[each.name] = torch.cat(values)
            elif isinstance(values[0], list):
                joined[each.name] = [item for value in values for item in value]
        totals = map(sum, zip(*(astuple(part.stats) for part in parts), strict=True))
        return replace(wide[0], **joined, stats=Stats(*totals))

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
        left, right = p - self.prompt_length, r - self.response_mask.shape[1]
        attention_mask = F.pad(self.attention_mask, (left, right))
        per_token: dict[str, Any] = {
            name: F.pad(getattr(self, name), (0, right))
            for name in ("response_mask", *_FLOAT_FIELDS)
        }
        return replace(
            self,
            **per_token,
            tokens=F.pad(self.tokens, (left, right)).masked_fill(~attention_mask, pad_id),
            attention_mask=attention_mask,
            position_ids=F.pad(self.position_ids, (left, right)),
            prompt_length=p,
            prompt_index=self.prompt_index + offset,
            logits=None if self.logits is None else F.pad(self.logits, (0, 0, 0, right)),
            pad_id=pad_id,
        )


def collect(
    rows: Sequence[Row],
    *,
    pad_id: int,
    temperature: float,
    stats: Stats,
    has_texts: bool,
    logits_width: int | None,
    device: torch.device,
) -> Rollouts:
    """Finished rows, in order, as one padded result."""
    prompts, completions = [row.prompt for row in rows], [row.completion for row in rows]
    prompt_lengths, lengths = list(map(len, prompts)), list(map(len, completions))
    p, r = max(prompt_lengths, default=0), max(lengths, default=0)
    response_mask = masks.length_mask(lengths, r)
    attention_mask = torch.cat([masks.length_mask(prompt_lengths, p, left=True), response_mask], 1)
    for index, row in enumerate(rows):
        for reply in row.replies:
            response_mask[index, reply.start : reply.stop] = False
    padded = [masks.pad(prompts, p, pad_id, left=True), masks.pad(completions, r, pad_id)]
    floats: dict[str, Any] = {
        name: masks.pad([getattr(row, name) for row in rows], r, 0.0) for name in _FLOAT_FIELDS
    }
    logits = None
    if logits_width is not None:
        logits = torch.zeros(len(rows), r, logits_width, dtype=torch.float32, device=device)
        for line, row in zip(logits, rows, strict=True):
            line[: len(row.logits)] = torch.stack(row.logits)
    return Rollouts(
        **floats,
        tokens=torch.cat(padded, dim=1),
        attention_mask=attention_mask,
        position_ids=masks.position_ids(attention_mask),
        prompt_length=p,
        response_mask=response_mask,
        lengths=torch.tensor(lengths, dtype=torch.long),
        prompt_index=torch.tensor([row.prompt_index for row in rows], dtype=torch.long),
        finish_reasons=[str(row.finish_reason) for row in rows],
        errors=[row.error for row in rows],
        completions=completions,
        texts=[row.text or "" for row in rows] if has_texts else None,
        logits=logits,
        temperature=temperature,
        pad_id=pad_id,
        stats=stats,
    ).to(device)


def _index_tensor(rows: int | Sequence[int] | Tensor) -> Tensor:
    index = torch.as_tensor(rows).cpu()
    return index if index.numel() else index.long()  # an empty list comes as floats
