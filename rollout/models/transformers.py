"""The shadow of transformers' causal language models, with or without peft."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollout.errors import InputError, InputTypeError, OptionName, about_model
from rollout.internals import transformers as transformers_internals
from rollout.internals.torch import buffer_table
from rollout.models import structure
from rollout.models.attention import AttentionSpec
from rollout.models.copying import unwrap
from rollout.models.shadow import Shadow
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
_HARMLESS_ATTENTION_ARGUMENTS = {"dropout", "position_ids", "use_cache"}
_ATTENTION_IMPLEMENTATION = "rollout"
_TYPES_WITH_EXPERTS = ("mixtral", "qwen3_moe")

# Each family has its own copy of Llama's classes, so they are known by name.
_LIKE_LLAMA = ("Granite", "Llama", "Mistral", "Olmo2", "Qwen2", "Qwen3")
_GATED_MLPS = {f"{family}MLP" for family in _LIKE_LLAMA}
_ATTENTIONS = {f"{family}Attention" for family in _LIKE_LLAMA if family != "Olmo2"}
_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_RMS_NORMS = {f"{family}RMSNorm" for family in (*_LIKE_LLAMA, "Mixtral", "Phi3", "Qwen3Moe")}


class TransformersShadow(Shadow):
    def __init__(self, model: nn.Module, *, for_training: bool, scalar: bool) -> None:
        original = _supported_decoder(model, scalar)
        super().__init__(model, for_training=for_training, scalar=scalar)
        config, decoder = original.config, _supported_decoder(self.root, scalar)
        self.head = _head(decoder, scalar)
        table: Any = decoder.get_input_embeddings() if scalar else self.head
        self.vocab_size, self.hidden_size = table.weight.shape[0], table.weight.shape[-1]
        self.context, self.kv_width = _context(config), _kv_width(config)
        self.config = _private_config(config)
        self.config.rollout_attention = self.attention
        for module in decoder.modules():
            if type(vars(module).get("config")) is type(config):
                module.config = self.config
            buffers = buffer_table(module)
            for name, buffer in buffers.items():
                if "inv_freq" in name and buffer is not None:  # longrope overwrites it in place
                    buffers[name] = buffer.clone()
        if config.model_type in _TYPES_WITH_EXPERTS or _rotaries_that_read_positions(config):
            self.can_be_replayed = False
        if for_training:
            self._keep_checkpointing(layers_of(original))

    @property
    def final_norm(self) -> Any:
        return getattr(_supported_decoder(self.root, self.scalar).base_model, "norm", None)

    def describe(self, module: Any) -> structure.Description | None:
        if type(module) is Conv1D:
            return structure.TransposedLinear(module.weight.T, module.bias)
        if lora := _describe_lora(module):
            return lora
        return _describe_norm(module) or _describe_attention(module) or _describe_mlp(module)

    def describe_layer(self, layer: Any) -> structure.DecoderLayer | None:
        if not _is_one_of(layer, _LAYERS):
            return None
        attention, mlp = _describe_attention(layer.self_attn), _describe_mlp(layer.mlp)
        if attention is None or mlp is None:
            return None
        modules = [layer.input_layernorm, layer.post_attention_layernorm, *attention.head_norms]
        norms = [norm for norm in map(_describe_norm, modules) if norm is not None]
        if len(norms) < len(modules):
            return None
        return structure.DecoderLayer(
            spec=_attention_spec(layer.self_attn),
            attention_norm=norms[0],
            projections=attention.projections,
            head_norms=norms[2:],
            head_size=attention.head_size,
            mlp_norm=norms[1],
            mlp=mlp,
            positions_argument="position_embeddings",
            rotary_at=_as_split_rotary,
        )

    def prepare_to_compile(self) -> None:
        super().prepare_to_compile()
        if unsupported := _rotaries_that_read_positions(self.config):
            raise InputError(
                OptionName("compile"),
                f"=True: {self.name} has {unsupported.pop()} rotary embeddings, which read the "
                "positions on the host",
            )
        if self.config.model_type in _TYPES_WITH_EXPERTS:
            transformers_internals.keep_expert_routing_on_device(self.config)

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.root(input_ids=tokens, position_ids=positions, use_cache=False).logits

    def _keep_checkpointing(self, originals: nn.ModuleList) -> None:
        """transformers checkpoints only in train mode, which would also switch dropout on."""
        for original, layer in zip(originals, self.layers, strict=True):
            if original.training and getattr(original, "gradient_checkpointing", False):
                if "forward" not in vars(layer):
                    self.checkpointed_layers.add(layer)
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _attend(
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
    """The attention function that a shadow's config names."""
    unknown = [
        name
        for name, value in {"attention_mask": mask, **others}.items()
        if value is not None and value is not False and name not in _HARMLESS_ATTENTION_ARGUMENTS
    ]
    if unknown:
        problem = f"passes {', '.join(unknown)} to its attention, which is not supported"
        raise InputError(*about_model(f"{type(module).__name__} {problem}"))
    spec = AttentionSpec(module.layer_idx, scaling, sliding_window, softcap)
    return module.config.rollout_attention(spec, q, k, v), None


