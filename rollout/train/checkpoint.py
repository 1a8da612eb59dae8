"""Checkpoints: safetensors and JSON, keyed by parameter name. docs/training.md has the format.

Tensors are stored whole, so any number of ranks can resume. Every rank calls ``save`` and ``load``.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rollout.distributed.fsdp import gather_whole, is_shard, shard_like
from rollout.distributed.groups import ALONE, Group
from rollout.errors import BadInput, InputError, require_version
from rollout.train import atomic
from rollout.train.optimizer_state import decode_optimizer, encode_optimizer
from rollout.train.updater import Updater

VERSION = 1
_WEIGHTS, _OPTIMIZER, _STATE = "weights.safetensors", "optimizer.safetensors", "state.json"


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
        return list(self.by_step().values())

    def by_step(self) -> dict[int, Path]:
        paths = {path.name.removeprefix("step_"): path for path in self.folder.glob("step_*")}
        return dict(sorted((int(step), path) for step, path in paths.items() if step.isdecimal()))

    def save(self, progress: Progress, updater: Updater) -> None:
        whole = partial(_whole_on_first, group=self._group)
        optimizer, tensors = encode_optimizer(updater, whole)
        weights = {name: whole(weight).contiguous() for name, weight in updater.weights.items()}
        if not self._group.is_first:
            return
        for leftover in self.folder.glob(".step_*"):  # of a run that was killed
            shutil.rmtree(leftover)
        state = {"version": VERSION, **asdict(progress), "updates": updater.updates}
        state["optimizer"] = optimizer
        with atomic.folder(self.folder / f"step_{progress.step:06}") as draft:
            save_file(weights, draft / _WEIGHTS)
            save_file(tensors, draft / _OPTIMIZER)
            (draft / _STATE).write_text(json.dumps(state | {"sha256": _checksums(draft, state)}))

    def prune(self, keep: int, best: Path | None = None) -> None:
        """Delete all but ``best`` and the newest ``keep``. The newest must have proved usable."""
        for old in self.saved()[:-keep] if self._group.is_first else ():
            if old != best:
                atomic.remove(old)

    def require_can_hold(self, updater: Updater) -> None:
        """Refuse an optimizer whose state a checkpoint cannot hold."""
        encode_optimizer(updater, partial(_whole_on_first, group=self._group))


def find(path: Path, where: str = "resume_from_checkpoint") -> Path:
    """The checkpoint ``path``, or the newest one if it is a run's folder or its ``checkpoints``."""
    if (path / _STATE).is_file():
        return path
    found = Checkpoints(path / "checkpoints").saved() or Checkpoints(path).saved()
    if found:
        return found[-1]
    others = ", ".join(other.name for other in Checkpoints(path.parent).saved())
    hint = f" Its folder has {others}." if others else ""
    raise InputError(f"{where}: there is no checkpoint in {path}.{hint}")


def run_folder(path: Path) -> Path:
    """The ``output_dir`` of the run that a checkpoint lies in, or else the checkpoint's folder."""
    return path.parents[1] if path.parent.name == "checkpoints" else path


def verify(path: Path) -> None:
    """Refuse a checkpoint that has changed since it was written. An older one has no checksums."""
    with _reading(path):
        state = _read_state(path)
        if (expected := state.pop("sha256", None)) is not None:
            for name, checksum in _checksums(path, state).items():
                if checksum != expected[name]:
                    raise _damaged(path, f"the checksum of {name} is wrong")


def read_progress(path: Path) -> Progress:
    with _reading(path):
        state = _read_state(path)
        return Progress(state["step"], state["seed"], state["prompts"])


@torch.no_grad()
def load(path: Path, updater: Updater, *, keep_settings: bool = False) -> None:
    """Set the weights and the optimizer of ``updater`` to those of a checkpoint.

    With ``keep_settings``, the optimizer keeps its own arguments, such as ``weight_decay``.
    """
    with _reading(path):
        state = _read_state(path)
        _load_weights(path, updater.weights)
        updater.resume_at(state["updates"])
        with safe_open(path / _OPTIMIZER, "pt") as file:
            decode_optimizer(state["optimizer"], file.get_tensor, updater, keep_settings)


def load_policy(path: Path, policy: nn.Module) -> None:
    """Set the policy's trained weights to those of a checkpoint."""
    weights = {name: x for name, x in policy.named_parameters("policy") if x.requires_grad}
    with _reading(path):
        _load_weights(path, weights, prefix="policy.")


@torch.no_grad()
def _load_weights(path: Path, weights: Mapping[str, Tensor], prefix: str = "") -> None:
    with safe_open(path / _WEIGHTS, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        saved = {name: file.get_slice(name).get_shape() for name in names}
        _require_same_shapes(saved, weights, path)
        for name, weight in weights.items():
            weight.copy_(shard_like(weight, file.get_tensor(name)))


def _require_same_shapes(saved: dict[str, Any], weights: Mapping[str, Tensor], path: Path) -> None:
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


def _checksums(path: Path, state: dict[str, Any]) -> dict[str, str]:
    """By file. That of the state covers all of it but the checksums themselves."""
    checksums = {_STATE: hashlib.sha256(json.dumps(state).encode()).hexdigest()}
    for name in (_WEIGHTS, _OPTIMIZER):
        with (path / name).open("rb") as file:
            checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _read_state(path: Path) -> dict[str, Any]:
    state = json.loads((path / _STATE).read_bytes())
    require_version(f"cannot resume: {path}", state["version"], VERSION)
    return state


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise _damaged(path, repr(error)) from error


def _damaged(path: Path, problem: str) -> InputError:
    found = Checkpoints(path.parent).saved()
    earlier = found[: found.index(path)] if path in found else []
    advice = f" Remove it to go back to the one before, {earlier[-1]}." if earlier else ""
    return InputError(f"cannot resume: {path} is damaged ({problem}).{advice}")
