"""The work of ``rollout.fit``: from Python's values to a config, and then the recipe's own code."""

import csv
import inspect
import os
import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from datasets import Dataset
from omegaconf import DictConfig, OmegaConf
from torch import nn
from transformers import PreTrainedModel

from rollout import live_objects
from rollout.app import cli
from rollout.app.config import saved
from rollout.app.config.devices import DTYPES
from rollout.app.config.keys import schema_fields
from rollout.app.config.loading import check_config, naming_the_key, read_config
from rollout.app.config.trees import Tree
from rollout.app.data.tables import READERS
from rollout.components import COMPONENT
from rollout.distributed.groups import ALONE, Group, broadcast
from rollout.distributed.watchdog import process_count
from rollout.errors import InputError, OptionTypeError
from rollout.fitting import Run
from rollout.kernels.grad_mode import keeping_grad_mode
from rollout.schema import alternatives, checked

# A model that is passed in has its weights, so the config's checkpointer must not replace them.
_CHECKPOINTERS = {
    "policy_model": ("checkpointer", "ref_policy_checkpointer"),
    "teacher_model": ("teacher_checkpointer",),
    "value_model": ("value_checkpointer",),
}
_LISTS_OF_COMPONENTS = ("rewards", "tools", "logits_processors")
# What loads a model or a tokenizer that is given by its name alone.
_LOADERS = {
    "policy_model": "rollout.hub.transformers_model",
    "teacher_model": "rollout.hub.transformers_model",
    "value_model": "rollout.hub.value_model",
    "tokenizer": "rollout.hub.tokenizer",
}


@keeping_grad_mode
def fit(recipe: str, config_name: str | Path | None, keys: Mapping[str, Any]) -> Run:
    checked("recipe", recipe, str, choices=("grpo", "ppo"))
    module, group = import_module(f"rollout.recipes.{recipe}"), _callers_group()
    name = "rollout.fit" if config_name is None else str(config_name)
    written = OmegaConf.create({}) if config_name is None else read_config(name, recipe)
    converter, known = _Converter(module.Config), schema_fields(module.Config)
    # An unknown key is reported later, whatever object it holds.
    keys = {key: x if key.partition(".")[0] in known else None for key, x in keys.items()}
    keys = dict(_in_our_terms(key, value, converter.component_keys) for key, value in keys.items())
    with naming_the_key(name):
        if config_name is None:
            for key, value in _defaults_without_config(keys).items():
                _set(written, key, converter.to_config(key, value))
        for key, value in (_following_live_models(keys, module.Config) | keys).items():
            _set(written, key, converter.to_config(key, value))
    with live_objects.providing(converter.objects), _leaving_the_process_as_it_is():
        config = check_config(module.Config, written, name, lambda _, x: broadcast(x, group))
        config.has_caller = True
        resumes = config.resume_from_checkpoint is True
        saved.require_same_on_all_ranks(config.saved_form, resumes, group)
        return cli.execute(getattr(module, recipe), config, group)


@contextmanager
def _leaving_the_process_as_it_is() -> Iterator[None]:
    """A run seeds the global generators, and may set how long a cell is and how torch computes."""
    python, numpy, cell_limit = random.getstate(), np.random.get_state(), csv.field_size_limit()
    cudnn, debug_mode = torch.backends.cudnn, torch.get_deterministic_debug_mode()
    cudnn_modes = cudnn.deterministic, cudnn.benchmark
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        csv.field_size_limit(cell_limit)
        cudnn.deterministic, cudnn.benchmark = cudnn_modes
        if torch.get_deterministic_debug_mode() != debug_mode:
            torch.set_deterministic_debug_mode(debug_mode)


def _callers_group() -> Group:
    if dist.is_available() and dist.is_initialized():
        return Group.of(dist.group.WORLD)
    if process_count() > 1:
        raise InputError(
            "on several processes, call torch.distributed.init_process_group before rollout.fit"
        )
    return ALONE