# With no mask function registered under this name, transformers builds no mask.
AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _attend)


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


def _describe_attention(attention: Any) -> structure.Attention | None:
    if not _is_one_of(attention, _ATTENTIONS):
        return None
    return structure.Attention(
        layer=attention.layer_idx,
        head_size=attention.head_dim,
        projections=[attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj],
        head_norms=[getattr(attention, x) for x in ("q_norm", "k_norm") if hasattr(attention, x)],
    )


def _attention_spec(attention: Any) -> AttentionSpec:
    """What the attention of one of ``_LAYERS`` passes to ``_attend``. Llama's has no window."""
    holder = attention.config if _is_one_of(attention, {"MistralAttention"}) else attention
    window = getattr(holder, "sliding_window", None)
    return AttentionSpec(attention.layer_idx, attention.scaling, window)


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


def _head(model: Any, scalar: bool) -> Any:
    if not scalar:
        return model.get_output_embeddings()
    children = dict(model.named_children())
    return children.get("score") or children.get("classifier")


def _supported_decoder(model: Any, scalar: bool) -> PreTrainedModel:
    """The model inside peft's wrappers, if it has any. One that we cannot run is refused."""
    name = type(model).__name__
    for peft_config in getattr(model, "peft_config", {}).values():
        is_alora = getattr(peft_config, "alora_invocation_tokens", None)
        method = "aLoRA" if is_alora else peft_config.peft_type.value
        if method not in PEFT_TYPES:
            problem = f"peft's {method} is not supported, only {', '.join(PEFT_TYPES)}"
            raise InputError(*about_model(problem))
    if hasattr(type(model), "get_base_model"):
        model = unwrap(model.get_base_model())
    if not isinstance(model, PreTrainedModel) or _head(model, scalar) is None:
        kind = "a sequence or token classifier" if scalar else "a causal language model"
        raise InputTypeError(*about_model(f"{name} is not {kind}"))
    config = model.config
    if config.model_type not in MODEL_TYPES:
        problem = (
            f"{name} (model type {config.model_type!r}) is not supported. The supported types are "
            f"{', '.join(MODEL_TYPES)}."
        )
        raise InputError(*about_model(problem))
    refused = [key for key in _REFUSED_SETTINGS if getattr(config, key, False)]
    if not getattr(config, "is_causal", True):
        refused.append("is_causal=False")
    if refused:
        raise InputError(*about_model(f"{name} with {refused[0]} is not supported"))
    return model


def _private_config(config: Any) -> Any:
    """A copy of the user's config, for a forward that calls our attention and gives only logits."""
    config = copy.deepcopy(config)
    transformers_internals.set_attention_implementation(config, _ATTENTION_IMPLEMENTATION)
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = config.output_router_logits = False
    config.pad_token_id = None  # GPT-2 would search the tokens for it, and warn
    return config


def _context(config: Any) -> int:
    """The longest sequence that a cache can serve exactly.

    Past its original length, longrope rotates every token as the longest sequence needs. Cached
    keys and the other sequences of a forward would then be wrong. Dynamic rotary embeddings do the
    same past ``max_position_embeddings``.
    """
    limits = [
        rope["original_max_position_embeddings"]
        for rope in _rotary_settings(config)
        if rope.get("rope_type") == "longrope"
    ]
    return min([config.max_position_embeddings, *limits])


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """The model's rotary settings, and those of each kind of layer if it has such."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _rotaries_that_read_positions(config: Any) -> set[str]:
    """The model's kinds of rotary embeddings that read the highest position on the host."""
    return {"dynamic", "longrope"} & {rope.get("rope_type") for rope in _rotary_settings(config)}


def _kv_width(config: Any) -> int:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (getattr(config, "num_key_value_heads", None) or heads) * head_size
