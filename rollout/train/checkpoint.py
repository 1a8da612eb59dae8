"""Checkpoints: safetensors and JSON, keyed by parameter name. docs/training.md has the format.

Tensors are stored whole, so any number of ranks can resume. Every rank calls ``save`` and ``load``.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollout.distributed import groups as ranks
from rollout.distributed.fsdp import gather, is_shard, shard_like
from rollout.errors import require_version
from rollout.train import atomic
from rollout.train.updater import Updater

VERSION = 1
_FROM_THE_CONFIG = ("params", "lr", "initial_lr", "fused", "foreach", "capturable")


@dataclass(frozen=True)
class Progress:
    step: int
    seed: int  # with the step, it is the whole random state and the place in the data
    prompts: str  # their fingerprint


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def saved(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.glob("step_*") if path.name[5:].isdecimal()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def save(self, progress: Progress, updater: Updater, *, keep: int) -> None:
        optimizer, tensors = encode_optimizer(updater)
        weights = {name: _whole(x).contiguous() for name, x in updater.weights.items()}
        if ranks.rank() > 0:
            return
        for leftover in self.folder.glob(".step_*"):  # of a run that was killed
            shutil.rmtree(leftover)
        state = {"version": VERSION, **asdict(progress), "updates": updater.updates}
        with atomic.folder(self.folder / f"step_{progress.step:06}") as draft:
            save_file(weights, draft / "weights.safetensors")
            save_file(tensors, draft / "optimizer.safetensors")
            (draft / "state.json").write_text(json.dumps(state | {"optimizer": optimizer}))
        for old in self.saved()[:-keep]:
            atomic.remove(old)


def read_progress(path: Path) -> Progress:
    with _reading(path):
        state = _state(path)
        return Progress(state["step"], state["seed"], state["prompts"])


@torch.no_grad()
def load(path: Path, updater: Updater) -> None:
    with _reading(path):
        state = _state(path)
        with safe_open(path / "weights.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            wanted = {name: list(weight.shape) for name, weight in updater.weights.items()}
            for name in sorted(shapes | wanted):
                if shapes.get(name) != wanted.get(name):
                    raise ValueError(
                        f"cannot resume: {name} is {shapes.get(name, 'absent')} in {path}, and "
                        f"{wanted.get(name, 'absent')} in the model"
                    )
            for name, weight in updater.weights.items():
                weight.copy_(shard_like(weight, file.get_tensor(name)))
        updater.resume_at(state["updates"])
        with safe_open(path / "optimizer.safetensors", "pt") as file:
            _load_optimizer(state["optimizer"], file, updater)


def encode_optimizer(updater: Updater) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its state as JSON, and the tensors to which that refers."""
    optimizer, tensors, addresses = updater.optimizer, {}, set()

    def encode(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            value = _whole(value)
        if hasattr(value, "__tensor_flatten__"):  # such as torchao's 8-bit state
            names, context = value.__tensor_flatten__()
            parts = {name: getattr(value, name) for name in names}
            return {"subclass": [_full_name(type(value)), encode((parts, context), key)]}
        if isinstance(value, Tensor):
            is_shared = (address := value.untyped_storage().data_ptr()) in addresses
            addresses.add(address)
            tensors[key] = (value.clone() if is_shared else value).detach().contiguous()
            return {"tensor": key}
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"dict": {name: encode(x, f"{key}/{name}") for name, x in value.items()}}
        if isinstance(value, list | tuple):
            items = [encode(x, f"{key}/{index}") for index, x in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(f"optimizer: a checkpoint cannot hold {key}, a {type(value).__name__}")

    groups = [
        {key: value for key, value in group.items() if key not in _FROM_THE_CONFIG}
        for group in optimizer.param_groups
    ]
    state = {name: encode(optimizer.state.get(x, {}), name) for name, x in updater.weights.items()}
    return {"groups": encode(groups, "groups"), "state": state}, tensors


def _load_optimizer(saved: dict[str, Any], file: Any, updater: Updater) -> None:
    """``load_state_dict`` would cast all state to its parameter's dtype."""

    def decode(value: Any, device: torch.device | str) -> Any:
        match value:
            case {"tensor": key}:
                return file.get_tensor(key).to(device, copy=True)  # the file will be deleted
            case {"subclass": [name, inner]}:
                known = {_full_name(cls): cls for cls in _subclasses(Tensor)}  # imports nothing
                return known[name].__tensor_unflatten__(*decode(inner, device), None, None)
            case {"dict": items}:
                return {name: decode(x, device) for name, x in items.items()}
            case {"tuple": items}:
                return tuple(decode(items, device))
            case list():
                return [decode(x, device) for x in value]
        return value

    optimizer, names = updater.optimizer, {x: name for name, x in updater.weights.items()}
    for group, options in zip(optimizer.param_groups, decode(saved["groups"], "cpu"), strict=True):
        group.update(options)
        for weight in group["params"]:
            state = optimizer.state[weight] = decode(saved["state"][names[weight]], weight.device)
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim:
                    state[key] = shard_like(weight, value)
            counts_on_device = group.get("fused") or group.get("capturable")
            if isinstance(state.get("step"), Tensor) and not counts_on_device:
                state["step"] = state["step"].cpu()


def _whole(tensor: Tensor) -> Tensor:
    """Gathered tensors go to the first rank's CPU one by one, as no device may hold them all."""
    if not is_shard(tensor):
        return tensor.detach()
    whole = gather(tensor.detach())
    return whole.cpu() if ranks.rank() == 0 else torch.empty(0)


def _state(path: Path) -> dict[str, Any]:
    state = json.loads((path / "state.json").read_bytes())
    require_version(f"cannot resume: {path}", state["version"], VERSION)
    return state


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, SafetensorError, json.JSONDecodeError) as error:
        advice = " Remove it to go back to the one before." * (
            len(Checkpoints(path.parent).saved()) > 1
        )
        raise ValueError(f"cannot resume: {path} is damaged ({error!r}).{advice}") from error


def _subclasses(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
