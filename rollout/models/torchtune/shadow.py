"""The shadow of torchtune's ``TransformerDecoder``."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchtune.models.llama3_1 import Llama3ScaledRoPE
from torchtune.models.qwen2 import Qwen2RotaryPositionalEmbeddings
from torchtune.modules import (
    FeedForward,
    MultiHeadAttention,
    RMSNorm,
    RotaryPositionalEmbeddings,
    TiedLinear,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)
from torchtune.modules.peft import DoRALinear, LoRALinear

from rollout.errors import ModelError, ModelTypeError
from rollout.internals.torch import inside_checkpoint_wrapper
from rollout.internals.torchtune import Gemma2Attention, replace_attention_call
from rollout.models import structure
from rollout.models.attention import AttentionHandler, AttentionSpec
from rollout.models.copying import is_plain
from rollout.models.shadow import Shadow

_INTERLEAVED_ROTARIES = (RotaryPositionalEmbeddings, Llama3ScaledRoPE)
_KNOWN_ROTARIES = (*_INTERLEAVED_ROTARIES, Qwen2RotaryPositionalEmbeddings)


class TorchtuneShadow(Shadow):
    def __init__(self, model: nn.Module, *, for_training: bool, scalar: bool) -> None:
        if not isinstance(model, TransformerDecoder):
            raise ModelTypeError(
                f"{type(model).__name__} is not supported. Of torchtune's models, pass a "
                "TransformerDecoder."
            )
        super().__init__(model, for_training=for_training, scalar=scalar)
        decoder: Any = self.root
        self.context, self._original_head = decoder.max_seq_len, decoder.output
        self.vocab_size, self.hidden_size = decoder.tok_embeddings.weight.shape
        self.head = _head_as_module(decoder.output)
        del decoder.output
        decoder.output = self.head
        decoder.max_seq_len = sys.maxsize  # it would limit all of a forward's tokens together
        decoder.num_output_chunks, decoder.output_hidden_states = 0, []
        decoder.caches_are_enabled = lambda: False
        self._specs: dict[nn.Module, AttentionSpec] = {}  # by attention module
        for index in self.own_layers:
            self._take_over_attention(index, inside_checkpoint_wrapper(self.layers[index]))

    @property
    def final_norm(self) -> Any:
        return self.root.norm

    def follow_gathered_weights(self) -> None:
        if isinstance(self.head, nn.Linear) and _is_plain_tied_head(self._original_head):
            self.head.weight = self._original_head.tied_module.weight

    def describe(self, module: Any) -> structure.Description | None:
        if type(module) in (LoRALinear, DoRALinear):
            return _describe_lora(module)
        if type(module) in _INTERLEAVED_ROTARIES and hasattr(module, "cache"):
            return structure.InterleavedRotary(module.cache)
        return _describe_norm(module) or _describe_mlp(module)

    def describe_layer(self, layer: Any) -> structure.DecoderLayer | None:
        if type(layer) is not TransformerSelfAttentionLayer or layer.attn not in self._specs:
            return None
        attention, mlp = layer.attn, _describe_mlp(layer.mlp)
        attention_norm, mlp_norm = _describe_norm(layer.sa_norm), _describe_norm(layer.mlp_norm)
        is_unscaled = type(layer.sa_scale) is type(layer.mlp_scale) is nn.Identity
        if not (mlp and attention_norm and mlp_norm and is_unscaled and _is_like_llamas(attention)):
            return None
        projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.output_proj]
        return structure.DecoderLayer(
            spec=self._specs[attention],
            attention_norm=attention_norm,
            projections=projections,
            head_norms=(),
            head_size=attention.head_dim,
            mlp_norm=mlp_norm,
            mlp=mlp,
            positions_argument="input_pos",
            rotary_at=_RotaryLookup(attention.pos_embeddings),
        )

    def _run(self, tokens: Tensor, positions: Tensor, **arguments: Any) -> Tensor:
        return self.root(tokens, input_pos=positions)

    def _take_over_attention(self, index: int, layer: Any) -> None:
        if not isinstance(layer, TransformerSelfAttentionLayer):
            raise ModelError(f"layer {index}, a {type(layer).__name__}, is not supported")
        attention = inside_checkpoint_wrapper(layer.attn)
        if type(attention) is Gemma2Attention:
            window, softcap = attention.sliding_window_size, attention.softcapping
            spec = AttentionSpec(index, attention.scaling, window, softcap)
            # It has the attributes of MultiHeadAttention, and differs only in what the spec says.
            attention.__class__ = MultiHeadAttention
        elif type(attention) is MultiHeadAttention and attention.is_causal:
            spec = AttentionSpec(index, attention.head_dim**-0.5)
        else:
            raise ModelError(
                f"the {type(attention).__name__} of layer {index} is not supported. Only causal "
                "MultiHeadAttention and Gemma2Attention are."
            )
        self._specs[attention] = spec
        self.kv_width = attention.num_kv_heads * attention.head_dim
        rotary_length = getattr(attention.pos_embeddings, "max_seq_len", self.context)
        self.context = min(self.context, rotary_length)
        attention.kv_cache, attention.cache_enabled = None, False
        replace_attention_call(attention, partial(_attend, self.attention, spec))


@dataclass(frozen=True)
class _RotaryLookup:
    """Reads the entries of a rotary module's table at ``positions [1, t]``."""

    module: Any

    def __call__(self, positions: Tensor) -> structure.Rotary:
        entries = self.module.cache[positions[0]]
        if type(self.module) in _INTERLEAVED_ROTARIES:
            return structure.InterleavedRotary(entries)
        return structure.SplitRotary(*entries.chunk(2, -1))


def _attend(handler: AttentionHandler, spec: AttentionSpec, *qkv: Tensor, **_: Any) -> Tensor:
    return handler(spec, *qkv).transpose(1, 2)


def _head_as_module(output: Any) -> nn.Module:
    """The decoder's output layer as a module. With tied weights, it is a plain callable."""
    if isinstance(output, nn.Module):
        return output
    head: nn.Module
    if _is_plain_tied_head(output):
        weight = output.tied_module.weight
        head = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        head.weight = weight
    else:
        head = nn.Identity()
        head.forward = output  # type: ignore[method-assign]
    return head


def _is_plain_tied_head(output: Any) -> bool:
    return type(output) is TiedLinear and is_plain(output.linear)


def _is_like_llamas(attention: Any) -> bool:
    return (
        type(attention) is MultiHeadAttention
        and attention.q_norm is None
        and attention.k_norm is None
        and type(attention.pos_embeddings) in _KNOWN_ROTARIES
        and attention.pos_embeddings.dim == attention.head_dim
    )


def _describe_norm(norm: Any) -> structure.RMSNorm | None:
    return structure.RMSNorm(norm.scale, norm.eps) if type(norm) is RMSNorm else None


def _describe_mlp(mlp: Any) -> structure.SwiGLU | None:
    if type(mlp) is FeedForward and type(mlp.activation) is nn.SiLU and mlp.w3 is not None:
        return structure.SwiGLU(silu=mlp.activation, gate=mlp.w1, up=mlp.w3, down=mlp.w2)
    return None


def _describe_lora(layer: Any) -> structure.LoRA:
    is_dora = type(layer) is DoRALinear
    return structure.LoRA(
        weight=layer.weight,
        bias=layer.bias,
        down=layer.lora_a,
        up=layer.lora_b,
        scale=layer.scaling if is_dora else layer.alpha / layer.rank,
        magnitude=layer.magnitude if is_dora else None,
        is_enabled=not layer.disabled,
    )
