"""Compares an exported policy with the trained one, by what each predicts on a short text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rollout.models.stages import layers_of

TOLERANCE = 1e-3  # nats
MAX_TOKENS = 48


@torch.no_grad()
def predictions(model: nn.Module, tokens: list[int]) -> Tensor:
    """``[t, v]``: the logprobs from the model's own forward in fp32. It must be on the CPU."""
    with _computing_in_fp32(model):
        output = model.eval()(torch.tensor([tokens]))
    return getattr(output, "logits", output)[0].log_softmax(-1)


def difference(trained: Tensor, exported: Tensor) -> float:
    """At the worst position, how far the logprob of a sampled token is expected to be off."""
    errors = torch.where(trained == exported, 0, (trained - exported).abs())  # both may be -inf
    return (trained.exp() * errors).sum(-1).max().item()


@contextmanager
def _computing_in_fp32(model: nn.Module) -> Iterator[None]:
    """Rounding in bf16 would hide a small fault. To save memory, one layer at a time is widened."""
    layers = layers_of(model)
    in_layers = set(layers.parameters())
    with ExitStack() as stack, ExitStack() as layer_stack:

        def widen(layer: nn.Module, *_: Any) -> None:
            layer_stack.close()
            layer_stack.enter_context(_widened(list(layer.parameters())))

        stack.enter_context(_widened([x for x in model.parameters() if x not in in_layers]))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(widen))
        yield


@contextmanager
def _widened(weights: list[nn.Parameter]) -> Iterator[None]:
    originals = {x: x.data for x in weights if type(x) is nn.Parameter and x.is_floating_point()}
    try:
        for weight, original in originals.items():
            weight.data = original.float()
        yield
    finally:
        for weight, original in originals.items():
            weight.data = original
