"""Loads a config's tokenizer, and its models on its device and in its dtype."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import set_seed

from rollout import hub
from rollout.config import components
from rollout.config.components import COMPONENT, Node, name_of
from rollout.config.deferred_layers import DeferredLayers, defer_mapped_layers, load_in_parts
from rollout.config.devices import DTYPES, choose_device
from rollout.config.readers import Reader
from rollout.data.chats import with_template
from rollout.data.examples import derive_seed
from rollout.distributed import fsdp
from rollout.distributed.ranks import ALONE, Ranks, all_gather
from rollout.errors import InputError, InputTypeError
from rollout.internals.bitsandbytes import is_4bit
from rollout.internals.transformers import weights_kept_in_fp32
from rollout.kernels.device import free_memory, tensor_bytes
from rollout.kernels.modes import default_dtype
from rollout.models.stages import LayerChoice, Stage, is_dropped, layers_of
from rollout.models.tokenizers import one_exchange, wrap_tokenizer
from rollout.models.transformers.adapters import is_adapter_folder

# Those of torchtune's checkpointers that do not change the weights which they read.
_KEYS_FOR_SAVING = {"output_dir", "recipe_checkpoint", "safe_serialization"}


@dataclass(frozen=True)
class ModelSource:
    """The component that builds a model, and perhaps a checkpointer that brings its weights."""

    key: str
    node: Node
    checkpointer: Node | None = None
    checkpointer_key: str = "checkpointer"

    @property
    def has_random_weights(self) -> bool:
        """Whether the component is one of torchtune's builders, which load nothing."""
        return name_of(self.node).startswith("torchtune.models.")

    @property
    def is_adapter_folder(self) -> bool:
        return self._is_from_the_hub and is_adapter_folder(str(self.node.get("name")))

    @property
    def is_whole_checkpoint(self) -> bool:
        """Whether its weights are surely those of its name, and can be read a layer at a time."""
        return self._is_from_the_hub and not self.is_adapter_folder

    @property
    def _is_from_the_hub(self) -> bool:
        return components.resolve(self.key, self.node) in hub.STAGE_LOADERS

    def check(self) -> None:
        components.check(self.key, self.node)
        if self.checkpointer is not None:
            components.check(self.checkpointer_key, self.checkpointer, supplied=["output_dir"])
        elif self.has_random_weights:
            raise InputError(
                f"{self.key}: {name_of(self.node)} builds a model with random weights, so the "
                f"config needs a {self.checkpointer_key}"
            )

    def apart_from(self, policy: "ModelSource") -> "ModelSource":
        """A model of ``fit``'s that shares the policy's weights would train with it, so copy it."""
        if components.is_instance(self.node) and components.is_instance(policy.node):
            model, trained = self.node[COMPONENT], policy.node[COMPONENT]
            are_models = isinstance(model, nn.Module) and isinstance(trained, nn.Module)
            if are_models and set(model.parameters()) & set(trained.parameters()):
                return replace(self, node=self.node | {COMPONENT: copy.deepcopy(model)})
        return self

    def has_same_files_as(self, other: "ModelSource") -> bool:
        """Whether the two checkpointers read the same weights."""
        ours, theirs = self.checkpointer or {}, other.checkpointer or {}
        keys = (ours | theirs).keys() - _KEYS_FOR_SAVING
        return all(ours.get(key) == theirs.get(key) for key in keys)


