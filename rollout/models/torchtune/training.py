"""Readies a torchtune model for training, with any adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchtune import training
from torchtune.modules import TransformerSelfAttentionLayer, peft


def has_adapters(model: Any) -> bool:
    return bool(peft.get_adapter_params(model))


def adaptable_part(model: Any) -> nn.Module:
    return model.layers


def add_lora(
    model: Any, rank: int, alpha: float, names: list[str] | None, frozen: Sequence[str]
) -> nn.Module:
    for path, old in list(model.layers.named_modules()):
        if type(old) is nn.Linear and (not names or path.rpartition(".")[2] in names):
            with training.set_default_dtype(old.weight.dtype), torch.device(old.weight.device):
                new = peft.LoRALinear(old.in_features, old.out_features, rank, alpha)
            new.weight, new.bias, new.use_bias = old.weight, old.bias, old.bias is not None
            model.layers.set_submodule(path, new)
    return model


def prepare_adapters(model: Any) -> None:
    """If it has any, they alone are trained."""
    if adapters := peft.get_adapter_params(model):
        peft.set_trainable_params(model, adapters)


def checkpoint_activations(model: Any) -> None:
    training.set_activation_checkpointing(model, {TransformerSelfAttentionLayer})
