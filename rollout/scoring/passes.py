"""Splits a batch into passes: forwards, each perhaps with a backward, that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from rollout.distributed.ranks import Ranks, all_gather, sum_over_ranks
from rollout.kernels.cuda import flash
from rollout.models import make_shadow
from rollout.result import Rollouts

Scorer = Callable[[Rollouts], Tensor]


@dataclass(frozen=True)
class Passes:
    """The limits on one pass of one rank. A row that is longer than ``tokens`` runs alone."""

    ranks: Ranks
    tokens: int
    forward_rows: int | None = None  # without gradients
    accumulation: int = 1  # the fewest backward passes per update
    key_copy_cost: float = 0  # what a token of a shared prompt counts in each row after the first
    pads_rows: bool = False  # whether each row counts as much as the longest of its pass

    def run(self, forward: Scorer, out: Rollouts) -> Tensor:
        """``forward(out)``, split among the ranks and into passes. The result has no gradient."""
        own = torch.cat([forward(out[rows]) for rows in self.for_forward(out)])
        return torch.cat(all_gather(own.cpu(), self.ranks)).to(out.tokens.device)

    def run_as_in_updates(self, forward: Scorer, out: Rollouts, updates: list[Tensor]) -> Tensor:
        """The same, in the very passes in which the rows of these updates will be trained on.

        Other passes would round differently, and in bf16 that alone is enough to clip a ratio.
        """
        parts = [part for rows in updates for part in self.for_update(out, rows)]
        own = torch.cat([forward(out[part]) for part in parts])
        result = own.new_zeros(len(out), *own.shape[1:])
        result[torch.cat(parts)] = own
        return sum_over_ranks(result, self.ranks)

    def for_forward(self, out: Rollouts) -> list[Tensor]:
        """This rank's rows of ``out``, for each forward without gradients."""
        by_rank = torch.arange(len(out)).tensor_split(self.ranks.size)
        size = self.forward_rows or len(by_rank[0])
        return self._own(out, [rows.split(size) for rows in by_rank])

    def for_update(self, out: Rollouts, rows: Tensor) -> list[Tensor]:
        """This rank's part of ``rows``, for each backward pass."""
        by_rank = rows.tensor_split(self.ranks.size)
        count = min(self.accumulation, len(by_rank[0]))
        return self._own(out, [own.tensor_split(count) for own in by_rank])

    def _own(self, out: Rollouts, parts_by_rank: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """A sharded model needs as many passes on each rank, so some may have no rows."""
        sizes = _RowSizes(out, self.key_copy_cost)
        split = sizes.split_padded if self.pads_rows else sizes.split
        by_rank = [
            [each for part in parts for each in split(part, self.tokens)] for parts in parts_by_rank
        ]
        passes = zip_longest(*by_rank, fillvalue=torch.arange(0))
        return [of_ranks[self.ranks.rank] for of_ranks in passes]


class _RowSizes:
    def __init__(self, out: Rollouts, key_copy_cost: float) -> None:
        self._key_copy_cost, self._images = key_copy_cost, out.images
        self._groups, is_real = out.prompt_index.tolist(), out.attention_mask.numpy(force=True)
        self._ids = [x[own] for x, own in zip(out.tokens.numpy(force=True), is_real, strict=True)]
        self._prompt_tokens = out.attention_mask[:, : out.prompt_length].sum(1).tolist()

    def split(self, rows: Tensor, limit: int) -> list[Tensor]:
        """Runs of ``rows`` with at most ``limit`` tokens. Neighbours share their common start."""
        cuts, tokens, previous = [], 0.0, None
        for place, row in enumerate(rows.tolist()):
            alone = len(self._ids[row])
            tokens += alone - (1 - self._key_copy_cost) * self._shared(previous, row)
            if tokens > limit and place > 0:
                cuts.append(place)
                tokens = alone
            previous = row
        return list(rows.tensor_split(cuts))

    def _shared(self, previous: int | None, row: int) -> int:
        """How much of the row's prompt the row before it has, if that is of its group."""
        if previous is None or self._groups[previous] != self._groups[row]:
            return 0
        if self._images[previous] != self._images[row]:  # the ids do not show where they part
            return 0
        prompt, other = self._ids[row][: self._prompt_tokens[row]], self._ids[previous]
        return int(np.append(prompt[: len(other)] == other[: len(prompt)], False).argmin())

    def split_padded(self, rows: Tensor, limit: int) -> list[Tensor]:
        lengths = [len(self._ids[x]) for x in rows.tolist()]
        return list(rows.tensor_split(padded_cuts(lengths, limit)))


def padded_cuts(lengths: Sequence[int], limit: int) -> list[int]:
    """Where to cut the rows, so that each run has at most ``limit`` tokens with its padding."""
    cuts, start, longest = [], 0, 0
    for place, length in enumerate(lengths):
        longest = max(longest, length)
        if place > start and (place + 1 - start) * longest > limit:
            cuts.append(place)
            start, longest = place, length
    return cuts


def activation_bytes(
    model: nn.Module, *, scalar: bool, is_checkpointed: bool, margin: int = 2
) -> int:
    """An estimate of what a token keeps for the backward pass.

    A layer keeps about the inputs and outputs of its matrix products, and less than twice those.
    """
    shadow = make_shadow(model, scalar=scalar)
    by_layer = [margin * _features(layer) for layer in shadow.layers]
    if is_checkpointed:  # each layer keeps its input, and one at a time runs again
        return (len(by_layer) * shadow.hidden_size + margin * max(by_layer)) * shadow.dtype.itemsize
    return sum(by_layer) * shadow.dtype.itemsize


def key_copy_cost(model: nn.Module, device: torch.device, *, is_checkpointed: bool) -> float:
    """An estimate of a copy of a token's keys and values, as a share of the token's activations.

    Flash attention needs each row's keys side by side, so every row copies a shared prompt's.
    """
    if not flash.is_offered(device):
        return 0
    shadow = make_shadow(model)
    layers_kept = 1 if is_checkpointed else len(shadow.layers)
    copies = layers_kept * 2 * shadow.kv_width
    # One layer at a time has their gradients, for each query head and then summed.
    gradients = 2 * shadow.hidden_size + 2 * shadow.kv_width
    whole_token = activation_bytes(model, scalar=False, is_checkpointed=is_checkpointed)
    return min((copies + gradients) * shadow.dtype.itemsize / whole_token, 1)


def _features(layer: nn.Module) -> int:
    """The inputs and outputs of one token's products with the layer's weights."""
    experts_per_token = max(getattr(module, "top_k", 1) for module in layer.modules())
    total = 0
    for module in layer.modules():
        if isinstance(module, nn.Linear):  # a quantised weight has another shape
            total += module.in_features + module.out_features
            total += 0 if module.bias is None else module.out_features
        elif isinstance(module, nn.Conv1d):
            total += module.in_channels + module.out_channels
        else:
            for weight in module.parameters(recurse=False):
                is_stack_of_experts = weight.ndim == 3
                total += sum(weight.shape[-2:]) * (experts_per_token if is_stack_of_experts else 1)
    return total