class Loader:
    """Loads the models of one run. Every rank of ``ranks`` must load the same ones."""

    def __init__(
        self, device: str, dtype: str, folder: Path, ranks: Ranks = ALONE, *, trains: bool = True
    ) -> None:
        self.device, self.dtype = choose_device(device), DTYPES[dtype]
        self._folder, self.ranks, self._trains = folder, ranks, trains
        self.checkpointers: dict[str, Any] = {}  # those that it has built, by their config keys
        self.readers: list[Reader] = []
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
        is_sharded = to_shard and self.ranks.size > 1
        model = self._load_deferred(source, new_head) if is_sharded else None
        if model is None:
            model = self._build(source, stage)
            if stage is not None:
                stage.cut_layers(model)
            self._load_checkpoint(model, source, new_head)
        # Weights only: a cast of the whole model would round its rotary tables as well.
        # A model from the caller of rollout.fit stays as it is, and adapters stay in fp32.
        if not (components.is_instance(source.node) or source.is_adapter_folder):
            kept = weights_kept_in_fp32(model, self.dtype)
            for parameter in model.parameters():
                if parameter.is_floating_point() and parameter not in kept:
                    parameter.data = parameter.data.to(self.dtype)
        if self.ranks.size > 1:
            stages = stage.count if stage else 1
            _require_same_weights(source.key, _some_values(model), stages, self.ranks)
        if not is_sharded:
            _require_room(source.key, model, self.device)
            model = model.to(self.device)
        if stage is not None:
            stage.drop_unused_weights(model)
        return model

    def shard(self, model: nn.Module) -> nn.Module:
        """Spread a model that was loaded ``to_shard`` over the ranks, a layer at a time."""
        if self.ranks.size == 1:
            return model
        if any(map(is_4bit, model.modules())):
            raise InputError("4-bit weights cannot be sharded, so train them in one process")
        fsdp.shard(self._filled_modules(model), self.device, self.ranks)
        return model

    def load_classifier(self, key: str, name: str) -> nn.Module:
        """A reward's classifier, to shard. It stays in fp32, as it does in one process."""
        load_part = partial(hub.sequence_classifier, name)
        if is_adapter_folder(name):
            return load_part()
        model, deferred = load_in_parts(load_part, self.ranks.size, torch.float32)
        self._deferred[layers_of(model)] = key, deferred
        _require_same_weights(key, _some_values(model), 1, self.ranks)
        return model

    def load_reader(self, source: ModelSource, *, scalar: bool = True, **options: Any) -> nn.Module:
        """``load``, for a value model, a reward model or a teacher."""
        model = self.load(source, **options)
        folder = (source.checkpointer or {}).get("checkpoint_dir")
        self.readers.append(Reader(source.key, model, folder, scalar=scalar))
        return model

    def _load_deferred(self, source: ModelSource, new_head: bool) -> nn.Module | None:
        """The model with few of its layers' weights. ``None`` if its component cannot do that."""
        if source.has_random_weights:
            model = self._build(source, None, empty=True)
            self._load_checkpoint(model, source, new_head)
            deferred = defer_mapped_layers(model, self.dtype)
        elif source.is_whole_checkpoint and not source.checkpointer:
            load_part = partial(self._build, source)
            model, deferred = load_in_parts(load_part, self.ranks.size, self.dtype)
        else:
            return None
        self._deferred[layers_of(model)] = source.key, deferred
        return model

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
            _require_same_weights(key, values, 1, self.ranks)
        yield model

    def _build(self, source: ModelSource, stage: LayerChoice | None, *, empty: bool = False) -> Any:
        """Other stages' layers take no memory, unless the component is the user's own."""
        key, node = source.key, source.node
        only = {"_only": stage} if source.is_whole_checkpoint else {}
        is_empty = source.has_random_weights and (empty or stage is not None)
        with default_dtype(self.dtype), init_empty_weights(False) if is_empty else nullcontext():
            model = components.build(key, node, **only)
        if not isinstance(model, nn.Module):
            problem = f"{name_of(node)} returned a {type(model).__name__}, not a model"
            raise InputTypeError(f"{key}: {problem}")
        return model

    def _load_checkpoint(self, model: nn.Module, source: ModelSource, new_head: bool) -> None:
        if source.checkpointer is None:
            return
        from rollout.models.torchtune.loading import load_weights

        key, node = source.checkpointer_key, source.checkpointer
        if self._trains:  # a training run writes into its own folder alone
            node = {name: value for name, value in node.items() if name != "output_dir"}
        checkpointer = components.build(key, node, output_dir=str(self._folder))
        self.checkpointers[key] = checkpointer
        try:
            load_weights(model, checkpointer, new_head=new_head)
        except Exception as error:  # from the files, or from converting their keys
            raise InputError(f"{key}: its weights do not fit {source.key}: {error}") from error


def load_tokenizer(node: Node, template: str | None, key: str = "tokenizer") -> Any:
    """``rollout.hub.tokenizer`` gives a checkpoint's processor, if that changes no text's ids."""
    tokenizer = with_template(components.build(key, node), template)
    if components.resolve(key, node) is not hub.tokenizer:
        return tokenizer
    with components.blamed(key, node):
        processor = hub.processor_if_any(**components.arguments(node))
    if processor is None:
        return tokenizer
    processor, chat = with_template(processor, template), one_exchange("A")
    with suppress(Exception):  # a template raises whatever its author chose
        first, second = (wrap_tokenizer(x).encode_chat(chat) for x in (tokenizer, processor))
        if first == second and tokenizer.chat_template == processor.chat_template:
            return processor
    return tokenizer


def seed_new_weights(run_seed: int) -> None:
    """A training run's random weights must be alike on all ranks, and again in a later export."""
    set_seed(derive_seed(run_seed, "load") % 2**32)


def _require_room(key: str, model: nn.Module, device: torch.device) -> None:
    needed = sum(tensor_bytes(x) for x in model.parameters() if x.is_cpu and not is_dropped(x))
    if device.type != "cpu" and needed > (free := free_memory(device)):
        raise InputError(
            f"{key} has {needed / 1e9:,.1f} GB of weights, and the {device} has {free / 1e9:,.1f} "
            "GB free. It needs dtype=bf16, load_in_4bit, more devices or a smaller model."
        )


def _some_values(module: nn.Module) -> list[Any]:
    weights = (x for x in module.parameters() if type(x) is nn.Parameter and not is_dropped(x))
    return [x.detach().flatten()[:: x.numel() // 16 + 1].tolist() for x in weights]


def _require_same_weights(key: str, some_values: list[Any], stages: int, ranks: Ranks) -> None:
    """FSDP2 keeps each rank's own slice, so a stale copy on one machine would be mixed in."""
    digests = all_gather(sha256(repr(some_values).encode()).digest(), ranks)
    for rank, digest in enumerate(digests):
        same_stage = rank % stages  # the first rank that holds the same layers
        if digest != digests[same_stage]:
            raise InputError(f"{key} has other weights on rank {rank} than on rank {same_stage}")
