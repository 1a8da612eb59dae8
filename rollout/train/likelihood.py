"""The likelihood of given continuations, for evaluation."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq

import numpy as np
import torch
from torch import nn

from rollout.models import adapt
from rollout.train.scoring import LOGITS_PER_CHUNK, as_sequences, hidden_states

Pair = tuple[list[int], list[int]]  # a context, which is not empty, and its continuation
# A forward takes no further context once it has this many distinct tokens, or this many pairs.
TOKENS_PER_FORWARD, PAIRS_PER_FORWARD = 2048, 256


def likelihoods(model: nn.Module, pairs: Sequence[Pair]) -> Iterator[tuple[int, float, bool]]:
    """Each pair's index, its continuation's logprob, and whether greedy decoding would write it.

    Pairs run in sorted order, so a context, and what neighbouring ones share, is computed once.
    """
    for batch in _batches(pairs):
        results = _run(model, [pairs[index] for index in batch])
        yield from ((index, *result) for index, result in zip(batch, results, strict=True))


def _batches(pairs: Sequence[Pair]) -> Iterator[list[int]]:
    batch: list[int] = []
    before: list[int] = []  # the context of the pair before
    tokens = own = 0  # of the batch, and of the continuations of that context
    for index in sorted(range(len(pairs)), key=pairs.__getitem__):
        context, continuation = pairs[index]
        # A context's choices stay together, unless they alone fill a forward.
        is_full = (own if context == before else tokens) >= TOKENS_PER_FORWARD
        if is_full or len(batch) >= PAIRS_PER_FORWARD * (1 + (context == before)):
            yield batch
            batch, before, tokens = [], [], 0
        if context != before:
            shared = sum(takewhile(bool, map(eq, context, before)))
            before, tokens, own = context, tokens + len(context) - shared, 0
        batch.append(index)
        tokens, own = tokens + len(continuation), own + len(continuation)
    if batch:
        yield batch


@torch.no_grad()
def _run(model: nn.Module, pairs: list[Pair]) -> list[tuple[float, bool]]:
    shadow = adapt(model, training=True)
    rows = [context + continuation[:-1] for context, continuation in pairs]
    sequences = as_sequences(shadow, rows, "the requests")
    lengths = [len(continuation) for _, continuation in pairs]
    wanted = [
        np.arange(len(row) - count, len(row)) for row, count in zip(rows, lengths, strict=True)
    ]
    hidden, to_logits = hidden_states(shadow, sequences, wanted)
    targets = hidden.new_tensor([x for _, tail in pairs for x in tail], dtype=torch.long)
    size, parts = max(1, LOGITS_PER_CHUNK // shadow.vocab_size), []
    for states, tokens in zip(hidden.split(size), targets.split(size), strict=True):
        logprobs = to_logits(states).float().log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        parts.append(torch.stack([chosen, logprobs.argmax(-1) == tokens], dim=1))
    columns = torch.cat(parts).cpu().double().split(lengths)
    return [(float(each[:, 0].sum()), bool(each[:, 1].all())) for each in columns]
