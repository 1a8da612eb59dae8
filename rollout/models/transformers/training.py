"""Readies a transformers model for training, with any of peft's adapters."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from rollout.errors import InputError
from rollout.models.stages import is_tower, linear_layers

# Their fused kernels read the weight of out_proj directly, so peft refuses an adapter there.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def has_adapters(model: Any) -> bool:
    return hasattr(model, "disable_adapter")


def adaptable_part(model: nn.Module) -> nn.Module:
    return model


def add_lora(
    model: Any, rank: int, alpha: float, names: list[str] | None, frozen: Sequence[str]
) -> nn.Module:
    """A layer whose path holds one of the words ``frozen`` gets none."""
    import peft

    targets = names or "all-linear"
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    if not names:  # peft finds the experts by itself only in some families
        config.target_parameters = _stacked_experts(model) or None
    excluded = [word for word in frozen if any(word in path for path in linear_layers(model))]
    if model.config.model_type in _MAMBA_TYPES:
        if "out_proj" in (names or ()):
            raise InputError("lora.modules: peft cannot adapt out_proj in a Mamba layer")
        excluded.append("out_proj")
    if excluded:
        config.exclude_modules = f".*({'|'.join(excluded)}).*"
    with warnings.catch_warnings():  # torchtune needs an old torchao, and no layer here uses it
        warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
        return peft.get_peft_model(model, config)


def prepare_adapters(model: Any) -> None:
    """Refuse peft's settings that would show only at the end, when the export merges them."""
    for config in getattr(model, "peft_config", {}).values():
        if getattr(config, "layer_replication", None):
            problem = "peft's layer_replication, whose layers share weights and cannot be merged"
            raise InputError(f"policy_model has {problem}")
    for path, layer in model.named_modules():
        has_lora_bias = any(getattr(layer, "lora_bias", {}).values())
        if has_lora_bias and getattr(layer.get_base_layer(), "bias", None) is None:
            raise InputError(
                f"policy_model has peft's lora_bias on {path}, which has no bias to merge it into"
            )


def checkpoint_activations(model: Any) -> None:
    model.activation_checkpointing_enable()
    model.train()  # transformers checkpoints only then. Dropout stays off in score


def _stacked_experts(model: nn.Module) -> list[str]:
    """The weights that hold a matrix for each expert, by the ends of their names."""
    names = {
        re.sub(r".*\.\d+\.", "", f"{path}.{name}")
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in f"{path} {type(module).__name__}".lower()
        if not is_tower(path)
    }
    return sorted(names)
