"""Compares an exported policy with the trained one, by what each predicts on a short text."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from rollout.errors import Diverged
from rollout.kernels.modes import default_dtype
from rollout.models.stages import layers_of

TOLERANCE = 1e-3  # nats
MAX_TOKENS = 48


@torch.no_grad()
def predictions(model: nn.Module, tokens: list[int]) -> Tensor:
    """``[t, v]``: the logprobs from the model's own forward in fp32. It must be on the CPU."""
    with _computing_in_fp32(model):
        output = model.eval()(torch.tensor([tokens]))
    return getattr(output, "logits", output)[0].log_softmax(-1)


def predictions_unless_diverged(model: nn.Module, tokens: list[int]) -> Tensor:
    """``predictions``, or an error if they are NaN or a layer's output is too large to square.

    The logits alone would not show the second: a norm then divides by infinity, and gives zeros.
    """
    are_finite = []

    def check(layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        are_finite.append(bool(hidden.square().sum(-1).isfinite().all()))

    with ExitStack() as stack:
        for layer in layers_of(model):
            stack.enter_context(layer.register_forward_hook(check))
        logprobs = predictions(model, tokens)
    if logprobs.isnan().any() or not all(are_finite):
        raise Diverged(
            "the last update made the policy's activations overflow or NaN, so it is not exported"
        )
    return logprobs


def restore_fp32_buffers(model: Any) -> None:
    """Undo the rounding of a transformers model's constants, such as Gemma's embedding scale.

    They are not saved, but are built again in the dtype in which the model is loaded.
    """
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    rounded = {
        name: buffer
        for name, buffer in model.named_buffers()
        if buffer.dtype in (torch.bfloat16, torch.float16)
    }
    if not (rounded and hasattr(model, "config")):
        return
    with init_empty_weights(include_buffers=False), default_dtype(torch.float32):
        in_fp32 = type(model)(_in_fp32(model.config))
    exact_buffers = dict(in_fp32.named_buffers())
    for name, buffer in rounded.items():
        exact = exact_buffers.get(name.replace(".base_layer", ""))  # peft may wrap its layer
        if exact is not None and torch.equal(exact.to(buffer.dtype), buffer):
            buffer.data = exact


def _in_fp32(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each.dtype = torch.float32
    return config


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
