"""The likelihood of given continuations, for evaluation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import nn

from rollout.models import make_shadow
from rollout.models.tokenizers import common_prefix_length
from rollout.result import Rollouts
from rollout.scoring.passes import padded_cuts
from rollout.scoring.score import replayed_scores

Pair = tuple[list[int], list[int]]  # a context, which is not empty, and its continuation
# A forward takes no further context once it has this many distinct tokens, or this many pairs.
TOKENS_PER_FORWARD, PAIRS_PER_FORWARD = 2048, 256


def likelihoods(
    model: nn.Module, pairs: Sequence[Pair], *, batch_invariant: bool = False
) -> Iterator[tuple[int, float, bool]]:
    """Each pair's index, its continuation's logprob, and whether greedy decoding would write it.

    Pairs run in sorted order, so a context, and what neighbouring ones share, is computed once.
    """
    batches = _batches(pairs)
    if make_shadow(model).scores_padded_rows:
        batches = (part for batch in batches for part in _padded_batches(batch, pairs))
    for batch in batches:
        out = Rollouts.from_tokens(*zip(*(pairs[index] for index in batch), strict=True))
        with torch.no_grad():
            scores = replayed_scores(model, out, greedy=True, batch_invariant=batch_invariant)
        assert scores.is_greedy is not None
        totals = scores.logprobs.double().sum(1)
        are_greedy = scores.is_greedy.sum(1).cpu() == out.lengths
        yield from zip(batch, totals.tolist(), are_greedy.tolist(), strict=True)


def _batches(pairs: Sequence[Pair]) -> Iterator[list[int]]:
    """The indices of the pairs that run in each forward."""
    batch: list[int] = []
    previous_context: list[int] = []
    batch_tokens = 0
    choice_tokens = 0  # in the continuations of that context
    for index in sorted(range(len(pairs)), key=pairs.__getitem__):
        context, continuation = pairs[index]
        if context == previous_context:  # its choices stay together, unless they fill a forward
            is_full = choice_tokens >= TOKENS_PER_FORWARD or len(batch) >= 2 * PAIRS_PER_FORWARD
        else:
            is_full = batch_tokens >= TOKENS_PER_FORWARD or len(batch) >= PAIRS_PER_FORWARD
        if is_full:
            yield batch
            batch, previous_context, batch_tokens = [], [], 0
        if context != previous_context:
            batch_tokens += len(context) - common_prefix_length(context, previous_context)
            previous_context, choice_tokens = context, 0
        batch.append(index)
        batch_tokens += len(continuation)
        choice_tokens += len(continuation)
    if batch:
        yield batch


def _padded_batches(batch: list[int], pairs: Sequence[Pair]) -> Iterator[list[int]]:
    """Parts of ``batch``, for a model that shares no tokens between rows."""
    cuts = padded_cuts([sum(map(len, pairs[index])) for index in batch], TOKENS_PER_FORWARD)
    for start, end in pairwise([0, *cuts, len(batch)]):
        yield batch[start:end]
