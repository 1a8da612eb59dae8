"""``Rollouts``: completions with the masks, positions and logprobs that PPO needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from functools import cache
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollout import masks
from rollout.errors import InputError, OptionError, require_version
from rollout.models.images import Image, images_in, plain_ids
from rollout.schema import as_python, checked

# Of a pickle. Version 1 has no number, no ``policy_version``, and perhaps no ``errors``.
# Version 2 has no ``top_tokens`` and ``top_logprobs``.
# Version 3 has no ``sampling_mask``, ``routing`` and ``episode_index``.
# Version 4 has no ``images``.
VERSION = 5


def record(dtype: str, *, option: str | None = None) -> Any:
    """Declare a field of ``Rollouts`` as a record: a value that is kept for each sampled token.

    ``Sampler`` gives it under the field's name. Rows, results and checkpoints then all carry it.

    Args:
        dtype: ``"float32"`` or ``"int32"``. The result has integers in int64.
        option: Keep it only if this option of ``generate`` is set. If that is a number, each token
            has so many values.
    """
    return field(default=None, metadata={"dtype": dtype, "option": option})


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


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """Which tokens could be sampled at each of the ``r`` positions of one completion.

    A small set is listed. A larger one is so many of the likeliest tokens that are ``allowed``.
    """

    allowed: list[bytes]  # [r], by the grammar and the bans: bits, packed by NumPy and by zlib
    sizes: Tensor  # [r], of the sets. 0 stands for all that are allowed
    is_listed: Tensor  # [r]
    listed: Tensor  # the ids of the sets that are, end to end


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
    # These four are [b, r].
    logprobs: Tensor = record("float32")  # log_softmax(logits / temperature), as in the trainer
    sampling_logprobs: Tensor = record("float32")  # after processors and filters; 0 when greedy
    entropy: Tensor = record("float32")  # of the distribution behind logprobs
    policy_version: Tensor = record("int32")  # the session's pauses before the token was sampled
    lengths: Tensor  # [b], of the completions, with any replies
    prompt_index: Tensor  # [b]
    # [b]. The rows of an agent's attempt have the same. Elsewhere, each row is an episode
    episode_index: Tensor = None  # type: ignore[assignment]
    finish_reasons: list[str]  # "stop", "length", "error" or "abort"
    errors: list[str | None] = field(default_factory=list)  # the message of each "error"
    completions: list[list[int]]
    texts: list[str] | None = None  # given a tokenizer
    images: list[list[Image]] = field(default_factory=list)  # each row's, with those of replies
    logits: Tensor | None = None  # [b, r, v], with return_logits
    # [b, r, k], with top_logprobs=k: the likeliest tokens of the distribution behind logprobs
    top_tokens: Tensor | None = record("int32", option="top_logprobs")
    top_logprobs: Tensor | None = record("float32", option="top_logprobs")
    # These two have an entry for each row, which stays on the CPU.
    sampling_mask: list[SamplingMask] | None = None  # with keep_sampling_mask
    # With keep_routing: [tokens, layers, k], the experts of the row's tokens up to its last
    routing: list[Tensor] | None = None
    temperature: float = 1.0  # the one behind logprobs, so 1 when greedy
    pad_id: int
    stats: Stats = field(default_factory=Stats)  # of the whole call, even after rows are selected

    def __post_init__(self) -> None:
        self.errors = self.errors or [None] * len(self.finish_reasons)
        self.images = self.images or [[] for _ in self.finish_reasons]
        if self.episode_index is None:
            self.episode_index = torch.arange(len(self), device=self.tokens.device)
        for name, (dtype, option) in RECORDS.items():
            if option is None and getattr(self, name) is None:
                zeros = np.zeros(self.response_mask.shape, dtype)
                setattr(self, name, as_field(zeros).to(self.response_mask.device))

    @classmethod
    def from_tokens(
        cls,
        prompts: Sequence[Sequence[int]],
        completions: Sequence[Sequence[int]],
        response_masks: Sequence[Sequence[bool]] | None = None,
    ) -> "Rollouts":
        """Any rows of token ids, for ``score`` and ``values``. The float fields are 0.

        Args:
            response_masks: For each token of each completion, whether it counts. By default, all.
        """
        prompts, completions = _id_lists("prompts", prompts), _id_lists("completions", completions)
        counted = [[1] * len(ids) for ids in completions]
        if response_masks is not None:
            counted = _id_lists("response_masks", response_masks, are_masks=True)
        for name, rows in (("completions", completions), ("response_masks", counted)):
            if len(rows) != len(prompts):
                raise OptionError(name, f"has {len(rows)} rows, and prompts has {len(prompts)}")
        for index, (ids, mask) in enumerate(zip(completions, counted, strict=True)):
            if not prompts[index]:
                raise OptionError("prompts", f"(row {index}) is empty, so no token follows it")
            if len(mask) != len(ids):
                problem = f"(row {index}) has {len(mask)} entries for {len(ids)} tokens"
                raise OptionError("response_masks", problem)
        return padded(prompts, completions, counted, pad_id=0)

    def __getstate__(self) -> dict[str, Any]:
        saved = cache(Image.saved)  # so an image of several rows is stored once
        images = [list(map(saved, row)) for row in self.images]
        return vars(self) | {"images": images, "version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        missing = dict.fromkeys([*RECORDS, *FOR_REPLAY, "episode_index"])
        state = {"version": 1, "errors": [], "images": [], **missing} | state
        require_version("the saved Rollouts", state.pop("version"), VERSION)
        distinct = {id(saved): saved for row in state["images"] for saved in row}
        images = {key: Image.restored(saved) for key, saved in distinct.items()}
        vars(self).update(state, images=[[images[id(x)] for x in row] for row in state["images"]])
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
        """Join results of any widths. Groups and episodes get new indices, and never merge."""
        parts = list(parts)
        if not parts:
            raise InputError("Rollouts.cat needs at least one result")
        if len(temperatures := {part.temperature for part in parts}) > 1:
            raise InputError(f"Rollouts.cat cannot mix the temperatures {sorted(temperatures)}")
        parts = [part for part in parts if len(part)] or parts[:1]
        p = max(part.prompt_length for part in parts)
        r = max(part.response_mask.shape[1] for part in parts)
        wide = [part._widen(p, r, parts[0].pad_id) for part in parts]
        for before, part in pairwise(wide):
            part.prompt_index = part.prompt_index + before.prompt_index.max() + 1
            part.episode_index = part.episode_index + before.episode_index.max() + 1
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

    def _widen(self, p: int, r: int, pad_id: int) -> "Rollouts":
        """The same rows with more padding."""
        left, right = p - self.prompt_length, r - self.response_mask.shape[1]
        attention_mask = F.pad(self.attention_mask, (left, right))
        per_token: dict[str, Any] = {
            name: F.pad(value, (0, 0) * (value.ndim - 2) + (0, right))
            for name in ("response_mask", "logits", *RECORDS)
            if (value := getattr(self, name)) is not None
        }
        return replace(
            self,
            **per_token,
            tokens=F.pad(self.tokens, (left, right)).masked_fill(~attention_mask, pad_id),
            attention_mask=attention_mask,
            position_ids=F.pad(self.position_ids, (left, right)),
            prompt_length=p,
            pad_id=pad_id,
        )


# So torch.load needs no weights_only=False.
torch.serialization.add_safe_globals([Rollouts, SamplingMask, Stats])
FOR_REPLAY = ("sampling_mask", "routing")
RECORDS = {x.name: tuple(x.metadata.values()) for x in fields(Rollouts) if x.metadata}


def record_layout(options: Any = None) -> np.dtype:
    """The records that these options of ``generate`` keep, as the dtype of one token's."""
    counts = {
        name: options and getattr(options, x) if x else True for name, (_, x) in RECORDS.items()
    }
    shapes = {name: () if count is True else (count,) for name, count in counts.items() if count}
    return np.dtype([(name, RECORDS[name][0], shape) for name, shape in shapes.items()])


