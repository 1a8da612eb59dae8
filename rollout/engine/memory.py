"""Refuses a request that cannot fit in the device's memory, before any of it runs."""

import math

from rollout.engine.budget import Budget, spare_memory, token_bytes
from rollout.engine.request import Request
from rollout.models.shadow import Adapter

# A limit on new tokens may be far above any row's length, if rows can stop. Those count as so many.
LIKELY_LENGTH = 256
# What a row holds until the result is built, and then the result: ids, masks, positions and floats.
_ROW_BYTES, _PROMPT_TOKEN_BYTES, _NEW_TOKEN_BYTES = 700, 25, 60


class Memory:
    def __init__(self, model: Adapter, request: Request, min_new: int, *, can_stop: bool) -> None:
        self._model, self._request, self._can_stop = model, request, can_stop
        most = max(LIKELY_LENGTH, min_new) if can_stop else model.context
        self._longest = min(most, max(request.max_new_tokens, default=0))
        self._spare = spare_memory(model) or math.inf  # weights that fill it must be paged

    def require_step(self, budget: Budget, layout: str) -> None:
        """The default budget always passes. Packed prompts may be shared, and count as nothing."""
        request, model = self._request, self._model
        if layout == "packed":
            new = (min(each, self._longest) for each in request.max_new_tokens)
            tokens = request.largest_sum(new, budget.rows)
        else:
            tokens = request.most_cached(budget.rows)
        rows, tokens = min(budget.rows, len(request)), min(tokens, budget.cache_tokens)
        self._require(
            tokens * token_bytes(model) + min(rows, tokens) * 4 * model.vocab_size,
            f"running {rows:,} rows at once, with {tokens:,} cached tokens,",
            "Lower max_batch_size or max_cache_tokens.",
        )

    def require_result(self, rows: int, advice: str) -> None:
        p, r = max(map(len, self._request.prompts), default=0), self._longest
        self._require(
            rows * (_ROW_BYTES + p * _PROMPT_TOKEN_BYTES + r * _NEW_TOKEN_BYTES),
            f"a result of {rows:,} rows, with {p:,} prompt tokens and {r:,} new ones,",
            advice,
        )

    def require_logits(self, length: int = 0, generated: int = 0) -> None:
        """At the start, and again as rows grow. The padded logits are a copy of the rows' own."""
        b, r, v = len(self._request), max(length, self._longest), self._model.vocab_size
        self._require(
            (b * r + (generated if self._can_stop else b * r)) * v * 4,
            f"return_logits for {b:,} rows of {r:,} tokens and a vocabulary of {v:,}",
            "Ask for fewer prompts or tokens (n, max_new_tokens), or leave return_logits out.",
        )

    def _require(self, needed: int, what: str, advice: str) -> None:
        if needed > self._spare:
            raise ValueError(
                f"{what} needs {needed / 1e9:,.1f} GB, and the {self._model.device} has "
                f"{self._spare / 1e9:,.1f} GB beside the weights. {advice}"
            )
