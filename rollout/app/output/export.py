"""The trained policy, in the format that transformers' ``from_pretrained`` reads."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torchtune import training
from torchtune.models.convert_weights import tune_to_hf
from torchtune.modules import TransformerDecoder, peft
from transformers import GenerationConfig

from rollout import hub
from rollout.distributed.fsdp import Sharding
from rollout.distributed.groups import Group
from rollout.models.copying import copy_tree
from rollout.train import atomic

# torchtune's checkpointer writes to output_dir/epoch_N, and a real N may hold the user's results.
_DRAFT_EPOCH = "draft"


def has_transformers_config(policy: nn.Module, checkpointer: Any) -> bool:
    """A torchtune model does not know its transformers config, unless it was loaded from one."""
    return (
        not isinstance(policy, TransformerDecoder)
        or isinstance(checkpointer, training.FullModelHFCheckpointer)
        or hasattr(policy, "transformers_config")
    )


def export(policy: nn.Module, tokenizer: Any, checkpointer: Any, path: Path, group: Group) -> None:
    """Write the policy to ``path``. Every rank must call this, and the first one writes.

    Adapters are merged into ``policy``, which cannot be trained afterwards.
    """
    whole: nn.Module | None = policy
    if (sharding := Sharding(policy)).is_sharded:
        whole = sharding.gather_to_cpu(copy_tree(policy, for_training=False), keep=group.is_first)
    if group.is_first:
        _write(whole, tokenizer, checkpointer, path)


def _write(policy: Any, tokenizer: Any, checkpointer: Any, path: Path) -> None:
    if hasattr(policy, "merge_and_unload") or peft.get_adapter_params(policy):
        policy.to("cpu", torch.float32)  # in bf16, the sum would round most of an adapter away
    with atomic.folder(path, path.with_name(f"epoch_{_DRAFT_EPOCH}")) as draft:
        source = None  # the name that the policy was loaded from
        if not isinstance(policy, TransformerDecoder):
            if hasattr(policy, "merge_and_unload"):
                policy.save_pretrained(draft / "adapter", save_embedding_layers=False)
                policy = policy.merge_and_unload()
            policy.save_pretrained(draft)
            source = policy.name_or_path
        elif isinstance(checkpointer, training.FullModelHFCheckpointer):
            # This also copies the config and the tokenizer that lie beside the first weights.
            checkpointer.save_checkpoint({training.MODEL_KEY: _merged(policy)}, _DRAFT_EPOCH)
        elif config := copy.deepcopy(getattr(policy, "transformers_config", None)):
            sizes = config.num_attention_heads, config.num_key_value_heads, config.hidden_size
            _save_weights(tune_to_hf(_merged(policy), *sizes), draft)
            config.save_pretrained(draft)
            source = config.name_or_path
            with suppress(OSError):  # the source has none
                GenerationConfig.from_pretrained(source).save_pretrained(draft)
        else:
            _save_weights(_merged(policy), draft)
        _record_dtype(draft / "config.json", policy)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(draft)
        elif source:  # torchtune's tokenizers cannot save themselves
            hub.tokenizer(source).save_pretrained(draft)


def _merged(policy: nn.Module) -> dict[str, Tensor]:
    """A torchtune model's weights, with any adapters added to them."""
    weights = {name: weight.cpu() for name, weight in policy.state_dict().items()}
    for layer in policy.modules():
        if isinstance(layer, peft.LoRALinear | peft.DoRALinear):
            is_dora = isinstance(layer, peft.DoRALinear)
            scale = layer.scaling if is_dora else layer.alpha / layer.rank
            return peft.get_merged_lora_ckpt(weights, rank=1, alpha=scale)
    return weights


def _save_weights(weights: dict[str, Tensor], folder: Path) -> None:
    whole = {name: weight.contiguous() for name, weight in weights.items()}
    save_file(whole, folder / "model.safetensors", metadata={"format": "pt"})


def _record_dtype(path: Path, policy: nn.Module) -> None:
    """transformers loads in the config's dtype. A source's bf16 would round fp32 training away."""
    if path.exists():
        config = json.loads(path.read_bytes())
        dtype = str(next(policy.parameters()).dtype).removeprefix("torch.")
        config["dtype"] = dtype
        if "torch_dtype" in config:
            config["torch_dtype"] = dtype
        path.unlink()  # a copy keeps its source's permissions
        path.write_text(json.dumps(config, indent=2))