def _in_our_terms(key: str, value: Any, component_keys: Collection[str]) -> tuple[str, Any]:
    """A key and its value as a config has them, where Python users would write them otherwise."""
    if isinstance(value, torch.dtype):
        return key, _dtype_name(value)
    if isinstance(value, torch.device):
        return key, str(value)
    if key not in component_keys or key == "engine.draft" or not isinstance(value, str | Path):
        return key, value
    is_hub_name_or_path = isinstance(value, Path) or "/" in value or "." not in value
    if key in _LOADERS and is_hub_name_or_path:
        return key, {COMPONENT: _LOADERS[key], "name": value}
    return f"{key}.{COMPONENT}", value


def _dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, each in DTYPES.items() if each == dtype), str(dtype))


def _following_live_models(keys: Mapping[str, Any], schema: type) -> Tree:
    """The values that other keys take because a model was passed in."""
    implied: Tree = {}
    for key, checkpointers in _CHECKPOINTERS.items():
        model = keys.get(key)
        is_from_the_hub = isinstance(model, Mapping) and model.get(COMPONENT) in _LOADERS.values()
        if (isinstance(model, nn.Module) or is_from_the_hub) and key in schema_fields(schema):
            implied |= dict.fromkeys(checkpointers)
    if isinstance(policy := keys.get("policy_model"), nn.Module):
        if hasattr(policy, "peft_config") and not hasattr(policy, "get_base_model"):
            raise InputError(
                "policy_model has adapters, and no PeftModel around it. If they are from an "
                "earlier run with lora.rank, pass that run's policy, and leave lora out."
            )
        weight = next(policy.parameters())
        dtype = _dtype_name(weight.dtype)
        if keys.get("dtype", dtype) != dtype:
            raise InputError(
                f"dtype is {keys['dtype']}, and policy_model is in {dtype}. A model that is passed "
                "in is trained as it is, so load it in the dtype that you want."
            )
        implied |= {"dtype": dtype, "device": str(weight.device)}
    return implied


def _defaults_without_config(keys: Mapping[str, Any]) -> Tree:
    """As in TRL, the tokenizer is the policy's own, and the optimizer is AdamW."""
    defaults: Tree = {}
    if isinstance(keys.get("optimizer"), Mapping):  # the learning rate is the caller's to choose
        defaults["optimizer"] = {COMPONENT: "torch.optim.AdamW"}
    policy = keys.get("policy_model")
    name = (
        policy.get("name") if isinstance(policy, Mapping) else getattr(policy, "name_or_path", "")
    )
    if name and "tokenizer" not in keys:
        defaults["tokenizer"] = {COMPONENT: _LOADERS["tokenizer"], "name": name}
    return defaults


def _set(config: DictConfig, key: str, value: Any) -> None:
    """A section is merged into the config's, unless it replaces a component or brings one."""
    is_new_component = isinstance(value, dict) and COMPONENT in value
    old = OmegaConf.select(config, key, throw_on_resolution_failure=False)
    has_own_keys = isinstance(old, DictConfig) and COMPONENT not in old
    is_new_dataset = key == "dataset" and isinstance(value, dict) and "source" in value
    merges = not (is_new_component or (is_new_dataset and not has_own_keys))
    OmegaConf.update(config, key, value, merge=merges, force_add=True)


