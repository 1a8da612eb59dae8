"""Checkpoints: safetensors and JSON, keyed by parameter name. docs/training.md has the format.

Tensors are stored whole, so any number of ranks can resume. Every rank calls ``save`` and ``load``.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollout.distributed.fsdp import gather_whole, is_shard, shard_like
from rollout.distributed.groups import ALONE, Group
from rollout.errors import BadInput, InputError, require_version
from rollout.train import atomic
from rollout.train.optimizer_state import decode_optimizer, encode_optimizer
from rollout.train.updater import Updater

VERSION = 1


@dataclass(frozen=True)
class Progress:
    step: int
    seed: int  # with the step, it is the whole random state and the place in the data
    prompts: str  # their fingerprint


class Checkpoints:
    """A folder of checkpoints, to which the first rank of ``group`` writes."""

    def __init__(self, folder: Path, group: Group = ALONE) -> None:
        self.folder, self._group = folder, group

    def saved(self) -> list[Path]:
        """The checkpoints, oldest first."""
        steps = {path: path.name.removeprefix("step_") for path in self.folder.glob("step_*")}
        found = [path for path, step in steps.items() if step.isdecimal()]
        return sorted(found, key=lambda path: int(steps[path]))

    def save(self, progress: Progress, updater: Updater, *, keep: int) -> None:
        """Write a checkpoint, and then delete all but the newest ``keep``."""
        whole = partial(_whole_on_first, group=self._group)
        optimizer, tensors = encode_optimizer(updater, whole)
        weights = {name: whole(weight).contiguous() for name, weight in updater.weights.items()}
        if not self._group.is_first:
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

    def require_can_hold(self, updater: Updater) -> None:
        """Refuse an optimizer whose state a checkpoint cannot hold."""
        encode_optimizer(updater, partial(_whole_on_first, group=self._group))


def read_progress(path: Path) -> Progress:
    with _reading(path):
        state = _read_state(path)
        return Progress(state["step"], state["seed"], state["prompts"])


@torch.no_grad()
def load(path: Path, updater: Updater) -> None:
    """Set the weights and the optimizer of ``updater`` to those of a checkpoint."""
    with _reading(path):
        state = _read_state(path)
        with safe_open(path / "weights.safetensors", "pt") as file:
            _require_same_shapes(file, updater.weights, path)
            for name, weight in updater.weights.items():
                weight.copy_(shard_like(weight, file.get_tensor(name)))
        updater.resume_at(state["updates"])
        with safe_open(path / "optimizer.safetensors", "pt") as file:
            decode_optimizer(state["optimizer"], file.get_tensor, updater)


def _require_same_shapes(file: Any, weights: dict[str, Tensor], path: Path) -> None:
    saved = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    wanted = {name: list(weight.shape) for name, weight in weights.items()}
    for name in sorted(saved | wanted):
        if saved.get(name) != wanted.get(name):
            raise InputError(
                f"cannot resume: {name} is {saved.get(name, 'absent')} in {path}, and "
                f"{wanted.get(name, 'absent')} in the model"
            )


def _whole_on_first(tensor: Tensor, group: Group) -> Tensor:
    """Gathered tensors go to the first rank's CPU one by one, as no device may hold them all."""
    if not is_shard(tensor):
        return tensor.detach()
    whole = gather_whole(tensor.detach())
    return whole.cpu() if group.is_first else torch.empty(0)


def _read_state(path: Path) -> dict[str, Any]:
    state = json.loads((path / "state.json").read_bytes())
    require_version(f"cannot resume: {path}", state["version"], VERSION)
    return state


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        has_another = len(Checkpoints(path.parent).saved()) > 1
        advice = " Remove it to go back to the one before." if has_another else ""
        raise InputError(f"cannot resume: {path} is damaged ({error!r}).{advice}") from error
