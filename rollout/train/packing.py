"""Sequences as one row of tokens, in which a prefix that several share stands once.

In sorted order, each sequence adds only what follows its common prefix with the one before::

    sequences   a b c d   a b e   a f
    packed      a b c d       e     f
    paths       0 1 2 3   0 1 4   0 5

A token attends to what precedes it on its path. Autograd sums all that reaches a shared token, so
its gradient is that of the separate sequences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.reference.attention import AttentionSpec, causal_attention, grouped_attention

# Sequences that add few tokens attend together under a mask, up to this many queries in one call.
QUERIES_PER_BLOCK = 96
# A sequence that adds more than this gets no stored mask, which would grow with its square.
QUERIES_PER_MASK = 256


@dataclass(frozen=True)
class _Block:
    """``c`` queries that follow each other in the row, and the ``s`` keys that any of them sees."""

    queries: int
    keys: Tensor  # [s], ending with the queries themselves
    mask: Tensor | None  # [c, s]. Without one, the keys are a single path
    positions: Tensor  # [s]
    _biases: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.mask is None:
            return causal_attention(spec, q, k, v)
        # The backward pass keeps each layer's bias, so layers share them.
        if (key := (spec.window, len(q) // len(k), q.dtype)) not in self._biases:
            distance = self.positions[-self.queries :, None] - self.positions
            mask = self.mask if spec.window is None else self.mask & (distance < spec.window)
            self._biases[key] = (
                q.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf).repeat(key[1], 1)
            )
        return (
            grouped_attention(spec, q[None], k[None], v[None], self._biases[key])
            .squeeze(0)
            .transpose(0, 1)
        )


class Packing:
    """``sequences`` are ``[length, 2]`` arrays of (token, position), and none is empty."""

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        # paths[i] says where each token of sequence i stands in the row.
        self.paths = [np.arange(0)] * len(sequences)
        added, tails, size = [], [], 0
        before, path = sequences[0][:0], np.arange(0)
        for i in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
            shared = _common_length(before, sequences[i])
            before, new = sequences[i], len(sequences[i]) - shared
            self.paths[i] = path = np.concatenate([path[:shared], np.arange(size, size + new)])
            if new:
                added.append(before[shared:])
                tails.append((path, new))
                size += new
        self.tokens, self.positions = torch.tensor(np.concatenate(added).T.copy(), device=device)
        self._blocks = [self._block(group) for group in _grouped(tails)]
        keys = torch.cat([block.keys for block in self._blocks])
        self._keys = keys if len(keys) > size else None  # with nothing shared, they are in order

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """See ``Attend``."""
        if self._keys is not None:  # one gather, or each block's backward would fill all of k and v
            k, v = (x.transpose(0, 1).index_select(0, self._keys).transpose(0, 1) for x in (k, v))
        queries = q.split_with_sizes([block.queries for block in self._blocks], dim=1)
        sizes = [len(block.keys) for block in self._blocks]
        parts = zip(
            queries, k.split_with_sizes(sizes, 1), v.split_with_sizes(sizes, 1), strict=True
        )
        return torch.cat([b.attend(spec, *x) for b, x in zip(self._blocks, parts, strict=True)])

    def _block(self, tails: list[tuple[np.ndarray, int]]) -> _Block:
        paths, counts = zip(*tails, strict=True)
        keys, device, mask = np.unique(np.concatenate(paths)), self.tokens.device, None
        if len(tails) > 1 or counts[0] <= min(QUERIES_PER_MASK, len(keys) - 1):
            on_path = np.repeat([np.isin(keys, path) for path in paths], counts, axis=0)
            mask = torch.tensor(on_path & (keys <= keys[-sum(counts) :, None]), device=device)
        index = torch.tensor(keys, device=device)
        return _Block(sum(counts), index, mask, self.positions[index])


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero((a[:length] != b[:length]).any(1))
    return int(differences[0]) if len(differences) else length


def _grouped(tails: list[tuple[np.ndarray, int]]) -> Iterator[list[tuple[np.ndarray, int]]]:
    start = queries = 0
    for end, (_, count) in enumerate(tails):
        if queries and queries + count > QUERIES_PER_BLOCK:
            yield tails[start:end]
            start, queries = end, 0
        queries += count
    yield tails[start:]