class _Converter:
    """Turns keyword arguments into plain values, and keeps the objects that it has named."""

    def __init__(self, schema: type) -> None:
        self.objects: dict[str, Any] = {}
        fields = schema_fields(schema)
        self.component_keys = {x for x in fields if dict[str, Any] in alternatives(fields[x].type)}
        self.component_keys.add("engine.draft")

    def to_config(self, key: str, value: Any) -> Any:
        if key == "dataset" and (_is_rows(value) or _is_source(value)):
            value = {"source": value}
        if key in ("dataset.source", "eval.source") and _is_rows(value):
            self.objects[live_objects.PREFIX + key] = value
            return live_objects.PREFIX + key
        if key == "dataset" and _is_table_of_columns(value):
            raise OptionTypeError(
                key, "is a dict of columns. Pass datasets.Dataset.from_dict of it."
            )
        if key.rpartition(".")[0] == "rewards" and isinstance(value, str):
            value = {COMPONENT: value}
        if key in _LISTS_OF_COMPONENTS and callable(value):
            value = [value]
        if key == "environment_factory" and isinstance(value, Mapping) and COMPONENT not in value:
            value = {name: {COMPONENT: x} if callable(x) else x for name, x in value.items()}
        if key == "json_schema" and hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        if isinstance(value, DictConfig):
            value = OmegaConf.to_container(value, resolve=True)
        if isinstance(value, Mapping) and not hasattr(value, "column_names"):
            return {name: self.to_config(f"{key}.{name}", x) for name, x in value.items()}
        if isinstance(value, list | tuple):
            return [self.to_config(f"{key}.{index}", x) for index, x in enumerate(value)]
        if isinstance(value, str | os.PathLike):
            return saved.escape(os.fspath(value))  # Python's text is never looked up
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, bool | int | float | None):
            return value
        return self._as_component(key, value)

    def _as_component(self, key: str, value: Any) -> Any:
        section, _, name = key.rpartition(".")
        if name == COMPONENT:
            return self._name(section, value)
        if section == "rewards" and isinstance(value, PreTrainedModel):
            raise OptionTypeError(
                key,
                "is a model. Pass rollout.rewards.classifier(model, label), which reads text with "
                "the model's own tokenizer, or rollout.rewards.reward_model(model).",
            )
        if key in self.component_keys or section in _LISTS_OF_COMPONENTS:
            node = {COMPONENT: self._name(key, value)}
            source = getattr(value, "name_or_path", None)
            if source and isinstance(value, nn.Module):
                node["name"] = saved.escape(str(source))  # the tokenizer's name may refer to it
            return node
        if section in self.component_keys or section.rpartition(".")[0] in _LISTS_OF_COMPONENTS:
            argument = live_objects.name_for(key, value)  # of a component, which gets it as it is
            self.objects[argument] = live_objects.Instance(value)
            return {COMPONENT: argument}
        hint = ""
        if hasattr(value, "column_names"):
            hint = ' Choose a split, as in dataset["train"].'
        elif hasattr(value, "peft_type"):
            hint = " Pass peft.get_peft_model(model, config) as policy_model, or set lora.rank."
        raise OptionTypeError(key, f"cannot be a {type(value).__name__}.{hint}")

    def _name(self, key: str, value: Any) -> str:
        """A function or a class keeps its own name if that can be imported."""
        is_component = inspect.isroutine(value) or inspect.isclass(value)
        if is_component and value.__module__ != "__main__":
            own_name = f"{value.__module__}.{value.__qualname__}"
            with suppress(ImportError, AttributeError, ValueError):
                if resolve_name(own_name) is value:
                    return own_name
        name = live_objects.name_for(key, value)
        self.objects[name] = value if is_component else live_objects.Instance(value)
        return name


def _is_table_of_columns(value: Any) -> bool:
    is_own_dict = type(value) is dict and not value.keys() & {"source", COMPONENT}
    return is_own_dict and any(isinstance(column, list) for column in value.values())


def _is_source(value: Any) -> bool:
    """Whether it is a name or a path, or a list of paths and not of prompts."""

    def is_path(item: Any) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        has_extension = os.path.splitext(item)[1].lower() in READERS
        is_there = os.path.exists(os.path.expanduser(item))
        return (has_extension and (is_there or " " not in item)) or (is_there and os.sep in item)

    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_path, value))
    return isinstance(value, str | os.PathLike)


def _is_rows(value: Any) -> bool:
    """Whether it is a dataset itself, and not a list of files or of torchtune's components."""
    if isinstance(value, list | tuple) and not _is_source(value):
        return not (value and isinstance(value[0], Mapping) and COMPONENT in value[0])
    return isinstance(value, Dataset)
