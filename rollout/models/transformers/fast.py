"""The fast path: the model's own forward on many sequences end to end, with our attention."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from rollout.errors import InputError, ModelError, OptionName
from rollout.internals import transformers as transformers_internals
from rollout.models import routing, structure
from rollout.models.attention import AttentionHandler, AttentionSpec, Mixer
from rollout.models.transformers import describing
from rollout.models.transformers.base import TransformersShadow, rotaries_that_read_positions
from rollout.models.transformers.mixers import StateMixer, find_mixers, state_bytes
from rollout.models.transformers.towers import tower_modules

_ATTENTION_IMPLEMENTATION = "rollout"
_HARMLESS_ATTENTION_ARGUMENTS = {
    "dropout", "is_causal", "logits_to_keep", "output_router_logits", "position_ids", "return_dict",
    "use_cache",
}  # fmt: skip


@dataclass(frozen=True)
class FastPlan:
    """What a check has found out about a model whose type is not listed."""

    windows: Mapping[int, int | None]  # of each layer that attends, as its mask has it
    kv_width: int  # the mean over all layers


class FastShadow(TransformersShadow):
    """A shadow whose attention layers call ours.

    Args:
        plan: What the checks found. It is ``None`` for a listed type, in which each layer attends
            or mixes once, and passes its own window to the attention function.
    """

    def __init__(
        self, model: nn.Module, plan: FastPlan | None, *, for_training: bool, scalar: bool
    ) -> None:
        super().__init__(model, for_training=for_training, scalar=scalar)
        self._plan = plan
        of_towers = [vars(module).get("config") for module in tower_modules(self.decoder)]
        own = [x for x in of_towers if x and x is not self.config and x is not self.decoder.config]
        with transformers_internals.keeping_attention_implementation(own):
            for config in self.configs:
                transformers_internals.set_attention_implementation(
                    config, _ATTENTION_IMPLEMENTATION
                )
                config.rollout_attention = self.attention
                config.rollout_windows = plan.windows if plan else {}
        if scalar or self.config.model_type == "gpt2":
            # GPT-2 would search the tokens for it, and so would a classifier.
            self.config.pad_token_id = self.decoder.config.pad_token_id = None
        mixers = find_mixers(self.layers, self.config)
        self.mixers = [StateMixer(layer, module.forward) for layer, module in mixers.items()]
        for mixer in self.mixers:
            mixers[mixer.layer].forward = partial(_mix, self.attention, mixer)
        self.state_bytes = sum(map(state_bytes, mixers.values()))
        if plan is None:
            attending_share = 1 - len(mixers) / len(self.layers)
            self.kv_width = max(round(_kv_width(self.config) * attending_share), 1)
        else:
            self.kv_width, self.expected_layers = plan.kv_width, sorted([*plan.windows, *mixers])
        self.has_routers = routing.take_over_routers(self.layers, self.attention)
        if mixers or rotaries_that_read_positions(self.config):
            self.can_be_replayed = False

    def describe_layer(self, layer: Any) -> structure.DecoderLayer | None:
        described = describing.describe_layer(layer)
        if described is None or self._plan is None:
            return described
        spec = replace(described.spec, window=self._plan.windows[described.spec.layer])
        return replace(described, spec=spec)

    def prepare_to_compile(self) -> None:
        super().prepare_to_compile()
        if unsupported := rotaries_that_read_positions(self.config):
            raise InputError(
                OptionName("compile"),
                f"=True: {self.name} has {unsupported.pop()} rotary embeddings, which read the "
                "positions on the host",
            )
        if self.has_experts:
            transformers_internals.choose_experts_implementation(self.config, "batched_mm")

    def _run(self, tokens: Tensor, positions: Tensor, **arguments: Any) -> Tensor:
        arguments.setdefault("position_ids", positions)
        return self.root(input_ids=tokens, use_cache=False, **arguments).logits


def attention_spec(
    module: Any,
    q: Tensor,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> AttentionSpec:
    """What an attention layer asks for with these arguments. One that we do not know is refused."""
    unknown = [
        name
        for name, value in others.items()
        if value is not None and value is not False and name not in _HARMLESS_ATTENTION_ARGUMENTS
    ]
    if unknown:
        problem = f"passes {', '.join(unknown)} to its attention, which is not supported"
        raise ModelError(f"{type(module).__name__} {problem}")
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return AttentionSpec(module.layer_idx, scale, sliding_window, softcap, sinks=s_aux)


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    """The attention function that a shadow's config names."""
    config = module.config
    if module.layer_idx in config.rollout_windows:
        arguments["sliding_window"] = config.rollout_windows[module.layer_idx]
    spec = attention_spec(module, q, attention_mask=attention_mask, **arguments)
    return config.rollout_attention(spec, q, k, v).contiguous(), None


# With no mask function registered under this name, transformers builds no mask.
AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _attend)


def _mix(
    handler: AttentionHandler, mixer: Mixer, hidden_states: Tensor, *_: Any, **__: Any
) -> Tensor:
    """The forward of a module that keeps a state, on sequences that lie end to end."""
    return handler.run_mixer(mixer, hidden_states)


def _kv_width(config: Any) -> int:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    head_size = getattr(config, "qk_head_dim", head_size)  # DeepSeek's head_dim is its rotary part
    return (getattr(config, "num_key_value_heads", None) or heads) * head_size
