"""Loads a config's models, on its device and in its dtype."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import nn
from torchtune import training
from torchtune.modules import peft
from transformers import set_seed

from rollout import components, hub, live_objects
from rollout.app.config.devices import DTYPES, choose_device
from rollout.app.deferred_layers import DeferredLayers, defer_mapped_layers, load_in_parts
from rollout.app.same_tokenizer import require_same_tokenizer, source_of
from rollout.components import COMPONENT
from rollout.components.models import ModelSource
from rollout.distributed import fsdp
from rollout.distributed.groups import ALONE, Group, all_gather
from rollout.engine.options import EngineOptions
from rollout.errors import InputError, InputTypeError, model_named
from rollout.internals.bitsandbytes import is_4bit
from rollout.internals.transformers import weights_kept_in_fp32
from rollout.models import make_shadow
from rollout.models.stages import LayerChoice, LayerPlaceholder, Stage, is_dropped, layers_of
from rollout.train.data import derive_seed


class _SampleReader(NamedTuple):
    """A model other than the policy that reads the policy's samples."""

    key: str
    vocab_size: int
    context: int
    source: str  # where its tokenizer would be


class Loader:
    """Loads the models of one run. Every rank of ``group`` must load the same ones."""

    def __init__(self, device: str, dtype: str, folder: Path, group: Group = ALONE) -> None:
        self.device, self.dtype = choose_device(device), DTYPES[dtype]
        self._folder, self.group = folder, group
        self.checkpointers: dict[str, Any] = {}  # those that it has built, by their config keys
        self._readers: list[_SampleReader] = []
        self._deferred: dict[nn.Module, tuple[str, DeferredLayers]] = {}  # by their list of layers

    def load(
        self,
        source: ModelSource,
        *,
        new_head: bool = False,
        stage: Stage | None = None,
        to_shard: bool = False,
    ) -> nn.Module:
        """Build a model, and give it its weights.

        Args:
            new_head: The checkpoint may be a language model's, whose head is then left out.
            stage: Keep only this pipeline stage.
            to_shard: On several ranks, ``shard`` will follow. Until then it stays on the CPU, and
                its layers may have no values.
        """
        is_sharded = to_shard and self.group.size > 1
        model = self._load_deferred(source, new_head) if is_sharded else None
        if model is None:
            model = self._build(source, stage)
            self._load_checkpoint(model, source, new_head)
        # Weights only: a cast of the whole model would round its rotary tables as well.
        # A model from the caller of rollout.fit stays as it is.
        if not live_objects.is_instance(source.node):
            kept = weights_kept_in_fp32(model, self.dtype)
            for parameter in model.parameters():
                if parameter.is_floating_point() and parameter not in kept:
                    parameter.data = parameter.data.to(self.dtype)
        if self.group.size > 1:
            stages = stage.count if stage else 1
            _require_same_weights(source.key, _some_values(model), stages, self.group)
        if not is_sharded:
            model = model.to(self.device)
        if stage is not None:
            stage.drop_unused_weights(model)
        return model

    def shard(self, model: nn.Module) -> nn.Module:
        """Spread a model that was loaded ``to_shard`` over the ranks, a layer at a time."""
        if self.group.size == 1:
            return model
        if any(map(is_4bit, model.modules())):
            raise InputError("4-bit weights cannot be sharded, so train them in one process")
        fsdp.shard(self._filled_modules(model), self.device, self.group)
        return model

    def load_reward_model(self, source: ModelSource, to_shard: bool) -> nn.Module:
        model = self.load(source.without_output_dir(), to_shard=to_shard)
        self.note_reader(source.key, model, source)
        return model

    def load_classifier(self, key: str, name: str) -> nn.Module:
        """A reward's classifier, to shard. It stays in fp32, as it does in one process."""
        load_part = partial(hub.sequence_classifier, name)
        model, deferred = load_in_parts(load_part, self.group.size, torch.float32)
        self._deferred[layers_of(model)] = key, deferred
        _require_same_weights(key, _some_values(model), 1, self.group)
        return model

    def load_value_model(self, source: ModelSource) -> nn.Module:
        model = self.load(source.without_output_dir(), new_head=True, to_shard=True)
        self.note_reader(source.key, model, source)
        return model

    def load_teacher(self, source: ModelSource) -> nn.Module:
        model = self.load(source.without_output_dir(), to_shard=True)
        self.note_reader(source.key, model, source, scalar=False)
        return model

    def note_reader(
        self, key: str, model: nn.Module, source: ModelSource | None = None, *, scalar: bool = True
    ) -> None:
        """``model`` will read the ids of the policy's samples."""
        with model_named(key):
            shadow = make_shadow(model, scalar=scalar)
        folder = source and (source.checkpointer or {}).get("checkpoint_dir")
        origin = str(folder or source_of(model))
        self._readers.append(_SampleReader(key, shadow.vocab_size, shadow.context, origin))

    def require_readers_share(self, tokenizer: Any) -> None:
        for model in self._readers:
            require_same_tokenizer(model.key, model.source, tokenizer)

    def with_draft(self, options: EngineOptions, draft: ModelSource | None) -> EngineOptions:
        """``options`` with the draft model loaded, if there is one."""
        return options if draft is None else replace(options, draft=self.load(draft))

    def require_readers_fit(self, vocab_size: int, length: int) -> None:
        """Refuse a value model, reward model or teacher that could not read the samples."""
        for model in self._readers:
            if model.vocab_size < vocab_size:
                raise InputError(
                    f"{model.key} knows {model.vocab_size} tokens, and the policy can sample "
                    f"{vocab_size}"
                )
            if model.context < length:
                raise InputError(
                    f"{model.key} has a context of {model.context}, and the longest prompt with "
                    f"max_generated_tokens needs {length}"
                )

    def _load_deferred(self, source: ModelSource, new_head: bool) -> nn.Module | None:
        """The model with few of its layers' weights. ``None`` if its component cannot do that."""
        key, node = source.key, source.node
        is_from_the_hub = components.resolve(key, node) in hub.STAGE_LOADERS
        if source.has_random_weights:
            with training.set_default_dtype(self.dtype):
                model = _build_without_weights(source)
            self._load_checkpoint(model, source, new_head)
            deferred = defer_mapped_layers(model, self.dtype)
        elif is_from_the_hub and not source.checkpointer:
            model, deferred = load_in_parts(
                partial(self._load_part, source), self.group.size, self.dtype
            )
        else:
            return None
        self._deferred[layers_of(model)] = key, deferred
        return model

    def _load_part(self, source: ModelSource, part: LayerChoice) -> nn.Module:
        with training.set_default_dtype(self.dtype):
            return _build_stage(source, part)

    def _filled_modules(self, model: nn.Module) -> Iterator[nn.Module]:
        """Each layer once it has its weights, and then the model. A value head has no layers."""
        layers = nn.ModuleList() if isinstance(model, nn.Linear) else layers_of(model)
        key, deferred = self._deferred.pop(layers, (None, None))
        values = []
        for index, layer in enumerate(layers):
            if deferred is not None:
                deferred.fill(index)
                values += _some_values(layer)
            yield layer
        if key is not None:
            _require_same_weights(key, values, 1, self.group)
        yield model

    def _build(self, source: ModelSource, stage: Stage | None) -> nn.Module:
        with training.set_default_dtype(self.dtype):
            if stage is None:
                model = components.build(source.key, source.node)
            else:
                model = _build_stage(source, stage)
        if not isinstance(model, nn.Module):
            problem = f"{source.node[COMPONENT]} returned a {type(model).__name__}, not a model"
            raise InputTypeError(f"{source.key}: {problem}")
        if stage is not None:
            stage.cut_layers(model)
        return model

    def _load_checkpoint(self, model: nn.Module, source: ModelSource, new_head: bool) -> None:
        if source.checkpointer is None:
            return
        key = source.checkpointer_key
        checkpointer = components.build(key, source.checkpointer, output_dir=str(self._folder))
        self.checkpointers[key] = checkpointer
        try:
            _load_weights(model, checkpointer.load_checkpoint()[training.MODEL_KEY], new_head)
        except Exception as error:  # from the files, or from converting their keys
            raise InputError(f"{key}: its weights do not fit {source.key}: {error}") from error


