"""Sequences as one line of tokens, in which a prefix that several share stands once.

In sorted order, each sequence adds only what follows its common prefix with the one before::

    sequences   a b c d   a b e   a f
    packed      a b c d       e     f
    paths       0 1 2 3   0 1 4   0 5

A token attends to what precedes it on its path. Autograd sums all that reaches a shared token, so
its gradient is that of the separate sequences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.reference.attention import causal_attention, grouped_attention
from rollout.models.attention import AttentionSpec

# Sequences that add few tokens attend together under a mask, up to this many queries in one call.
QUERIES_PER_CALL = 96
# A sequence that adds more than this gets no stored mask, which would grow with its square.
QUERIES_PER_MASK = 256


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
    """Packs ``sequences``, which are ``[length, 2]`` arrays of (token, position). None is empty."""

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        # paths[i] says where each token of sequence i stands in the line.
        self.paths = [np.arange(0)] * len(sequences)
        parts, suffixes, size = [], [], 0
        previous, path = sequences[0][:0], np.arange(0)
        for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
            sequence = sequences[index]
            shared = _common_length(previous, sequence)
            new = len(sequence) - shared
            path = self.paths[index] = np.concatenate([path[:shared], np.arange(size, size + new)])
            if new:
                parts.append(sequence[shared:])
                suffixes.append(_Suffix(path, new))
            previous, size = sequence, size + new
        self.tokens, self.positions = torch.tensor(np.concatenate(parts).T.copy(), device=device)
        self._calls = [self._plan_call(group) for group in _grouped(suffixes)]
        keys = torch.cat([call.keys for call in self._calls])
        self._keys = keys if len(keys) > size else None  # with nothing shared, they are in order

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend along the paths. ``Attend`` has the shapes."""
        if self._keys is not None:  # one gather, or each call's backward would fill all of k and v
            k, v = (x.transpose(0, 1).index_select(0, self._keys).transpose(0, 1) for x in (k, v))
        key_counts = [len(call.keys) for call in self._calls]
        queries = q.split_with_sizes([call.queries for call in self._calls], dim=1)
        keys, values = k.split_with_sizes(key_counts, dim=1), v.split_with_sizes(key_counts, dim=1)
        inputs = zip(self._calls, queries, keys, values, strict=True)
        return torch.cat([call.attend(spec, *qkv) for call, *qkv in inputs])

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
