"""The likelihood of given continuations, for evaluation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from rollout.kernels.invariance import require_invariance
from rollout.kernels.softmax import Distribution
from rollout.models import make_shadow
from rollout.scoring.head import tokens_per_chunk
from rollout.scoring.passes import padded_cuts
from rollout.scoring.score import as_sequences, hidden_states
from rollout.token_lists import common_prefix_length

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
        results = _run(model, [pairs[index] for index in batch], batch_invariant)
        yield from ((index, *result) for index, result in zip(batch, results, strict=True))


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


@torch.no_grad()
def _run(model: nn.Module, pairs: list[Pair], invariant: bool) -> list[tuple[float, bool]]:
    shadow = make_shadow(model, for_training=True)
    if invariant:
        require_invariance(shadow)
    rows = [context + continuation[:-1] for context, continuation in pairs]
    sequences = as_sequences(shadow, rows, "the requests")
    lengths = [len(continuation) for _, continuation in pairs]
    wanted = [
        np.arange(len(row) - count, len(row)) for row, count in zip(rows, lengths, strict=True)
    ]
    hidden, to_logits = hidden_states(shadow, sequences, wanted, invariant=invariant)
    targets = hidden.new_tensor([x for _, tail in pairs for x in tail], dtype=torch.long)
    size, parts = tokens_per_chunk(shadow), []
    for states, tokens in zip(hidden.split(size), targets.split(size), strict=True):
        logits = to_logits(states)
        chosen = Distribution(logits, temperature=1.0).logprobs(tokens)
        parts.append(torch.stack([chosen, logits.argmax(-1) == tokens], dim=1))
    columns = torch.cat(parts).cpu().double().split(lengths)
    return [(float(each[:, 0].sum()), bool(each[:, 1].all())) for each in columns]
