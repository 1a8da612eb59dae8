"""The policy's adapters, for a model of either library."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from rollout.errors import InputError
from rollout.internals.bitsandbytes import is_4bit
from rollout.kernels.device import total_memory
from rollout.models import library_of
from rollout.models.stages import TOWER_WORDS, is_tower, linear_layers
from rollout.schema import Checked, option


@dataclass
class LoraOptions(Checked):
    """The section ``lora``."""

    rank: int | None = option(None, at_least=1, help="Train adapters of this rank, and no more.")
    alpha: float | None = option(None, above=0, help="By default, twice the rank.")
    modules: Any = option(None, help="The linear layers to adapt. By default, all but the output.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is None and (self.alpha is not None or self.modules):
            raise InputError("lora.rank is missing")
        if isinstance(self.modules, str):
            self.modules = self.modules.split(",")
        if not isinstance(self.modules, list | None):
            raise InputError("lora.modules must be a list of names, as in [q_proj, v_proj]")


def with_adapters(model: nn.Module, lora: LoraOptions, with_vision: bool = False) -> nn.Module:
    """``model`` with the adapters of ``lora``. If it then has any, they alone are trained."""
    training = library_of(model).training
    if with_vision and not any(is_tower(name) for name, _ in model.named_parameters()):
        raise InputError("train_vision_tower is set, and policy_model has none")
    frozen = ("audio",) if with_vision else TOWER_WORDS  # parts of the names of its weights
    if lora.rank is not None:
        if training.has_adapters(model):
            raise InputError(
                "lora.rank: policy_model has adapters already. Leave it out to train them."
            )
        known = {path.rpartition(".")[2] for path in linear_layers(training.adaptable_part(model))}
        if unknown := [name for name in lora.modules or () if str(name) not in known]:
            raise InputError(f"lora.modules: {unknown[0]} is not one of {', '.join(sorted(known))}")
        _require_adapters_fit(model, lora)
        alpha = lora.alpha or 2 * lora.rank
        model = training.add_lora(model, lora.rank, alpha, lora.modules, frozen)
    elif any(map(is_4bit, model.modules())) and not training.has_adapters(model):
        raise InputError("policy_model has 4-bit weights, which cannot be trained. Set lora.rank.")
    training.prepare_adapters(model)
    for name, weight in model.named_parameters():
        if any(word in name for word in frozen):
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("policy_model has no parameter that requires a gradient")
    return model


def _require_adapters_fit(model: nn.Module, lora: LoraOptions) -> None:
    """A trained weight takes at least 8 bytes, with its gradient and the optimizer's state."""
    widths = (
        module.in_features + module.out_features if is_4bit(module) else sum(module.weight.shape)
        for path, module in linear_layers(model).items()
        if not lora.modules or path.rpartition(".")[2] in lora.modules
    )
    needed, device = 8 * (lora.rank or 0) * sum(widths), next(model.parameters()).device
    if needed > total_memory(device):
        raise InputError(
            f"lora.rank ({lora.rank}) needs over {needed // 10**9:,} GB, and the {device} has "
            f"{total_memory(device) / 1e9:,.1f} GB"
        )
