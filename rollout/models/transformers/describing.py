"""Which of transformers' and peft's modules we know well enough to tune."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollout.models import structure
from rollout.models.attention import AttentionSpec

# Each family has its own copy of Llama's classes, so they are known by name.
_LIKE_LLAMA = ("Granite", "Llama", "Mistral", "Olmo2", "Qwen2", "Qwen3")
_GATED_MLPS = {f"{family}MLP" for family in _LIKE_LLAMA}
_ATTENTIONS = {f"{family}Attention" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_RMS_NORMS = {f"{family}RMSNorm" for family in (*_LIKE_LLAMA, "Mixtral", "Phi3", "Qwen3Moe")}


def describe_per_token(module: Any) -> structure.Description | None:
    """What a module computes that treats each token alone, if it is of a kind that we know."""
    if type(module) is Conv1D:
        return structure.TransposedLinear(module.weight.T, module.bias)
    return _describe_lora(module) or _describe_norm(module) or _describe_mlp(module)


def describe_layer(layer: Any) -> structure.DecoderLayer | None:
    if not _is_one_of(layer, _LAYERS):
        return None
    attention, mlp = layer.self_attn, _describe_mlp(layer.mlp)
    if mlp is None or not _is_one_of(attention, _ATTENTIONS):
        return None
    modules = [layer.input_layernorm, layer.post_attention_layernorm]
    modules += [getattr(attention, x) for x in ("q_norm", "k_norm") if hasattr(attention, x)]
    norms = [norm for norm in map(_describe_norm, modules) if norm is not None]
    if len(norms) < len(modules):
        return None
    holder = attention.config if _is_one_of(attention, {"MistralAttention"}) else attention
    window = getattr(holder, "sliding_window", None)  # Llama's has none
    return structure.DecoderLayer(
        spec=AttentionSpec(attention.layer_idx, attention.scaling, window),
        attention_norm=norms[0],
        projections=[attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj],
        head_norms=norms[2:],
        head_size=attention.head_dim,
        mlp_norm=norms[1],
        mlp=mlp,
        positions_argument="position_embeddings",
        rotary_at=_as_split_rotary,
    )


def _is_one_of(module: nn.Module, class_names: set[str]) -> bool:
    kind = type(module)
    return kind.__name__ in class_names and kind.__module__.startswith("transformers.")


def _describe_norm(norm: Any) -> structure.RMSNorm | None:
    if _is_one_of(norm, _RMS_NORMS):
        return structure.RMSNorm(norm.weight, norm.variance_epsilon)
    return None


def _describe_mlp(mlp: Any) -> structure.SwiGLU | None:
    if _is_one_of(mlp, _GATED_MLPS) and _is_one_of(mlp.act_fn, {"SiLUActivation"}):
        return structure.SwiGLU(mlp.act_fn, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    return None


def _describe_lora(layer: Any) -> structure.LoRA | None:
    """peft's LoRA on a linear layer, with one active adapter that is no variant such as DoRA."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if type(layer.base_layer) is not nn.Linear or len(names) != 1 or names[0] in layer.lora_variant:
        return None
    if layer.merged and layer.disable_adapters:  # its forward would unmerge it
        return None
    return structure.LoRA(
        weight=layer.base_layer.weight,
        bias=layer.base_layer.bias,
        down=layer.lora_A[names[0]],
        up=layer.lora_B[names[0]],
        scale=layer.scaling[names[0]],
        magnitude=None,
        is_enabled=not (layer.merged or layer.disable_adapters),
    )


def _as_split_rotary(position_embeddings: tuple[Tensor, Tensor]) -> structure.SplitRotary:
    cos, sin = position_embeddings  # [1, t, d]
    return structure.SplitRotary(cos[0], sin[0])
