"""What the two paths of a transformers model have in common."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig, PreTrainedModel

from rollout.errors import ModelError, ModelTypeError
from rollout.internals import transformers as transformers_internals
from rollout.internals.torch import buffer_table, map_tensors
from rollout.models import structure
from rollout.models.copying import unwrap
from rollout.models.shadow import Shadow
from rollout.models.stages import Stage, layers_of
from rollout.models.transformers.describing import describe_per_token
from rollout.models.transformers.listed import (
    VISION_TYPES,
    is_listed,
    require_splittable,
    text_config,
)
from rollout.models.transformers.towers import tower_layers, tower_weights, vision_holder
from rollout.models.transformers.vision import TowerVision, are_towers_frozen
from rollout.models.vocabulary import ImageLimits

# Methods that change each token's linear layers, and never the sequence.
PEFT_TYPES = ("IA3", "LOHA", "LOKR", "LORA")

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_CONTEXT_WITHOUT_A_LIMIT = 2**20  # for ALiBi and recurrent models, whose configs state none


class TransformersShadow(Shadow):
    """The base of both paths. A subclass may change ``configs``, which are private copies."""

    vision: TowerVision | None

    def __init__(self, model: nn.Module, *, for_training: bool, scalar: bool) -> None:
        super().__init__(model, for_training=for_training, scalar=scalar)
        self.decoder = decoder = find_decoder(self.root, scalar)
        self.head = find_head(decoder, scalar)
        table: Any = decoder.get_input_embeddings() if scalar else self.head
        self.vocab_size, self.hidden_size = _table_shape(table)
        self.balances_experts = getattr(text_config(decoder), "output_router_logits", False)
        self.has_experts = any(path.endswith("experts") for path, _ in self.layers.named_modules())
        self.configs = give_private_configs(decoder)
        self.config = text_config(decoder)
        self.context = _context(self.config)
        ids = (getattr(decoder.config, f"{x}_token_id", None) for x in ("image", "video", "audio"))
        self.placeholder_ids = [x for x in ids if x is not None and vision_holder(decoder)]
        for module in decoder.modules():
            buffers = buffer_table(module)
            for name, buffer in buffers.items():
                if "inv_freq" in name and buffer is not None:  # longrope overwrites it in place
                    buffers[name] = buffer.clone()
        if for_training:
            self._keep_checkpointing(find_decoder(model, scalar))

    def read_images(self, model: nn.Module, most: float = math.inf) -> TowerVision:
        """Set ``vision``, and return it. ``model`` is the one of which this is a shadow."""
        original = find_decoder(model, self.scalar)
        # A run's reference shares the policy's frozen weights, and so its tower.
        tower_id = id(tower_weights(original)[0]) if is_listed(original, VISION_TYPES) else None
        self.vision = TowerVision(self.decoder, self.device, self.dtype, tower_id)
        reason = "is exact only with one, as it treats an image otherwise beside others"
        self.image_limits = ImageLimits(most, reason, self.decoder.config.image_token_id)
        return self.vision

    def trained_tower_weights(self) -> list[Tensor]:
        weights = [] if are_towers_frozen() else tower_weights(self.decoder)
        return [x for x in weights if x.requires_grad]

    @property
    def final_norm(self) -> Any:
        return getattr(self.decoder.base_model, "norm", None)

    def keep_only(self, stage: Stage) -> None:
        require_splittable(self.decoder)
        super().keep_only(stage)

    def describe(self, module: Any) -> structure.Description | None:
        return describe_per_token(module)

    def keep_router_logits(self) -> None:
        for config in (self.config, self.decoder.config):
            config.output_router_logits = True

    @contextmanager
    def _then_skipping_layers(self) -> Iterator[None]:
        """Few models run with no layers. So whatever holds the layers repeats its last output."""
        outputs: dict[nn.Module, Any] = {}

        def remember(module: nn.Module, _: Any, output: Any) -> Any:
            if getattr(output, "router_logits", None):  # the head's forwards need them no more
                self.router_logits = output.router_logits
                output = type(output)(**{**output, "router_logits": None})
            outputs[module] = map_tensors(Tensor.detach, output)
            return output

        with ExitStack() as hooks:
            for module in self._holders_of_layers():
                hooks.enter_context(module.register_forward_hook(remember, prepend=True))
            yield
        for module, output in outputs.items():
            module.forward = _returning(output)

    def _holders_of_layers(self) -> Iterator[nn.Module]:
        """The modules that hold the layers and not the head, from the outside in."""
        path = next(name for name, module in self.decoder.named_modules() if module is self.layers)
        module = self.decoder
        for name in path.split(".")[:-1]:
            module = module.get_submodule(name)
            if self.head not in module.modules():
                yield module

    def _keep_checkpointing(self, decoder: nn.Module) -> None:
        """transformers checkpoints only in train mode, which would also switch dropout on."""
        pairs = [*zip(layers_of(decoder), self.layers, strict=True)]
        pairs += zip(tower_layers(decoder), tower_layers(self.decoder), strict=True)
        for original, layer in pairs:
            if original.training and getattr(original, "gradient_checkpointing", False):
                if "forward" not in vars(layer):
                    self.checkpointed_layers.add(layer)
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def find_decoder(model: Any, scalar: bool) -> Any:
    """The model inside peft's wrappers, if it has any. One that we cannot run is refused."""
    name = type(model).__name__
    for peft_config in getattr(model, "peft_config", {}).values():
        is_alora = getattr(peft_config, "alora_invocation_tokens", None)
        method = "aLoRA" if is_alora else peft_config.peft_type.value
        if method not in PEFT_TYPES:
            raise ModelError(f"peft's {method} is not supported, only {', '.join(PEFT_TYPES)}")
    if hasattr(type(model), "get_base_model"):
        model = unwrap(model.get_base_model())
    if not isinstance(model, PreTrainedModel) or find_head(model, scalar) is None:
        kind = "a sequence or token classifier" if scalar else "a causal language model"
        raise ModelTypeError(f"{name} is not {kind}")
    if model.config.is_encoder_decoder:
        raise ModelTypeError(f"{name} is an encoder-decoder, and not a causal language model")
    return model


