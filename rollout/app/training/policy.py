"""The policy as a config asks for it: its adapters, and activation checkpointing."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchtune import training
from torchtune.modules import TransformerDecoder, TransformerSelfAttentionLayer, peft

from rollout.errors import InputError
from rollout.internals.bitsandbytes import is_4bit
from rollout.kernels.device_memory import total_memory
from rollout.models.stages import TOWER_WORDS, is_tower
from rollout.schema import option

# Their fused kernels read the weight of out_proj directly, so peft refuses an adapter there.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass
class LoraConfig:
    """The section ``lora``."""

    rank: int | None = option(None, at_least=1, help="Train adapters of this rank, and no more.")
    alpha: float | None = option(None, above=0, help="By default, twice the rank.")
    modules: Any = option(None, help="The linear layers to adapt. By default, all but the output.")

    def check(self) -> None:
        if self.rank is None and (self.alpha is not None or self.modules):
            raise InputError("lora.rank is missing")
        if isinstance(self.modules, str):
            self.modules = self.modules.split(",")
        if not isinstance(self.modules, list | None):
            raise InputError("lora.modules must be a list of names, as in [q_proj, v_proj]")


def with_adapters(model: nn.Module, lora: LoraConfig) -> nn.Module:
    """``model`` with the adapters of ``lora``. If it then has any, they alone are trained."""
    if lora.rank is not None:
        if has_adapters(model):
            raise InputError("lora.rank: policy_model has adapters already")
        _require_adapters_fit(model, lora)
        add = _add_torchtune_lora if isinstance(model, TransformerDecoder) else _add_peft_lora
        model = add(model, lora.rank, lora.alpha or 2 * lora.rank, lora.modules)
    elif any(map(is_4bit, model.modules())) and not has_adapters(model):
        raise InputError("policy_model has 4-bit weights, which cannot be trained. Set lora.rank.")
    _require_mergeable(model)
    if adapters := peft.get_adapter_params(model):
        peft.set_trainable_params(model, adapters)
    for name, weight in model.named_parameters():
        if is_tower(name):  # text gives it no gradient
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("policy_model has no parameter that requires a gradient")
    return model


def has_adapters(model: Any) -> bool:
    return hasattr(model, "disable_adapter") or bool(peft.get_adapter_params(model))


def checkpoint_activations(model: Any) -> None:
    """Checkpoint each layer of a model of either library. A bare value head has none."""
    if isinstance(model, TransformerDecoder):
        training.set_activation_checkpointing(model, {TransformerSelfAttentionLayer})
    elif hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
        model.train()  # transformers checkpoints only then. Dropout stays off in score


def _require_mergeable(model: Any) -> None:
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


def _require_adapters_fit(model: nn.Module, lora: LoraConfig) -> None:
    """A trained weight takes at least 8 bytes, with its gradient and the optimizer's state."""
    widths = (
        module.in_features + module.out_features if is_4bit(module) else sum(module.weight.shape)
        for path, module in _linear_layers(model).items()
        if not lora.modules or path.rpartition(".")[2] in lora.modules
    )
    needed, device = 8 * (lora.rank or 0) * sum(widths), next(model.parameters()).device
    if needed > total_memory(device):
        raise InputError(
            f"lora.rank ({lora.rank}) needs over {needed // 10**9:,} GB, and the {device} has "
            f"{total_memory(device) / 1e9:,.1f} GB"
        )


def _linear_layers(root: nn.Module) -> dict[str, Any]:
    return {
        path: module
        for path, module in root.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D", "Linear4bit")
    }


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


def _add_peft_lora(model: Any, rank: int, alpha: float, names: list[str] | None) -> nn.Module:
    import peft as huggingface_peft

    _require_linear_layers(model, names)
    targets = names or "all-linear"
    config = huggingface_peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    if not names:  # peft finds the experts by itself only in some families
        config.target_parameters = _stacked_experts(model) or None
    excluded = list(TOWER_WORDS) if any(map(is_tower, _linear_layers(model))) else []
    if model.config.model_type in _MAMBA_TYPES:
        if "out_proj" in (names or ()):
            raise InputError("lora.modules: peft cannot adapt out_proj in a Mamba layer")
        excluded.append("out_proj")
    if excluded:
        config.exclude_modules = f".*({'|'.join(excluded)}).*"
    with warnings.catch_warnings():  # torchtune needs an old torchao, and no layer here uses it
        warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
        return huggingface_peft.get_peft_model(model, config)


def _add_torchtune_lora(model: Any, rank: int, alpha: float, names: list[str] | None) -> nn.Module:
    _require_linear_layers(model.layers, names)
    for path, old in list(model.layers.named_modules()):
        if type(old) is nn.Linear and (not names or path.rpartition(".")[2] in names):
            with training.set_default_dtype(old.weight.dtype), torch.device(old.weight.device):
                new = peft.LoRALinear(old.in_features, old.out_features, rank, alpha)
            new.weight, new.bias, new.use_bias = old.weight, old.bias, old.bias is not None
            model.layers.set_submodule(path, new)
    return model


def _require_linear_layers(root: nn.Module, names: list[str] | None) -> None:
    known = {path.rpartition(".")[2] for path in _linear_layers(root)}
    if unknown := [name for name in names or () if str(name) not in known]:
        raise InputError(f"lora.modules: {unknown[0]} is not one of {', '.join(sorted(known))}")
