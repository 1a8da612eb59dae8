"""The general path: the model's own forward, with its own attention and its own cache.

Shapes: ``b`` rows, ``s`` tokens in each, ``k`` wanted tokens, ``e`` hidden size, ``v`` vocabulary.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from rollout.internals import transformers as transformers_internals
from rollout.models.images import ImageToken
from rollout.models.shadow import Head
from rollout.models.transformers.base import TransformersShadow


class CacheUse(Enum):
    """How far a model's own cache gives the logits of its forward without one."""

    MERGED = ""  # rows of any lengths can be merged into one batch, with padding under a mask
    EQUAL_LENGTHS = " Its cache cannot be padded, so only rows of equal length run together."
    NONE = " It has no cache that agrees with its forward, so each step reads the whole sequence."


@dataclass(frozen=True)
class GeneralPlan:
    reason: str  # why it cannot take the fast path
    cache_use: CacheUse
    numbers_per_token: int = 1  # in its cache
    numbers_per_row: int = 0  # in its cache, whatever the row's length


@dataclass(eq=False)
class OwnBatch:
    """Rows in one of a model's own caches. Those that are shorter are padded on the left."""

    cache: Any
    lengths: list[int]


class GeneralShadow(TransformersShadow):
    """Its forwards take ``[b, s]``, and not rows end to end."""

    def __init__(
        self, model: nn.Module, plan: GeneralPlan, *, for_training: bool, scalar: bool
    ) -> None:
        super().__init__(model, for_training=for_training, scalar=scalar)
        self.general_reason, self.can_be_replayed = plan.reason, False
        self.has_cache = plan.cache_use is not CacheUse.NONE  # whether ``step`` works
        self.can_merge = plan.cache_use is CacheUse.MERGED
        self.kv_width = max(plan.numbers_per_token // (2 * len(self.layers)), 1)
        self.state_bytes = 4 * plan.numbers_per_row
        self._arguments = set(inspect.signature(self.decoder.forward).parameters)
        if scalar and getattr(self.config, "pad_token_id", None) is None:
            self.config.pad_token_id = 0  # a classifier refuses a batch without one

    def start(self, rows: Sequence[list[int]]) -> tuple[Tensor, OwnBatch]:
        """Read rows of one length. Returns their last logits ``[b, v]``."""
        arguments = self._arguments_for(rows)
        with self._changing_head_input(lambda hidden: hidden[:, -1:]):
            output = self.root(**arguments, use_cache=self.has_cache)
        cache = self._cache_in(output) if self.has_cache else None
        return output.logits[:, -1], OwnBatch(cache, list(map(len, rows)))

    def step(self, batch: OwnBatch, tokens: Tensor) -> Tensor:
        """Add one of ``tokens [b]`` to each row of ``batch``. Returns logits ``[b, v]``."""
        arguments = {self._cache_argument: batch.cache}
        width = max(batch.lengths)
        if min(batch.lengths) < width:  # some rows are padded
            lengths = torch.tensor(batch.lengths, device=self.device)[:, None]
            columns = torch.arange(width + 1, device=self.device)
            arguments["attention_mask"] = (columns >= width - lengths).long()
            if "position_ids" in self._arguments:
                arguments["position_ids"] = lengths
        output = self.root(input_ids=tokens[:, None], use_cache=True, **arguments)
        batch.cache, batch.lengths = self._cache_in(output), [x + 1 for x in batch.lengths]
        return output.logits[:, -1]

    def merge(self, parts: Sequence[tuple[OwnBatch, list[int]]]) -> OwnBatch:
        """One batch of the given lines of each, which may repeat. It uses those batches up."""
        lengths = [batch.lengths[line] for batch, lines in parts for line in lines]
        caches = [(batch.cache, torch.tensor(lines, device=self.device)) for batch, lines in parts]
        return OwnBatch(transformers_internals.merge_caches(caches, max(lengths)), lengths)

    def padded_hidden_states(
        self, rows: Sequence[list[int]], wanted: Tensor
    ) -> tuple[Tensor, Head]:
        """``wanted [k]`` indexes the rows, once they are padded on the right and flattened."""
        arguments, captured = self._arguments_for(rows), list[Tensor]()
        tokens = arguments["input_ids"]

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden.flatten(0, 1).index_select(0, wanted))
            return hidden if self.scalar else hidden[:, :1]  # a classifier picks from all tokens

        def to_logits(hidden: Tensor) -> Tensor:
            with self._changing_head_input(lambda _: hidden[None]):
                return self.root(input_ids=tokens, use_cache=False).logits.squeeze(0)

        with self._then_skipping_layers(), self._changing_head_input(capture):
            self.root(**arguments, use_cache=False)
        return captured.pop(), to_logits

    def require_no_token_mixing(self) -> None:
        """Each sequence has a line of its own, so tokens may meet in any module."""

    def _run(self, tokens: Tensor, positions: Tensor, **arguments: Any) -> Tensor:
        raise TypeError("the general path never lays sequences end to end")

    def _arguments_for(self, rows: Sequence[list[int]]) -> dict[str, Any]:
        """No token reads what follows it, so padding on the right needs no mask."""
        width = max(map(len, rows))
        fillers = [0 if isinstance(row[-1], ImageToken) else row[-1] for row in rows]
        filled = [row + [x] * (width - len(row)) for row, x in zip(rows, fillers, strict=True)]
        tokens = torch.tensor(filled, device=self.device)
        images = self.vision.arguments_for_rows(filled) if self.vision else {}
        return {"input_ids": tokens, **images}

    def _cache_in(self, output: Any) -> Any:
        """The cache in a forward's output. Its name there is noted, to pass it back under."""
        for name in transformers_internals.CACHE_ARGUMENTS:
            if output.get(name) is not None:
                self._cache_argument = name
                return output[name]
        raise LookupError("its forward returns no cache")