def find_head(decoder: Any, scalar: bool) -> Any:
    children = dict(decoder.named_children())
    if scalar:
        head = children.get("score") or children.get("classifier")
    else:
        head = decoder.get_output_embeddings() or children.get("lm_head")
    return head if hasattr(head, "weight") else None


def give_private_configs(decoder: nn.Module) -> list[Any]:
    """Give a copied model copies of its configs, for a forward that returns little but logits."""
    copies: dict[int, Any] = {}  # shared, so that a config inside another is copied once
    for module in decoder.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PretrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
        if getattr(module, "layers_are_rescaled", None) is False:
            # In eval mode, RWKV would divide the weights that it shares with the user's model.
            vars(module)["config"].rescale_every = 0
    configs = [each for each in copies.values() if isinstance(each, PretrainedConfig)]
    for config in configs:
        transformers_internals.return_only_logits(config)
    return configs


def rotaries_that_read_positions(config: Any) -> set[str]:
    """The model's kinds of rotary embeddings that read the highest position on the host."""
    return {"dynamic", "longrope"} & {rope.get("rope_type") for rope in _rotary_settings(config)}


def _table_shape(table: Any) -> tuple[int, int]:
    """The vocabulary and the hidden size. A quantised head's weight has another shape."""
    if hasattr(table, "in_features") and type(table.weight) is not nn.Parameter:
        return table.out_features, table.in_features
    return table.weight.shape[0], table.weight.shape[-1]


def _returning(output: Any) -> Callable[..., Any]:
    return lambda *_, **__: output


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
    stated = [getattr(config, key, None) or 0 for key in _CONTEXT_KEYS]
    return min([limit for limit in stated + limits if limit > 0], default=_CONTEXT_WITHOUT_A_LIMIT)


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """The model's rotary settings, and those of each kind of layer if it has such."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]
