"""torchtune's ``TransformerDecoder``."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torchtune.models.gemma2._attention import Gemma2Attention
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

from rollout.kernels.cpu.modules import tune_rms_norm, tune_swiglu
from rollout.kernels.cpu.tuning import Tuner, has_plain_weight
from rollout.kernels.reference.attention import AttentionSpec
from rollout.models.attention import Router
from rollout.models.shadow import Adapter
from rollout.models.copying import is_plain

_PAIRED_ROTARIES = (RotaryPositionalEmbeddings, Llama3ScaledRoPE)
_ROTARIES = (*_PAIRED_ROTARIES, Qwen2RotaryPositionalEmbeddings)


class TorchtuneAdapter(Adapter):
    def __init__(self, model: nn.Module, *, training: bool, scalar: bool) -> None:
        if not isinstance(model, TransformerDecoder):
            raise TypeError(
                f"model: {type(model).__name__} is not supported. Of torchtune's models, pass a "
                "TransformerDecoder."
            )
        super().__init__(model, training=training, scalar=scalar)
        decoder: Any = self.root
        self.context, self._output = decoder.max_seq_len, decoder.output
        self.vocab_size, self.hidden_size = decoder.tok_embeddings.weight.shape
        self.head = _as_module(decoder.output)
        del decoder.output
        decoder.output = self.head
        decoder.max_seq_len = sys.maxsize  # it would limit all of a batch's tokens together
        decoder.num_output_chunks, decoder.output_hidden_states = 0, []
        decoder.caches_are_enabled = lambda: False
        for index in self.held:
            layer = self.layers[index]
            self._route(index, getattr(layer, "_checkpoint_wrapped_module", layer))

    def _tune_layers(self) -> None:
        from rollout.kernels.cpu.decoder_layer import turn_halves, turn_pairs
        from rollout.kernels.cpu.layers import LayerTuner, Parts, Turner

        @cache  # the layers share one rotary module
        def turner(rotary: Any) -> Turner:
            if type(rotary) is Qwen2RotaryPositionalEmbeddings:
                return lambda positions: turn_halves(*rotary.cache[positions[0]].chunk(2, -1))
            return lambda positions: turn_pairs(rotary.cache[positions[0]])

        tuner = LayerTuner(self.tuner, self.router, "input_pos")
        layer: Any
        for index, layer in enumerate(self.layers):
            if _is_like_llama(layer):
                attn, mlp = layer.attn, layer.mlp
                norms = [(norm.scale, norm.eps) for norm in (layer.sa_norm, layer.mlp_norm)]
                linears = [attn.q_proj, attn.k_proj, attn.v_proj, attn.output_proj]
                linears += [mlp.w1, mlp.w3, mlp.w2]
                parts = Parts(norms, linears, attn.head_dim, turner(attn.pos_embeddings))
                tuner.tune(layer, index, parts)

    def _tune_blocks(self, pack: bool) -> None:
        module: Any
        if self.tuner.training and isinstance(self.head, nn.Linear) and _is_tied(self._output):
            self.head.weight = self._output.tied_module.weight  # FSDP2 has now gathered it
        for module in self.root.modules():
            if type(module) in (LoRALinear, DoRALinear) and has_plain_weight(module):
                self.tuner.replace(module, _tuned_lora(module, self.tuner, pack))
            elif _is_plain_rotary(module, _PAIRED_ROTARIES):
                self.tuner.replace(module, partial(_rotate, module))
            elif type(module) is RMSNorm:
                tune_rms_norm(self.tuner, module, module.scale, module.eps)
            elif _is_swiglu(module):
                tune_swiglu(self.tuner, module, module.activation, module.w1, module.w3, module.w2)

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.root(tokens, input_pos=positions)

    def _route(self, index: int, layer: Any) -> None:
        if not isinstance(layer, TransformerSelfAttentionLayer):
            raise ValueError(f"model: layer {index}, a {type(layer).__name__}, is not supported")
        attn = getattr(layer.attn, "_checkpoint_wrapped_module", layer.attn)
        if type(attn) is Gemma2Attention:
            spec = AttentionSpec(index, attn.scaling, attn.sliding_window_size, attn.softcapping)
            # It has the attributes of MultiHeadAttention, and differs only in that spec.
            attn.__class__ = MultiHeadAttention
        elif type(attn) is MultiHeadAttention and attn.is_causal:
            spec = AttentionSpec(index, attn.head_dim**-0.5)
        else:
            raise ValueError(
                f"model: the {type(attn).__name__} of layer {index} is not supported. Only causal "
                "MultiHeadAttention and Gemma2Attention are."
            )
        self.kv_width = attn.num_kv_heads * attn.head_dim
        self.context = min(self.context, getattr(attn.pos_embeddings, "max_seq_len", self.context))
        attn.kv_cache, attn.cache_enabled = None, False
        attn.num_kv_heads = attn.num_heads  # so that forward does not expand keys and values
        attn._attention_call = partial(_attention, self.router, spec)


def _attention(router: Router, spec: AttentionSpec, *qkv: Tensor, **_: Any) -> Tensor:
    return router(spec, *qkv).transpose(1, 2)


def _as_module(output: Any) -> nn.Module:
    """The decoder's output layer, which for tied weights is a plain callable."""
    if isinstance(output, nn.Module):
        return output
    head: nn.Module
    if _is_tied(output):
        weight = output.tied_module.weight
        head = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        head.weight = weight
    else:
        head = nn.Identity()
        head.forward = output  # type: ignore[method-assign]
    return head


