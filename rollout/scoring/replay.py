"""From what ``Rollouts`` has kept for a replay, to what one forward needs.

Shapes: ``k`` sampled tokens of all the rows, end to end, and ``v`` the scoring model's vocabulary.
"""

import zlib
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from rollout.cache.branch import ranges
from rollout.errors import InputError
from rollout.kernels.device import to_device
from rollout.kernels.sampling import top_count_threshold
from rollout.models.routing import Replay, other_model
from rollout.models.shadow import Shadow
from rollout.result import Rollouts


class SampledSets:
    """For each sampled token, the tokens that could have been sampled in its place."""

    def __init__(self, out: Rollouts, vocab_size: int) -> None:
        masks, self._vocab_size = out.sampling_mask or [], vocab_size
        counted = zip(out.response_mask.numpy(force=True), masks, strict=True)
        is_sampled = np.concatenate([row[: len(mask.sizes)] for row, mask in counted])
        sizes, is_listed, self._listed = (
            torch.cat([getattr(mask, name) for mask in masks]).numpy()
            for name in ("sizes", "is_listed", "listed")
        )
        if self._listed.max(initial=0) >= vocab_size:
            raise InputError(
                f"out: its sampling_mask is for a vocabulary above {vocab_size} tokens"
            )
        counts = sizes * is_listed
        self._listed_from = (counts.cumsum() - counts)[is_sampled]
        self._listed_counts = counts[is_sampled]
        self._top_counts = (sizes * ~is_listed)[is_sampled].clip(max=vocab_size)
        self._allowed = list(compress((x for mask in masks for x in mask.allowed), is_sampled))
        self._tokens = out.responses[out.response_mask].numpy(force=True)

    def mask(self, logits: Tensor, *, part: slice) -> Tensor:
        """A ``Mask`` for the logits of this ``part`` of the tokens, which it always keeps."""
        device, counts = logits.device, self._listed_counts[part]
        scores = logits.where(self._is_allowed(part, device), -torch.inf)
        highest = scores.amax(1, keepdim=True)
        scores -= highest
        if len(lines := np.flatnonzero(top_counts := self._top_counts[part])):
            lines_there, counts_there = to_device([lines, top_counts[lines]], device)
            lowest = torch.full_like(highest, -torch.inf)
            lowest[lines_there] = top_count_threshold(scores[lines_there], counts_there)
            scores.masked_fill_(scores < lowest, -torch.inf)
        scores.index_fill_(0, to_device(np.flatnonzero(counts), device), -torch.inf)
        every = np.arange(len(counts))
        listed = self._listed[ranges(self._listed_from[part], counts)]
        places = np.hstack([[every.repeat(counts), listed], [every, self._tokens[part]]])
        rows, tokens = to_device(places, device)
        return scores.index_put_((rows, tokens), logits[rows, tokens] - highest[rows, 0])

    def _is_allowed(self, part: slice, device: torch.device) -> Tensor:
        """``[k, v]``, or ``[1, v]`` if all are alike. Ids past the sampler's vocabulary are not."""
        numbers = {packed: number for number, packed in enumerate(set(self._allowed[part]))}
        bits = [np.frombuffer(zlib.decompress(packed), np.uint8) for packed in numbers]
        table = np.stack([np.unpackbits(each, count=self._vocab_size) for each in bits])
        on_device = torch.from_numpy(table.view(bool)).to(device)
        if len(numbers) == 1:
            return on_device
        return on_device[to_device([numbers[packed] for packed in self._allowed[part]], device)]


def with_routing_keys(sequences: list[np.ndarray], routings: Sequence[Tensor]) -> list[np.ndarray]:
    """With a hash of each token's routing as a further column, as equal tokens may differ in it."""
    width = max(routing.shape[1:].numel() for routing in routings)
    multipliers = np.random.default_rng(0).integers(2**63, size=width) | 1
    keyed = []
    for sequence, routing in zip(sequences, routings, strict=True):
        keys, kept = np.zeros(len(sequence), np.int64), routing[: len(sequence)].flatten(1).numpy()
        keys[: len(kept)] = (kept @ multipliers[: kept.shape[1]]) | 1
        keyed.append(np.column_stack([sequence, keys]))
    return keyed


def replay_of(
    shadow: Shadow, routings: Sequence[Tensor], paths: list[np.ndarray], t: int
) -> Replay:
    """For a forward of ``t`` tokens, among which each row's stand where its path says."""
    like = max(routings, key=len)
    if like.shape[1] != len(shadow.layers):
        raise other_model()
    routing, is_kept = like.new_zeros(t, *like.shape[1:]), np.zeros(t, bool)
    for own, path in zip(routings, paths, strict=True):
        if count := min(len(own), len(path)):
            routing.numpy()[path[:count]], is_kept[path[:count]] = own[:count].numpy(), True
    return Replay(routing, torch.from_numpy(is_kept), shadow.device)
