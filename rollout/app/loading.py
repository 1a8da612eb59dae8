"""Loads a config's models, on its device and in its dtype."""

from dataclasses import replace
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
from rollout.components import COMPONENT
from rollout.components.models import ModelSource
from rollout.distributed.groups import ALONE, Group, all_gather
from rollout.engine.options import EngineOptions
from rollout.errors import InputError, InputTypeError, model_named
from rollout.models import make_shadow
from rollout.models.stages import LayerPlaceholder, Stage
from rollout.train.data import derive_seed


class _SampleReader(NamedTuple):
    """A model other than the policy that reads the policy's samples."""

    key: str
    vocab_size: int
    context: int


class Loader:
    """Loads the models of one run. Every rank of ``group`` must load the same ones."""

    def __init__(self, device: str, dtype: str, folder: Path, group: Group = ALONE) -> None:
        self.device, self.dtype = choose_device(device), DTYPES[dtype]
        self._folder, self._group = folder, group
        self.checkpointers: dict[str, Any] = {}  # those that it has built, by their config keys
        self._readers: list[_SampleReader] = []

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
            to_shard: On several ranks, leave it on the CPU. FSDP2 moves it a layer at a time.
        """
        model = self._build(source, stage)
        if source.checkpointer is not None:
            self._load_checkpoint(model, source, new_head)
        # Weights only: a cast of the whole model would round its rotary tables as well.
        # A model from the caller of rollout.fit stays as it is.
        for parameter in () if live_objects.is_instance(source.node) else model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self.dtype)
        _require_same_weights(source.key, model, stage.count if stage else 1, self._group)
        if not (to_shard and self._group.size > 1):
            model = model.to(self.device)
        if stage is not None:
            stage.drop_unused_weights(model)
        return model

    def load_reward_model(self, source: ModelSource) -> nn.Module:
        return self._noting_reader(source.key, self.load(source.without_output_dir()))

    def load_value_model(self, source: ModelSource) -> nn.Module:
        model = self.load(source.without_output_dir(), new_head=True, to_shard=True)
        return self._noting_reader(source.key, model)

    def load_teacher(self, source: ModelSource) -> nn.Module:
        model = self.load(source.without_output_dir(), to_shard=True)
        return self._noting_reader(source.key, model, scalar=False)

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
        assert source.checkpointer is not None
        key = source.checkpointer_key
        checkpointer = components.build(key, source.checkpointer, output_dir=str(self._folder))
        self.checkpointers[key] = checkpointer
        try:
            _load_weights(model, checkpointer.load_checkpoint()[training.MODEL_KEY], new_head)
        except Exception as error:  # from the files, or from converting their keys
            raise InputError(f"{key}: its weights do not fit {source.key}: {error}") from error

    def _noting_reader(self, key: str, model: nn.Module, *, scalar: bool = True) -> nn.Module:
        with model_named(key):
            shadow = make_shadow(model, scalar=scalar)
        self._readers.append(_SampleReader(key, shadow.vocab_size, shadow.context))
        return model


def seed_new_weights(run_seed: int) -> None:
    """A training run's random weights must be alike on all ranks, and again in a later export."""
    set_seed(derive_seed(run_seed, "load") % 2**32)


def _build_stage(source: ModelSource, stage: Stage) -> Any:
    """Build without the memory of other stages' layers, unless the component is the user's own."""
    key, node = source.key, source.node
    if (load_stage := hub.STAGE_LOADERS.get(components.resolve(key, node))) is not None:
        with components.blamed(key, node):
            return load_stage(**components.arguments(node), stage=stage)
    if not source.has_random_weights:
        return components.build(key, node)
    with init_empty_weights(include_buffers=False):  # its checkpointer brings the weights
        return components.build(key, node)


def _require_same_weights(key: str, model: nn.Module, stages: int, group: Group) -> None:
    """FSDP2 keeps each rank's own slice, so a stale copy on one machine would be mixed in."""
    if group.size == 1:
        return
    weights = (x.detach().flatten() for x in model.parameters() if type(x) is nn.Parameter)
    some_values = [weight[:: len(weight) // 16 + 1].tolist() for weight in weights]
    digests = all_gather(sha256(repr(some_values).encode()).digest(), group)
    for rank, digest in enumerate(digests):
        same_stage = rank % stages  # the first rank that holds the same layers
        if digest != digests[same_stage]:
            raise InputError(f"{key} has other weights on rank {rank} than on rank {same_stage}")


def _load_weights(model: nn.Module, weights: dict[str, Any], new_head: bool) -> None:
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
