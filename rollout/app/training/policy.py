"""The policy as a config asks for it: its adapters, its reference, checkpointing and sharding."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchtune import training
from torchtune.modules import TransformerDecoder, TransformerSelfAttentionLayer, peft

from rollout.app.config.training import LoraConfig, TrainConfig
from rollout.app.loading import Loader, without_output_dir
from rollout.distributed import groups as ranks
from rollout.result import Rollouts
from rollout.train.scoring import score


def with_adapters(model: nn.Module, lora: LoraConfig) -> nn.Module:
    """``model`` with the adapters of ``lora``. If it then has any, they alone are trained."""
    if lora.rank is not None:
        if _adapter_switch(model):
            raise ValueError("lora.rank: policy_model has adapters already")
        add = _add_torchtune_lora if isinstance(model, TransformerDecoder) else _add_peft_lora
        model = add(model, lora.rank, lora.alpha or 2 * lora.rank, lora.modules)
    if adapters := peft.get_adapter_params(model):
        peft.set_trainable_params(model, adapters)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("policy_model has no parameter that requires a gradient")
    return model


def reference_of(
    policy: nn.Module, cfg: TrainConfig, loader: Loader
) -> Callable[[Rollouts], Tensor] | None:
    """The reference's logprobs. ``policy`` has not been trained or resumed yet."""
    if not cfg.kl_coeff:
        return None
    source = without_output_dir(cfg.ref_policy_checkpointer)
    if source is not None and _weights_of(source) != _weights_of(cfg.checkpointer):
        model = loader.load(
            "policy_model", cfg.policy_model, source, "ref_policy_checkpointer", to_shard=True
        )
        return partial(score, shard(model.requires_grad_(False), loader.device))
    if switched_off := _adapter_switch(policy):

        def without_adapters(out: Rollouts) -> Tensor:
            with switched_off():
                return score(policy, out)

        return without_adapters
    return partial(score, shard(copy.deepcopy(policy).requires_grad_(False), loader.device))


def checkpoint_activations(model: Any) -> None:
    """A bare value head has no layers to checkpoint."""
    if isinstance(model, TransformerDecoder):
        training.set_activation_checkpointing(model, {TransformerSelfAttentionLayer})
    elif hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
        model.train()  # transformers checkpoints only then. Dropout stays off in score


def shard(model: nn.Module, device: torch.device) -> nn.Module:
    """Spread ``model`` over the ranks, a layer at a time. Gradients are summed in fp32."""
    if ranks.count() == 1:
        return model
    mesh = init_device_mesh(device.type, (ranks.count(),))
    layers = next((x for x in model.modules() if isinstance(x, nn.ModuleList)), ())
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    return model


def _adapter_switch(model: Any) -> Callable[[], AbstractContextManager[None]] | None:
    if hasattr(model, "disable_adapter"):
        return model.disable_adapter
    return partial(peft.disable_adapter, model) if peft.get_adapter_params(model) else None


def _weights_of(checkpointer: dict[str, Any] | None) -> list[Any]:
    return [(checkpointer or {}).get(key) for key in ("checkpoint_dir", "checkpoint_files")]


def _add_peft_lora(model: Any, rank: int, alpha: float, names: list[str] | None) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    _require_layers(model, names)
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=names or "all-linear")
    with warnings.catch_warnings():  # torchtune needs an old torchao, and no layer here uses it
        warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
        return get_peft_model(model, config)


def _add_torchtune_lora(model: Any, rank: int, alpha: float, names: list[str] | None) -> nn.Module:
    _require_layers(model.layers, names)
    for path, old in list(model.layers.named_modules()):
        if type(old) is nn.Linear and (not names or path.rpartition(".")[2] in names):
            with training.set_default_dtype(old.weight.dtype), torch.device(old.weight.device):
                new = peft.LoRALinear(old.in_features, old.out_features, rank, alpha)
            new.weight, new.bias, new.use_bias = old.weight, old.bias, old.bias is not None
            model.layers.set_submodule(path, new)
    return model


def _require_layers(root: nn.Module, names: list[str] | None) -> None:
    linear = {
        path.rpartition(".")[2]
        for path, module in root.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
    }
    for name in set(names or ()) - linear:
        raise ValueError(f"lora.modules: {name} is not one of {', '.join(sorted(linear))}")
