"""A drop-in for ``torchtune.generation.generate``."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollout import api
from rollout.engine.noise import draw_seed
from rollout.errors import InputError, OptionTypeError
from rollout.schema import checked

__all__ = ["generate"]


def generate(
    model: nn.Module,
    prompt: Tensor,
    *,
    max_generated_tokens: int,
    pad_id: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    stop_tokens: list[int] | None = None,
    rng: torch.Generator | None = None,
    custom_generate_next_token: Callable[..., Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """From ``prompt [b, p]`` or ``[p]`` to ``tokens [b, p + r]`` and ``logits [b, r, v]``.

    Here alone, a row's leading run of ``pad_id`` is taken as padding. After a stop token, the
    tokens are ``pad_id`` and the logits 0. ``custom_generate_next_token`` may be torchtune's own
    function, compiled or not, and has no effect.
    """
    if not isinstance(prompt, Tensor):
        raise OptionTypeError("prompt", f"must be a tensor, not {type(prompt).__name__}")
    if custom_generate_next_token is not None:
        step = inspect.unwrap(custom_generate_next_token)
        if not getattr(step, "__module__", "").startswith("torchtune.generation"):
            raise InputError(
                "custom_generate_next_token cannot replace the engine's step. To change the "
                "scores, use rollout.generate with logits_processors."
            )
    prompt = torch.atleast_2d(prompt)
    out = api.generate(
        model,
        prompt,
        attention_mask=(prompt != checked("pad_id", pad_id, int)).cumsum(-1) > 0,
        max_new_tokens=checked("max_generated_tokens", max_generated_tokens, int, at_least=1),
        temperature=temperature,
        top_k=top_k,
        stop_tokens=[] if stop_tokens is None else stop_tokens,
        pad_id=pad_id,
        seed=None if rng is None else draw_seed(rng),
        return_logits=True,
    )
    assert out.logits is not None
    return torch.cat([prompt, out.responses.to(prompt)], dim=1), out.logits
