"""Saves a trained torchtune model, in transformers' format if it was loaded from that."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torchtune.models.convert_weights import tune_to_hf
from torchtune.modules import peft
from torchtune.training import FullModelHFCheckpointer
from transformers import GenerationConfig

from rollout.internals.torch import name_without_checkpoint_wrappers


def has_transformers_config(policy: nn.Module, checkpointer: Any) -> bool:
    has_own = hasattr(policy, "transformers_config")
    return has_own or isinstance(checkpointer, FullModelHFCheckpointer)


def save(policy: Any, folder: Path, checkpointer: Any) -> str | None:
    """Returns the name that it was loaded from, if its tokenizer is to be taken from there."""
    if isinstance(checkpointer, FullModelHFCheckpointer):
        # It writes to its output_dir/epoch_N, and copies the config and the tokenizer there too.
        checkpointer.save_checkpoint({"model": _merged(policy)}, folder.name.removeprefix("epoch_"))
    elif config := copy.deepcopy(getattr(policy, "transformers_config", None)):
        sizes = config.num_attention_heads, config.num_key_value_heads, config.hidden_size
        _save_weights(tune_to_hf(_merged(policy), *sizes), folder)
        config.save_pretrained(folder)
        with suppress(OSError):  # the source has none
            GenerationConfig.from_pretrained(config.name_or_path).save_pretrained(folder)
        return config.name_or_path
    else:
        _save_weights(_merged(policy), folder)
    return None


def with_saved_weights(policy: nn.Module, folder: Path) -> Any:
    """A context in which ``policy`` is what torchtune's own format holds, with no description."""
    policy.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    return peft.disable_adapter(policy)


def _merged(policy: nn.Module) -> dict[str, Tensor]:
    """The weights with any adapters added. torchtune's own merge gives all of them one scale."""
    weights = {name: weight.cpu() for name, weight in policy.state_dict().items()}
    for path, layer in policy.named_modules():
        if not isinstance(layer, peft.LoRALinear | peft.DoRALinear):
            continue
        name, is_dora = name_without_checkpoint_wrappers(path), isinstance(layer, peft.DoRALinear)
        down, up = weights.pop(f"{name}.lora_a.weight"), weights.pop(f"{name}.lora_b.weight")
        scale = layer.scaling if is_dora else layer.alpha / layer.rank
        weight = weights[f"{name}.weight"] + scale * up @ down
        if is_dora:
            factors = weights.pop(f"{name}.magnitude") / weight.norm(dim=1)
            weight *= factors[:, None]
            if layer.bias is not None:  # its forward scales that too
                weights[f"{name}.bias"] = weights[f"{name}.bias"] * factors
        weights[f"{name}.weight"] = weight
    return weights


def _save_weights(weights: dict[str, Tensor], folder: Path) -> None:
    whole = {name: weight.contiguous() for name, weight in weights.items()}
    save_file(whole, folder / "model.safetensors", metadata={"format": "pt"})