def seed_new_weights(run_seed: int) -> None:
    """A training run's random weights must be alike on all ranks, and again in a later export."""
    set_seed(derive_seed(run_seed, "load") % 2**32)


def _build_stage(source: ModelSource, stage: LayerChoice) -> Any:
    """Build without the memory of other stages' layers, unless the component is the user's own."""
    key, node = source.key, source.node
    if (load_stage := hub.STAGE_LOADERS.get(components.resolve(key, node))) is not None:
        with components.blamed(key, node):
            return load_stage(**components.arguments(node), stage=stage)
    if source.has_random_weights:
        return _build_without_weights(source)
    return components.build(key, node)


def _build_without_weights(source: ModelSource) -> Any:
    """For a model whose checkpointer brings them."""
    with init_empty_weights(include_buffers=False):
        return components.build(source.key, source.node)


def _some_values(module: nn.Module) -> list[Any]:
    weights = (x for x in module.parameters() if type(x) is nn.Parameter and not is_dropped(x))
    return [x.detach().flatten()[:: x.numel() // 16 + 1].tolist() for x in weights]


def _require_same_weights(key: str, some_values: list[Any], stages: int, group: Group) -> None:
    """FSDP2 keeps each rank's own slice, so a stale copy on one machine would be mixed in."""
    digests = all_gather(sha256(repr(some_values).encode()).digest(), group)
    for rank, digest in enumerate(digests):
        same_stage = rank % stages  # the first rank that holds the same layers
        if digest != digests[same_stage]:
            raise InputError(f"{key} has other weights on rank {rank} than on rank {same_stage}")


def _load_weights(model: nn.Module, weights: dict[str, Any], new_head: bool) -> None:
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