def as_field(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64 if values.dtype.kind == "i" else np.float32))


def padded(
    prompts: list[list[int]], completions: list[list[int]], counted: list[Any], pad_id: int
) -> Rollouts:
    """``Rollouts.from_tokens``, for rows that need no check."""
    prompt_lengths, lengths = list(map(len, prompts)), list(map(len, completions))
    p, r = max(prompt_lengths, default=0), max(lengths, default=0)
    tokens = [masks.pad(prompts, p, pad_id, left=True), masks.pad(completions, r, pad_id)]
    are_real = [masks.length_mask(prompt_lengths, p, left=True), masks.length_mask(lengths, r)]
    attention_mask = torch.cat(are_real, dim=1)
    return Rollouts(
        tokens=torch.cat(tokens, dim=1),
        attention_mask=attention_mask,
        position_ids=masks.position_ids(attention_mask),
        prompt_length=p,
        response_mask=masks.pad(counted, r, 0).bool(),
        lengths=torch.tensor(lengths, dtype=torch.long),
        prompt_index=torch.arange(len(prompts)),
        finish_reasons=["stop"] * len(prompts),
        completions=list(map(plain_ids, completions)),
        images=[images_in(x) + images_in(y) for x, y in zip(prompts, completions, strict=True)],
        pad_id=pad_id,
    )


def _id_lists(name: str, rows: Any, *, are_masks: bool = False) -> list[list[int]]:
    lists = [as_python(row) for row in checked(name, rows, Sequence[Any])]
    allowed, what = (range(2), "booleans") if are_masks else (range(2**63), "token ids")
    for index, row in enumerate(lists):
        is_list = isinstance(row, list | tuple) and all(isinstance(x, Integral) for x in row)
        if not (is_list and all(int(x) in allowed for x in row)):
            raise OptionError(name, f"(row {index}) must be a list of {what}, not {row!r:.80}")
    return [list(map(int, row)) for row in lists]


def _index_tensor(rows: int | Sequence[int] | Tensor) -> Tensor:
    index = torch.as_tensor(rows).cpu()
    return index if index.numel() else index.long()  # an empty list comes as floats
