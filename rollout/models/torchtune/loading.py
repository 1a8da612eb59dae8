"""Gives a torchtune model its weights: a checkpointer's, or those of a transformers Llama."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchtune.models.convert_weights import hf_to_tune
from torchtune.models.llama3_2 import llama3_2
from torchtune.modules import peft

from rollout.models.stages import LayerChoice, LayerPlaceholder

# torchtune's Llama 3 rotary embedding has these built in.
_LLAMA3_ROPE = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


def load_weights(model: nn.Module, checkpointer: Any, *, new_head: bool) -> None:
    """With ``new_head``, the checkpoint may be a language model's, whose head is left out."""
    weights = checkpointer.load_checkpoint()["model"]
    for layer in model.modules():
        if isinstance(layer, peft.LoRALinear | peft.DoRALinear) and layer.lora_a.weight.is_meta:
            for part in (layer.lora_a, layer.lora_b):
                part.to_empty(device="cpu")
            layer.initialize_parameters()
    adapters = {  # a base model's checkpoint has none, so they keep their first values
        name: torch.zeros_like(weight, device="cpu") if weight.is_meta else weight
        for name, weight in peft.get_adapter_params(model).items()
    }
    other_stages = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, LayerPlaceholder)
    )
    weights = {name: x for name, x in weights.items() if not name.startswith(other_stages)}
    head = dict(model.named_parameters()).get("output.weight")
    if new_head and head is not None and len(weights.get("output.weight", ())) != len(head):
        weights["output.weight"] = torch.zeros_like(head)
    model.load_state_dict(adapters | weights, assign=any(x.is_meta for x in model.parameters()))
    for name, module in model.named_modules():
        if isinstance(module, peft.DoRALinear) and f"{name}.magnitude" not in weights:
            module.initialize_dora_magnitude()


def from_llama(config: Any, load: Callable[[], Any], stage: LayerChoice | None) -> nn.Module:
    """The model that ``load`` gives, which has this ``config`` and this stage's layers."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    rope = config.rope_parameters
    with torch.device("meta"):
        model = llama3_2(
            vocab_size=config.vocab_size,
            num_layers=config.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            embed_dim=config.hidden_size,
            max_seq_len=config.max_position_embeddings,
            intermediate_dim=config.intermediate_size,
            norm_eps=config.rms_norm_eps,
            rope_base=rope["rope_theta"],
            scale_factor=rope.get("factor", 1),
            tie_word_embeddings=config.tie_word_embeddings,
        )
    rotaries = {layer.attn.pos_embeddings for layer in model.layers}
    if stage is not None:
        stage.cut_layers(model)
    source = load()
    weights = source.state_dict()
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    model.load_state_dict(hf_to_tune(weights, heads, kv_heads, config.hidden_size), assign=True)
    for rotary in rotaries:
        rotary.rope_init()
    model.transformers_config = config  # so that a trained policy can be saved in that format
    model.generation_config = source.generation_config  # which has its end ids
    return model.eval()


def is_plain_llama(config: Any) -> bool:
    if config.model_type != "llama":
        return False
    rope = config.rope_parameters
    return (
        (
            rope["rope_type"] == "default"
            or (rope["rope_type"] == "llama3" and _LLAMA3_ROPE.items() <= rope.items())
        )
        and config.hidden_act == "silu"
        and not (config.attention_bias or config.mlp_bias)
        and config.head_dim * config.num_attention_heads == config.hidden_size
    )
