"""transformers' causal language models, with or without peft."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollout.kernels.cpu.modules import (
    head_norms,
    suits_kernels,
    tune_attention,
    tune_rms_norm,
    tune_swiglu,
)
from rollout.kernels.cpu.tuning import has_plain_weight
from rollout.kernels.reference.attention import AttentionSpec
from rollout.models.shadow import Adapter
from rollout.models.copying import unwrap
from rollout.models.stages import layers_of

# Each of these is tested against its own forward. Nothing on a model tells whether another would
# work: some keep their window in the mask alone, and some mix tokens outside attention.
MODEL_TYPES = (
    "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gptj", "granite",
    "llama", "mistral", "mixtral", "olmo2", "opt", "phi3", "qwen2", "qwen3", "qwen3_moe",
    "stablelm",
)  # fmt: skip
# Methods that change each token's linear layers, and never the sequence.
PEFT_TYPES = ("IA3", "LOHA", "LOKR", "LORA")
_REFUSED_SETTINGS = ("alibi", "add_cross_attention", "use_bidirectional_attention")
_IGNORED_ARGUMENTS = {"dropout", "position_ids", "use_cache"}
_IMPLEMENTATION = "rollout"
_WITH_EXPERTS = ("mixtral", "qwen3_moe")
# Each family has its own copy of these blocks.
_LIKE_LLAMA = ("Granite", "Llama", "Mistral", "Olmo2", "Qwen2", "Qwen3")
_GATED_MLPS = {f"{family}MLP" for family in _LIKE_LLAMA}
_ATTENTIONS = {f"{family}Attention" for family in _LIKE_LLAMA if family != "Olmo2"}
_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_RMS_NORMS = {f"{family}RMSNorm" for family in (*_LIKE_LLAMA, "Mixtral", "Phi3", "Qwen3Moe")}


class TransformersAdapter(Adapter):
    def __init__(self, model: nn.Module, *, training: bool, scalar: bool) -> None:
        user = _decoder(model, scalar)
        super().__init__(model, training=training, scalar=scalar)
        config, root = user.config, _decoder(self.root, scalar)
        self.head = _head(root, scalar)
        table: Any = root.get_input_embeddings() if scalar else self.head
        self.vocab_size, self.hidden_size = table.weight.shape[0], table.weight.shape[-1]
        self.context = _context(config)
        self.kv_width = _kv_width(config)
        private = self.config = _private_config(config)
        private.rollout_router = self.router
        for module in root.modules():
            if type(vars(module).get("config")) is type(config):
                module.config = private
            for name, buffer in module._buffers.items():
                if "inv_freq" in name and buffer is not None:  # longrope overwrites it
                    module._buffers[name] = buffer.clone()
        # transformers checkpoints only in train mode, which would also turn dropout on.
        for theirs, ours in zip(layers_of(user), self.layers, strict=True) if training else ():
            if theirs.training and getattr(theirs, "gradient_checkpointing", False):
                ours.forward = partial(checkpoint, ours.forward, use_reentrant=False)

    def _tune_layers(self) -> None:
        from rollout.kernels.cpu.decoder_layer import turn_halves
        from rollout.kernels.cpu.layers import LayerTuner, Parts

        def turner(tables: tuple[Tensor, Tensor]) -> Any:
            cos, sin = tables
            fits = suits_kernels(cos) and cos.shape[-1] == _head_size(self.config)
            return turn_halves(cos[0], sin[0]) if fits else None

        tuner = LayerTuner(self.tuner, self.router, "position_embeddings")
        layer: Any
        for index, layer in enumerate(self.layers):
            if _is_a(layer, _LAYERS) and _is_a(layer.self_attn, _ATTENTIONS):
                attn, mlp = layer.self_attn, layer.mlp
                norms = [layer.input_layernorm, layer.post_attention_layernorm, *head_norms(attn)]
                if _is_swiglu(mlp) and all(_is_a(norm, _RMS_NORMS) for norm in norms):
                    linears = [attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj]
                    linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
                    scales = [(norm.weight, norm.variance_epsilon) for norm in norms]
                    tuner.tune(layer, index, Parts(scales, linears, attn.head_dim, turner))

    def _tune_blocks(self, pack: bool) -> None:
        module: Any
        for module in self.root.modules():
            if (pack or self.tuner.training) and type(module) is Conv1D:
                if has_plain_weight(module):
                    forward = self.tuner.linear(module.weight.T, module.bias, pack=pack)
                    self.tuner.replace(module, forward)
            elif _is_a(module, _RMS_NORMS):
                tune_rms_norm(self.tuner, module, module.weight, module.variance_epsilon)
            elif _is_a(module, _ATTENTIONS):
                tune_attention(self.tuner, module, self.router)
            elif _is_swiglu(module):
                layers = module.gate_proj, module.up_proj, module.down_proj
                tune_swiglu(self.tuner, module, module.act_fn, *layers)

    def prepare_to_compile(self) -> None:
        super().prepare_to_compile()
        kinds = {rope.get("rope_type") for rope in _ropes(self.config)}
        for kind in kinds & {"dynamic", "longrope"}:
            raise ValueError(
                f"compile=True: {self.name} has {kind} rotary embeddings, which read the positions "
                "on the host"
            )
        if self.config.model_type in _WITH_EXPERTS:  # the others route tokens on the host
            self.config._experts_implementation = "batched_mm"

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.root(input_ids=tokens, position_ids=positions, use_cache=False).logits


def _is_a(module: nn.Module, names: set[str]) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.")


def _is_swiglu(mlp: Any) -> bool:
    return _is_a(mlp, _GATED_MLPS) and _is_a(mlp.act_fn, {"SiLUActivation"})


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [
        name
        for name, value in {"attention_mask": mask, **others}.items()
        if value is not None and value is not False and name not in _IGNORED_ARGUMENTS
    ]
    if unknown:
        raise ValueError(
            f"model: {type(module).__name__} passes {', '.join(unknown)} to its attention, which "
            "is not supported"
        )
    spec = AttentionSpec(module.layer_idx, scaling, sliding_window, softcap)
    return module.config.rollout_router(spec, q, k, v), None


# With no mask function registered under this name, transformers builds no mask.
AttentionInterface.register(_IMPLEMENTATION, _attention)


def _head(model: Any, scalar: bool) -> Any:
    if not scalar:
        return model.get_output_embeddings()
    return model._modules.get("score") or model._modules.get("classifier")


def _decoder(model: Any, scalar: bool) -> PreTrainedModel:
    """The model itself, inside peft's wrappers if it has them."""
    name = type(model).__name__
    for config in getattr(model, "peft_config", {}).values():
        kind = config.peft_type.value
        if getattr(config, "alora_invocation_tokens", None):
            kind = "aLoRA"
        if kind not in PEFT_TYPES:
            raise ValueError(f"model: peft's {kind} is not supported, only {', '.join(PEFT_TYPES)}")
    if hasattr(type(model), "get_base_model"):
        model = unwrap(model.get_base_model())
    if not isinstance(model, PreTrainedModel) or _head(model, scalar) is None:
        kind = "a sequence or token classifier" if scalar else "a causal language model"
        raise TypeError(f"model: {name} is not {kind}")
    config = model.config
    if config.model_type not in MODEL_TYPES:
        raise ValueError(
            f"model: {name} (model type {config.model_type!r}) is not supported. The supported "
            f"types are {', '.join(MODEL_TYPES)}."
        )
    refused = [key for key in _REFUSED_SETTINGS if getattr(config, key, False)]
    if not getattr(config, "is_causal", True):
        refused.append("is_causal=False")
    if refused:
        raise ValueError(f"model: {name} with {refused[0]} is not supported")
    return model


def _private_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation = _IMPLEMENTATION
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = config.output_router_logits = False
    config.pad_token_id = None  # GPT-2 would search the tokens for it, and warn
    return config


def _context(config: Any) -> int:
    """Past its original length, longrope turns every token by what the longest sequence needs.

    Cached keys and packed neighbours would then be wrong. Dynamic rotary embeddings do the same
    past ``max_position_embeddings``.
    """
    limits = [
        k["original_max_position_embeddings"]
        for k in _ropes(config)
        if k.get("rope_type") == "longrope"
    ]
    return min([config.max_position_embeddings, *limits])


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The rotary settings, which may be one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _kv_width(config: Any) -> int:
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return heads * _head_size(config)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
