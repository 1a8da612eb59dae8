"""Reads from a model's attention masks which keys each of its layers sees.

A window of 4096 tokens changes nothing in a short forward. But transformers builds each mask from a
function of two positions, and that can be asked about any two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rollout.internals import transformers as transformers_internals
from rollout.models.copying import copy_tree
from rollout.models.shadow import Shadow
from rollout.models.transformers.base import find_decoder, give_private_configs
from rollout.models.transformers.fast import FastPlan, attention_spec

_IMPLEMENTATION = "rollout_masks"
_FARTHEST_POSITION = 2**18
_QUERIES = 16  # how many positions are asked about


class NeedsGeneralPath(Exception):
    """Its message completes the sentence "The model takes the general path, because ..."."""


@dataclass(frozen=True)
class _MaskRule:
    """What a layer gets in place of a mask."""

    sees: Callable[..., Tensor]  # (row, head, query position, key position) to bool

    def __getitem__(self, index: Any) -> "_MaskRule":
        """Gemma 4 slices its masks, though it keeps all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(x, slice) and x in (slice(None), slice(0, None)) for x in parts):
            raise TypeError(f"a {type(self).__name__} has no parts")
        return self


def read_masks(twin: nn.Module, shadow: Shadow, tokens: Tensor) -> FastPlan:
    """From the layers that call transformers' attention interface. ``shadow`` is the twin's."""
    copy = copy_tree(twin, for_training=False)
    calls: list[tuple[int, Any, int | None, int]] = []
    for config in give_private_configs(find_decoder(copy, shadow.scalar)):
        transformers_internals.set_attention_implementation(config, _IMPLEMENTATION)
        config.rollout_calls = calls
    try:
        copy(input_ids=tokens[None], use_cache=False)
    except (AttributeError, TypeError) as error:
        if _MaskRule.__name__ not in str(error):
            raise
        raise NeedsGeneralPath("its layers apply their attention masks themselves") from error
    windows: dict[int, int | None] = {}
    for layer, mask, stated_window, _ in calls:
        if layer in windows:
            raise NeedsGeneralPath(f"its layer {layer} attends more than once")
        if mask is not None and not isinstance(mask, _MaskRule):
            raise NeedsGeneralPath("it builds attention masks of its own")
        windows[layer] = stated_window if mask is None else _window(mask, shadow)
    return FastPlan(windows, max(sum(width for *_, width in calls) // len(shadow.layers), 1))


def _window(rule: _MaskRule, shadow: Shadow) -> int | None:
    """The one window that explains all that ``rule`` says, or ``None`` if it is just causal."""
    length, device = min(shadow.context, _FARTHEST_POSITION), shadow.device
    keys = torch.arange(length, device=device)
    queries = torch.linspace(0, length - 1, _QUERIES, device=device).long()[:, None]
    queries = torch.cat([(queries - 1).clamp(min=0), queries])
    first = keys.new_zeros(())
    transformers_internals.extend_text_only_rule(rule.sees, length)
    seen = rule.sees(first, first, queries, keys)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise NeedsGeneralPath("its attention mask is neither causal nor a sliding window")
    return window if window < length else None


def _note_call(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    spec = attention_spec(module, q, **arguments)
    kv_width = k.shape[1] * max(k.shape[-1], v.shape[-1])
    module.config.rollout_calls.append((spec.layer, attention_mask, spec.window, kv_width))
    values = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return values.transpose(1, 2).contiguous(), None


def _note_rule(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> _MaskRule:
    return _MaskRule(mask_function)


AttentionInterface.register(_IMPLEMENTATION, _note_call)
AttentionMaskInterface.register(_IMPLEMENTATION, _note_rule)
