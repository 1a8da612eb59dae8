"""The work of ``rollout.fit``: from Python's values to a config, and then the recipe's own code."""

import csv
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from datasets import Dataset
from omegaconf import DictConfig, OmegaConf
from torch import nn
from transformers import PreTrainedModel

from rollout.config import cli, saved
from rollout.config.components import COMPONENT, is_object
from rollout.config.devices import DTYPES
from rollout.config.keys import keys_of, plain_key
from rollout.config.reading import check_config, read_config
from rollout.config.torchtune_keys import are_components
from rollout.config.trees import Tree, select, set_key
from rollout.data.dataset import Rows
from rollout.data.tables import READERS
from rollout.distributed.ranks import ALONE, Ranks, broadcast
from rollout.distributed.watchdog import process_count
from rollout.errors import InputError, OptionTypeError
from rollout.fitting import Run
from rollout.kernels.modes import keeping_grad_mode
from rollout.schema import checked

# A model that is passed in has its weights, so the config's checkpointer must not replace them.
_CHECKPOINTERS = {
    "policy_model": ("checkpointer", "ref_policy_checkpointer"),
    "reference_model": ("ref_policy_checkpointer",),
    "teacher_model": ("teacher_checkpointer",),
    "value_model": ("value_checkpointer",),
}
_LISTS_OF_COMPONENTS = ("rewards", "tools", "logits_processors")
# What loads a model or a tokenizer that is given by its name alone.
_LOADERS = {
    "policy_model": "rollout.hub.transformers_model",
    "reference_model": "rollout.hub.transformers_model",
    "teacher_model": "rollout.hub.transformers_model",
    "value_model": "rollout.hub.value_model",
    "tokenizer": "rollout.hub.tokenizer",
}


@keeping_grad_mode
def fit(recipe: str, config_name: str | Path | None, keys: Mapping[str, Any]) -> Run:
    checked("recipe", recipe, str, choices=("grpo", "ppo"))
    module, ranks = import_module(f"rollout.recipes.{recipe}"), _callers_ranks()
    schema, name = module.Config, "rollout.fit" if config_name is None else str(config_name)
    known = {key.partition(".")[0] for key in keys_of(schema)}
    nodes = {key for key, x in keys_of(schema).items() if x.is_component} | {"engine.draft"}
    # An unknown key is reported later, whatever object it holds.
    keys = {key: x if key.partition(".")[0] in known else None for key, x in keys.items()}
    keys = dict(_in_our_terms(key, value, nodes) for key, value in keys.items())
    tree = _defaults_without_config(keys) if config_name is None else read_config(name, schema)
    for key, value in (_following_live_models(keys, known) | keys).items():
        value = _as_config(key, value, nodes)
        if key == "dataset" and select(value, "source") and are_components(tree.get(key)):
            del tree[key]  # torchtune's, which has other keys
        set_key(tree, key, value, replaces_components=True)
    with _leaving_the_process_as_it_is():
        config = check_config(schema, tree, name, lambda _, value: broadcast(value, ranks))
        config.has_caller = True
        return cli.execute(getattr(module, recipe), config, ranks)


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


def _callers_ranks() -> Ranks:
    if dist.is_available() and dist.is_initialized():
        return Ranks.of(dist.group.WORLD)
    if process_count() > 1:
        raise InputError(
            "on several processes, call torch.distributed.init_process_group before rollout.fit"
        )
    return ALONE


def _in_our_terms(key: str, value: Any, nodes: set[str]) -> tuple[str, Any]:
    """A key and its value as a config has them, where Python users would write them otherwise."""
    if isinstance(value, torch.dtype):
        return key, _dtype_name(value)
    if isinstance(value, torch.device):
        return key, str(value)
    if key not in nodes or key == "engine.draft" or not isinstance(value, str | Path):
        return key, value
    is_hub_name_or_path = isinstance(value, Path) or "/" in value or "." not in value
    if key in _LOADERS and is_hub_name_or_path:
        return key, {COMPONENT: _LOADERS[key], "name": value}
    return f"{key}.{COMPONENT}", value


def _dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, each in DTYPES.items() if each == dtype), str(dtype))


def _following_live_models(keys: Mapping[str, Any], known: set[str]) -> Tree:
    """The values that other keys take because a model was passed in."""
    implied: Tree = {}
    for key, checkpointers in _CHECKPOINTERS.items():
        model = keys.get(key)
        is_from_the_hub = isinstance(model, Mapping) and model.get(COMPONENT) in _LOADERS.values()
        if (isinstance(model, nn.Module) or is_from_the_hub) and key in known:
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
        defaults["tokenizer"] = {COMPONENT: _LOADERS["tokenizer"], "name": saved.escape(str(name))}
    return defaults


def _as_config(path: str, value: Any, nodes: set[str]) -> Any:
    """A value as a config has it, with any object as its node's ``_component_`` or argument."""
    section, _, name = (key := plain_key(path)).rpartition(".")
    if key == "dataset" and (_is_rows(value) or _is_source(value)):
        value = {"source": value}
    if key in ("dataset.source", "eval.source") and _is_rows(value):
        return Rows(value, saved.LIVE + path)
    is_section = path == "dataset" and type(value) is dict and not {"source", COMPONENT} & {*value}
    if is_section and any(isinstance(column, list) for column in value.values()):
        raise OptionTypeError(key, "is a dict of columns. Pass datasets.Dataset.from_dict of it.")
    if section == "rewards" and isinstance(value, str):
        value = {COMPONENT: value}
    if key in _LISTS_OF_COMPONENTS and callable(value):
        value = [value]
    if key == "json_schema" and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if isinstance(value, DictConfig):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Mapping) and not hasattr(value, "column_names"):
        if key == "environment_factory" and COMPONENT not in value:  # several, by name
            nodes = nodes | {f"{key}.{each}" for each in value}
        return {each: _as_config(f"{path}.{each}", x, nodes) for each, x in value.items()}
    if isinstance(value, list | tuple):
        return [_as_config(f"{path}.{index}", x, nodes) for index, x in enumerate(value)]
    if isinstance(value, str | os.PathLike):
        return saved.escape(os.fspath(value))  # Python's text is never looked up
    if isinstance(value, np.generic):
        return value.item()
    if section == "rewards" and isinstance(value, PreTrainedModel):
        raise OptionTypeError(
            path,
            "is a model. Pass rollout.rewards.classifier(model, label), which reads text with the "
            "model's own tokenizer, or rollout.rewards.reward_model(model).",
        )
    is_argument = section in nodes or section.rpartition(".")[0] in _LISTS_OF_COMPONENTS
    if not is_object(value) or name == COMPONENT or (is_argument and key not in nodes):
        return value
    if key in nodes or section in _LISTS_OF_COMPONENTS:
        source = getattr(value, "name_or_path", None) if isinstance(value, nn.Module) else None
        # The tokenizer's name may refer to a model's.
        return {COMPONENT: value} | ({"name": saved.escape(str(source))} if source else {})
    hint = ""
    if hasattr(value, "column_names"):
        hint = ' Choose a split, as in dataset["train"].'
    elif hasattr(value, "peft_type"):
        hint = " Pass peft.get_peft_model(model, config) as policy_model, or set lora.rank."
    raise OptionTypeError(path, f"cannot be a {type(value).__name__}.{hint}")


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