def _is_tied(output: Any) -> bool:
    return type(output) is TiedLinear and is_plain(output.linear)


def _is_like_llama(layer: Any) -> bool:
    return (
        type(layer) is TransformerSelfAttentionLayer
        and type(layer.sa_norm) is type(layer.mlp_norm) is RMSNorm
        and type(layer.sa_scale) is type(layer.mlp_scale) is nn.Identity
        and _is_swiglu(layer.mlp)
        and type(attn := layer.attn) is MultiHeadAttention
        and attn.q_norm is attn.k_norm is None
        and _is_plain_rotary(attn.pos_embeddings, _ROTARIES)
        and attn.pos_embeddings.dim == attn.head_dim
    )


def _is_swiglu(mlp: Any) -> bool:
    return type(mlp) is FeedForward and type(mlp.activation) is nn.SiLU and mlp.w3 is not None


def _is_plain_rotary(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    table = module._buffers.get("cache") if type(module) in kinds and is_plain(module) else None
    return table is not None and table.is_cpu and table.dtype == torch.float32


def _rotate(rotary: Any, x: Tensor, *, input_pos: Tensor) -> Tensor:
    """``x [1, t, h, d]``. The table's (cos, sin) pairs make this one complex product, not eight."""
    turns = torch.view_as_complex(rotary.cache[input_pos])[:, :, None]  # [1, t, 1, d / 2]
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def _tuned_lora(layer: Any, tuner: Tuner, pack: bool) -> Callable[[Tensor], Tensor]:
    """LoRA and DoRA call ``F.linear`` themselves, and DoRA measures its weight at every step."""
    base = tuner.linear(layer.weight, layer.bias, pack=pack)
    if layer.disabled:
        return base
    down, up = layer.lora_a, layer.lora_b
    scale = layer.scaling if type(layer) is DoRALinear else layer.alpha / layer.rank

    def lora(x: Tensor) -> Tensor:
        return base(x) + scale * up(down(x))

    if type(layer) is LoRALinear:
        return lora
    norm = torch.linalg.norm(layer.weight + scale * (up.weight @ down.weight), dim=1)
    gain = layer.magnitude.float() / norm.float().detach()  # as DoRA has it
    return lambda x: (lora(x) * gain).to(x.dtype)
