"""Any optimizer's state as JSON and named tensors, so that a checkpoint needs no pickle.

In the JSON, ``{"tensor": key}``, ``{"dict": ...}``, ``{"tuple": ...}`` and ``{"subclass": ...}``
stand for what JSON cannot say by itself.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rollout.distributed.fsdp import is_shard, shard_like
from rollout.distributed.ranks import Ranks
from rollout.errors import InputTypeError
from rollout.internals.torch import flatten_subclass, unflatten_subclass
from rollout.trainer.tensor_files import TensorFiles, own_part
from rollout.trainer.updater import Updater, state_in_dtype

_SET_BY_THE_CONFIG = ("params", "lr", "initial_lr", "fused", "foreach", "capturable")


def encode_optimizer(updater: Updater, ranks: Ranks) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The optimizer's state as JSON, and this rank's parts of the tensors to which it refers."""
    optimizer, tensors, storages = updater.optimizer, {}, set()

    def encode(value: Any, key: str) -> Any:
        if isinstance(value, Tensor) and (value := own_part(value, ranks)) is None:
            return {"tensor": key}
        if (flat := flatten_subclass(value)) is not None:
            return {"subclass": [_full_name(type(value)), encode(flat, key)]}
        if isinstance(value, Tensor):
            storage = value.untyped_storage().data_ptr()
            if storage in storages:  # safetensors refuses tensors that share memory
                value = value.clone()
            storages.add(storage)
            tensors[key] = value.detach().contiguous()
            return {"tensor": key}
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"dict": {name: encode(x, f"{key}/{name}") for name, x in value.items()}}
        if isinstance(value, list | tuple):
            items = [encode(x, f"{key}/{index}") for index, x in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputTypeError(f"optimizer: a checkpoint cannot hold {key}, a {type(value).__name__}")

    groups = [
        {key: value for key, value in group.items() if key not in _SET_BY_THE_CONFIG}
        for group in optimizer.param_groups
    ]
    state = {name: encode(optimizer.state.get(x, {}), name) for name, x in updater.weights.items()}
    return {"groups": encode(groups, "groups"), "state": state}, tensors


def decode_optimizer(
    saved: dict[str, Any],
    files: TensorFiles,
    updater: Updater,
    keep_settings: bool,
    saved_dtypes: Mapping[str, torch.dtype],
) -> None:
    """Set the state of the weights in ``saved_dtypes``. ``load_state_dict`` would cast it all."""

    def decode(value: Any, weight: Tensor | None) -> Any:
        device = "cpu" if weight is None else weight.device
        match value:
            case {"tensor": key}:
                # A copy, because the file may be deleted later.
                return files.read(key, weight).to(device, copy=True)
            case {"subclass": [name, flat]}:
                # Only a class that is loaded already, so that a file cannot make us import one.
                known = {_full_name(cls): cls for cls in _subclasses(Tensor)}
                return unflatten_subclass(known[name], *decode(flat, weight))
            case {"dict": items}:
                return {name: decode(x, weight) for name, x in items.items()}
            case {"tuple": items}:
                return tuple(decode(items, weight))
            case list():
                return [decode(x, weight) for x in value]
        return value

    optimizer, names = updater.optimizer, {x: name for name, x in updater.weights.items()}
    own_settings = inspect.signature(type(optimizer)).parameters if keep_settings else ()
    for group, options in zip(optimizer.param_groups, decode(saved["groups"], None), strict=True):
        group.update({key: value for key, value in options.items() if key not in own_settings})
        for weight in group["params"]:
            name = names.get(weight, "")  # a caller's optimizer may hold frozen ones
            if name not in saved_dtypes:
                continue
            state = state_in_dtype(decode(saved["state"][name], weight), saved_dtypes[name], weight)
            optimizer.state[weight] = state
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim and not is_shard(value):
                    state[key] = shard_like(weight, value)
            counts_on_device = group.get("fused") or group.get("capturable")
            if isinstance(state.get("step"), Tensor) and not counts_on_device:
                state["step"] = state["step"].cpu()


def _subclasses(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
