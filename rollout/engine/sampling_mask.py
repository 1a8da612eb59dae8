"""``keep_sampling_mask``: what the sampler notes of each token's set, and a row's mask."""

import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rollout.engine.grammar import Grammar
from rollout.engine.options import Options
from rollout.kernels.softmax import likeliest_tokens
from rollout.result import SamplingMask, record_layout

MOST_LISTED = 64  # tokens of one set. At four bytes each, that bounds a mask's size


def layout_with_sets(options: Options) -> np.dtype:
    """``record_layout``, and the records that only a row has, until its mask is made."""
    layout = record_layout(options)
    if not (options.keep_sampling_mask and options.narrows_by_scores):
        return layout
    return np.dtype([*layout.descr, ("set_size", "int32"), ("set_tokens", "int32", (MOST_LISTED,))])


def set_records(scores: Tensor, greedy: Tensor | None) -> dict[str, Tensor]:
    """Of the tokens with finite ``scores [b, v]``: their number, and their ids if they are few.

    With the ``greedy`` tokens ``[b]``, each of those is its set's only one.
    """
    if greedy is None:
        sizes = (scores > -torch.inf).sum(1, dtype=torch.int32)
        best = likeliest_tokens(scores, min(MOST_LISTED, scores.shape[1]))
    else:
        sizes, best = torch.ones_like(greedy), greedy[:, None]
    best = torch.nn.functional.pad(best, (0, MOST_LISTED - best.shape[1]))
    places = torch.arange(MOST_LISTED, device=scores.device)
    is_listed = (places < sizes[:, None]) & (sizes[:, None] <= MOST_LISTED)
    return {"set_size": sizes, "set_tokens": best * is_listed}


class MaskMaker:
    """Makes the masks of one request's rows. The bans at each position are worked out again."""

    def __init__(
        self,
        options: Options,
        vocab_size: int,
        never_sampled: Iterable[int],
        stop_tokens: Iterable[int],
        grammar: Grammar | None,
    ) -> None:
        self._options, self._grammar = options, grammar
        self._always = np.ones(vocab_size, bool)
        self._always[list(never_sampled)] = False
        early = self._always.copy()
        early[list(stop_tokens)] = False
        # Equal masks are one object, which rows share, in memory and in a pickle.
        self._compressed: Callable[[bytes], bytes] = lru_cache(256)(zlib.compress)
        self._usual, self._early = self._packed(self._always), self._packed(early)

    def __call__(
        self, completion: list[int], records: np.ndarray, turns: list[slice]
    ) -> SamplingMask:
        """``turns`` are the places of what the policy wrote."""
        early, r = min(self._options.min_new_tokens, len(completion)), len(completion)
        allowed = [self._early] * early + [self._usual] * (r - early)
        sizes, listed = np.zeros(r, np.int32), np.zeros(0, np.int32)
        if "set_size" in (records.dtype.names or ()):
            sizes = records["set_size"].copy()
            counts = np.where(sizes <= MOST_LISTED, sizes, 0)
            listed = records["set_tokens"][np.arange(MOST_LISTED) < counts[:, None]]
        is_listed = (sizes > 0) & (sizes <= MOST_LISTED)
        if self._grammar is not None:
            for turn in turns:
                unlisted = np.flatnonzero(~is_listed[turn]).tolist()
                bans = self._grammar.bans_at(completion[turn], unlisted, len(self._always))
                for place, is_banned in bans:
                    allowed[turn.start + place] = self._packed(self._always & ~is_banned)
        if not self._options.filters:  # so a large set is not the likeliest tokens
            sizes *= is_listed
        return SamplingMask(allowed, *map(torch.from_numpy, (sizes, is_listed, listed)))

    def _packed(self, is_allowed: np.ndarray) -> bytes:
        return self._compressed(np.packbits(is_allowed).tobytes())
