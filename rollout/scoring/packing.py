"""Sequences as one line of tokens, in which a prefix that several share stands once.

In sorted order, each sequence adds only what follows its common prefix with the one before::

    sequences   a b c d   a b e   a f
    packed      a b c d       e     f
    paths       0 1 2 3   0 1 4   0 5

A token attends to what precedes it on its path. Autograd sums all that reaches a shared token, so
its gradient is that of the separate sequences.

With flash attention, a layer makes one call. A sequence's queries are the tokens that it adds, and
its keys are a copy of its whole path. Otherwise a layer makes several calls, some under a mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.block_table import BlockTable
from rollout.kernels.cuda import checks, flash
from rollout.kernels.device import to_device
from rollout.kernels.gradients import with_gradient_of
from rollout.kernels.paged_attention import paged_attention
from rollout.kernels.reference.attention import causal_attention, grouped_attention
from rollout.models.attention import AttentionSpec, Mixer
from rollout.models.images import Image, places_in
from rollout.models.layout import Block, ImageInput, Piece, Vision

# Sequences that add few tokens attend together under a mask, up to this many queries in one call.
QUERIES_PER_CALL = 96
# A sequence that adds more than this gets no stored mask, which would grow with its square.
QUERIES_PER_MASK = 256
# Sharing makes flash attention copy every key, which is estimated to cost as much as computing this
# fraction of the tokens. If it would save fewer, nothing is shared.
MIN_FLASH_SAVING = 1 / 16


class _Suffix(NamedTuple):
    """What one sequence adds to the packed line: the last ``length`` tokens of its ``path``."""

    path: np.ndarray
    length: int


@dataclass(frozen=True)
class _AttentionCall:
    """``c`` neighbouring queries of the line, and the ``s`` keys that any of them sees."""

    queries: int
    keys: Tensor  # [s], ending with the queries themselves
    mask: Tensor | None  # [c, s]. Without one, the keys are a single path
    positions: Tensor  # [s]
    _biases: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.mask is None:
            return causal_attention(spec, q, k, v)
        bias = self._bias(self.mask, spec.window, len(q) // len(k), q.dtype)
        return grouped_attention(spec, q[None], k[None], v[None], bias).squeeze(0).transpose(0, 1)

    def _bias(
        self, mask: Tensor, window: int | None, heads_per_key: int, dtype: torch.dtype
    ) -> Tensor:
        """The mask in additive form. The backward pass keeps it, so layers share one."""
        key = (window, heads_per_key, dtype)
        if key not in self._biases:
            if window is not None:
                distance = self.positions[-self.queries :, None] - self.positions
                mask = mask & (distance < window)
            bias = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
            self._biases[key] = bias.repeat(heads_per_key, 1)
        return self._biases[key]


class Packing:
    """Packs ``sequences``, none of which is empty.

    Each has a line per token: its id, its position, and any more that a shared token must share.
    """

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        self._is_flash_offered = flash.is_offered(device)
        line = self._lay_out(sequences, shares=True)
        saving = 1 - len(line) / sum(map(len, sequences))
        if self._is_flash_offered and 0 < saving < MIN_FLASH_SAVING:
            line = self._lay_out(sequences, shares=False)
        self.tokens, self.positions = to_device(line.T[:2], device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend along the paths. ``Attend`` has the shapes."""
        if spec.is_invariant:
            return self._attend_as_the_engine_does(spec, q, k, v)
        if self._can_use_flash(spec, q, k):
            lengths, key_index = self._flash_plan
            k, v = (_gather(x, key_index).transpose(0, 1) for x in (k, v))
            return flash.attention(spec, q.transpose(0, 1), k, v, lengths)
        calls, key_index = self._masked_plan
        k, v = _gather(k, key_index), _gather(v, key_index)
        key_counts = [len(call.keys) for call in calls]
        queries = q.split_with_sizes([call.queries for call in calls], dim=1)
        keys, values = k.split_with_sizes(key_counts, dim=1), v.split_with_sizes(key_counts, dim=1)
        inputs = zip(calls, queries, keys, values, strict=True)
        return torch.cat([call.attend(spec, *qkv) for call, *qkv in inputs])

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run a hybrid model's mixer on a copy of each whole path. ``[t, e]`` to ``[t, e]``."""
        paths, own_tokens = self._padded_paths
        copies = _gather(hidden[None], paths.flatten())[0].unflatten(0, paths.shape)
        return mixer.run_whole(copies).flatten(0, 1).index_select(0, own_tokens)

    def images(self, vision: Vision, tokens: Sequence[list[int]]) -> ImageInput | None:
        """Those of the line. ``tokens`` are the sequences, with their images."""
        pairs = zip(self._owners, self._suffixes, strict=True)
        pieces = [Piece(vision.layout(tokens[i]), len(x) - new, len(x)) for i, (x, new) in pairs]
        return vision.inputs(pieces)

    def context(self, block: Block, layer: int, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        path = to_device(self._suffixes[block.piece].path[: block.end], k.device)
        return _gather(k, path), _gather(v, path)

    @cached_property
    def _padded_paths(self) -> tuple[Tensor, Tensor]:
        """The paths ``[b, s]``, padded on the right, and where the line's tokens stand in them."""
        width = max(len(suffix.path) for suffix in self._suffixes)
        paths, own_tokens = [], []
        for row, (path, length) in enumerate(self._suffixes):
            paths.append(np.pad(path, (0, width - len(path)), "edge"))
            own_tokens.append(row * width + np.arange(len(path) - length, len(path)))
        device = self.tokens.device
        return to_device(np.stack(paths), device), to_device(np.concatenate(own_tokens), device)

    def _attend_as_the_engine_does(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """The paged cache's kernel, with the packed line as its pool of slots."""
        keys, values = k.detach().contiguous(), v.detach().contiguous()
        value = paged_attention(spec, q.detach(), keys, values, self._block_table)
        in_any_order = partial(self.attend, replace(spec, is_invariant=False))
        return with_gradient_of(value, in_any_order, q, k, v)

    @cached_property
    def _block_table(self) -> BlockTable:
        paths, lengths = zip(*self._suffixes, strict=True)
        return BlockTable.build(list(map(torch.from_numpy, paths)), lengths, self.tokens.device)

    def _lay_out(self, sequences: Sequence[np.ndarray], *, shares: bool) -> np.ndarray:
        """Set the paths and the suffixes, and return the line."""
        # paths[i] says where each token of sequence i stands in the line.
        self.paths = [np.arange(0)] * len(sequences)
        self._suffixes: list[_Suffix] = []
        self._owners: list[int] = []  # the sequence of each suffix
        parts, size = [], 0
        previous, path = sequences[0][:0], np.arange(0)
        for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
            sequence = sequences[index]
            shared = _common_length(previous, sequence) if shares else 0
            new = len(sequence) - shared
            path = self.paths[index] = np.concatenate([path[:shared], np.arange(size, size + new)])
            if new:
                parts.append(sequence[shared:])
                self._suffixes.append(_Suffix(path, new))
                self._owners.append(index)
            previous, size = sequence, size + new
        return np.concatenate(parts)

    def _can_use_flash(self, spec: AttentionSpec, q: Tensor, k: Tensor) -> bool:
        if not (self._is_flash_offered and flash.suits(spec, q)):
            return False
        return checks.flash_works(q.device, q.dtype, len(q), len(k), q.shape[2])

    @cached_property
    def _flash_plan(self) -> tuple[flash.Lengths, Tensor | None]:
        paths, queries = zip(*self._suffixes, strict=True)
        device = self.tokens.device
        lengths = flash.Lengths(queries, list(map(len, paths)), device)
        return lengths, self._unless_in_order(to_device(np.concatenate(paths), device))

    @cached_property
    def _masked_plan(self) -> tuple[list[_AttentionCall], Tensor | None]:
        calls = [self._plan_call(group) for group in _grouped(self._suffixes)]
        return calls, self._unless_in_order(torch.cat([call.keys for call in calls]))

    def _unless_in_order(self, key_index: Tensor) -> Tensor | None:
        """With nothing shared, each key is used once and needs no gathering."""
        return key_index if len(key_index) > len(self.tokens) else None

    def _plan_call(self, suffixes: list[_Suffix]) -> _AttentionCall:
        paths, lengths = zip(*suffixes, strict=True)
        keys, queries = np.unique(np.concatenate(paths)), sum(lengths)
        device, mask = self.tokens.device, None
        has_shared_prefix = queries < len(keys)
        if len(suffixes) > 1 or (has_shared_prefix and queries <= QUERIES_PER_MASK):
            is_on_path = np.repeat([np.isin(keys, path) for path in paths], lengths, axis=0)
            is_not_later = keys <= keys[-queries:, None]
            mask = torch.tensor(is_on_path & is_not_later, device=device)
        index = torch.tensor(keys, device=device)
        return _AttentionCall(queries, index, mask, self.positions[index])


def with_image_keys(sequences: list[np.ndarray], tokens: list[list[int]]) -> list[np.ndarray]:
    """With a number for each placeholder's image as a further column, as their ids are equal."""
    numbers, keyed = dict[Image, int](), []
    for sequence, own in zip(sequences, tokens, strict=True):
        keys = np.zeros(len(sequence), np.int64)
        for image, indices in places_in(own):
            keys[indices] = numbers.setdefault(image, len(numbers) + 1)
        keyed.append(np.column_stack([sequence, keys]))
    return keyed


def _gather(x: Tensor, index: Tensor | None) -> Tensor:
    """``x[:, index]``. It is one gather, or each call's backward pass would fill all of ``x``."""
    if index is None:
        return x
    # The backward pass adds up the gradients of a shared key's copies, and must do so in fp32.
    source = x.float() if x.requires_grad else x
    return source.transpose(0, 1).index_select(0, index).to(x.dtype).transpose(0, 1)


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero((a[:length] != b[:length]).any(1))
    return int(differences[0]) if len(differences) else length


def _grouped(suffixes: list[_Suffix]) -> Iterator[list[_Suffix]]:
    """Runs of suffixes that are short enough to attend in one call."""
    start = queries = 0
    for end, suffix in enumerate(suffixes):
        if queries and queries + suffix.length > QUERIES_PER_CALL:
            yield suffixes[start:end]
            start, queries = end, 0
        queries += suffix.length
    yield suffixes[start:]
