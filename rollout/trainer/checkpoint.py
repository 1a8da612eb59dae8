"""Checkpoints: safetensors and JSON, keyed by parameter name. docs/checkpoints.md has the format.

Each rank writes its own shards, and any number of ranks can resume. Every rank calls ``save`` and
``load``. ``torch.distributed.checkpoint`` would do the like, but it reads its metadata with pickle.
"""

import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor, nn

from rollout.distributed.ranks import (
    ALONE,
    Ranks,
    all_gather,
    broadcast,
    receive,
    run_on_first,
    send,
)
from rollout.errors import BadInput, InputError, require_version
from rollout.files import new_folder, remove_folder, sync, writing
from rollout.trainer.optimizer_state import decode_optimizer, encode_optimizer
from rollout.trainer.tensor_files import TensorFiles, file_name, own_part
from rollout.trainer.updater import Updater

# Version 2 says nothing of the weights that it lacks, and has no reference and no stop tokens.
# Version 1 also has whole tensors, and no checksums, place in the data or unfinished groups.
VERSION = 3
_REFERENCE = "reference"
_WEIGHTS, _OPTIMIZER, _STATE, _UNFINISHED = "weights", "optimizer", "state.json", "unfinished.json"


@dataclass(frozen=True)
class Progress:
    step: int
    seed: int  # with the step, it is the whole random state
    prompts: str  # their fingerprint
    place: int | None = None  # how many prompts the run has drawn. In version 1, a batch per step
    # Checksums of the weights that the run depends on and the checkpoint lacks, by what they are.
    first_weights: dict[str, str] = field(default_factory=dict)
    stop_tokens: list[int] | None = None
    left_out: list[int] = field(default_factory=list)  # the prompts that are also held out
    # For each part of the data: its ``prompts``' fingerprint, and how many had been drawn ``first``
    # when ``place`` was 0, and have been ``drawn`` now.
    parts: list[dict[str, Any]] = field(default_factory=list)
    planned_updates: int | None = None  # so far, had no step lost any samples
    # The names of the agents that have returned a number, by the keys of their parts and sets.
    agents_with_numbers: dict[str, str] = field(default_factory=dict)

    def planned_updates_at(self, step: int, per_step: int) -> int:
        """An earlier stage may have had another number of updates in a step."""
        so_far = self.step * per_step if self.planned_updates is None else self.planned_updates
        return so_far + (step - self.step) * per_step

    def require_first_weights(self, found: Mapping[str, str], path: Path) -> None:
        for name, checksum in found.items():
            if self.first_weights.get(name, checksum) != checksum:
                raise InputError(
                    f"cannot use {path}: {name} are not those that its run began with. Load the "
                    "model as the run first got it, and not as it has been trained."
                )


class Checkpoints:
    """A folder of checkpoints, which the first rank of ``ranks`` looks after."""

    def __init__(self, folder: Path, ranks: Ranks = ALONE) -> None:
        self.folder, self._ranks = folder, ranks

    def saved(self) -> list[Path]:
        """The checkpoints, oldest first."""
        return list(self.by_step().values())

    def by_step(self) -> dict[int, Path]:
        paths = {path.name.removeprefix("step_"): path for path in self.folder.glob("step_*")}
        return dict(sorted((int(step), path) for step, path in paths.items() if step.isdecimal()))

    def save(
        self,
        progress: Progress,
        updater: Updater,
        unfinished: Sequence[Any] = (),
        reference: Mapping[str, Tensor] | None = None,
    ) -> None:
        """``unfinished`` has the groups of partial rollouts, and ``reference`` its own adapters."""
        ranks = self._ranks
        optimizer, moments = encode_optimizer(updater, ranks)
        tensors = {_WEIGHTS: _own_parts(updater.weights, ranks), _OPTIMIZER: moments}
        if reference:
            tensors[_REFERENCE] = _own_parts(reference, ranks)
        files = {file_name(name, ranks.rank, ranks.size): x for name, x in tensors.items()}
        state = {"version": VERSION, **asdict(progress), "updates": updater.updates}
        state |= {"ranks": ranks.size, "optimizer": optimizer}
        path = self.folder / f"step_{progress.step:06}"
        with ExitStack() as stack:
            draft = path.with_name(f".{path.name}.new")
            if ranks.is_first:
                for leftover in self.folder.glob(".step_*"):  # of a run that was killed
                    shutil.rmtree(leftover)
                stack.enter_context(new_folder(path, draft))
                (draft / _UNFINISHED).write_text(json.dumps(unfinished))
            with writing(path):
                checksums = _write_on_each_rank(files, draft, ranks)
            if ranks.is_first:
                checksums[_STATE] = _state_checksum(state)
                checksums[_UNFINISHED] = _checksum(draft / _UNFINISHED)
                (draft / _STATE).write_text(json.dumps(state | {"sha256": checksums}))

    def prune(self, keep: int, best: Path | None = None) -> None:
        """Delete all but ``best`` and the newest ``keep``. The newest must have proved usable."""
        if not self._ranks.is_first:
            return
        for old in self.saved()[:-keep]:
            if old != best:
                remove_folder(old)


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
    """Refuse a checkpoint that has changed since it was written. Version 1 has no checksums."""
    with _reading(path):
        state = _read_state(path)
        checksums = dict(state.pop("sha256", {}))
        if state["version"] > 1 or checksums:
            files = {x.name for x in path.glob("*.safetensors")} | {_STATE}
            if lacking := (files | {x.name for x in path.glob(_UNFINISHED)}) - checksums.keys():
                raise _damaged(path, f"it has no checksum of {min(lacking)}")
        for name, expected in checksums.items():
            checksum = _state_checksum(state) if name == _STATE else _checksum(path / name)
            if checksum != expected:
                raise _damaged(path, f"the checksum of {name} is wrong")


def read_progress(path: Path) -> Progress:
    with _reading(path):
        state = _read_state(path)
        return Progress(**{x.name: state[x.name] for x in fields(Progress) if x.name in state})


def read_unfinished(path: Path) -> list[Any]:
    with _reading(path):
        has_file = _read_state(path)["version"] > 1
        return json.loads((path / _UNFINISHED).read_bytes()) if has_file else []


@torch.no_grad()
def load(path: Path, updater: Updater, *, keep_settings: bool = False) -> None:
    """Set the weights and the optimizer of ``updater`` to those of a checkpoint.

    With ``keep_settings``, the optimizer keeps its own arguments, such as ``weight_decay``.
    """
    with _reading(path):
        state = _read_state(path)
        dtypes = _load_weights(path, updater.weights)
        updater.resume_at(state["updates"])
        files = TensorFiles(path, _OPTIMIZER, state.get("ranks", 1))
        decode_optimizer(state["optimizer"], files, updater, keep_settings, dtypes)


def load_reference(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Set the reference's adapters to those of a checkpoint, if it has any."""
    if weights and any(path.glob(f"{_REFERENCE}*.safetensors")):
        with _reading(path):
            _load_weights(path, weights, name=_REFERENCE)


def load_policy(path: Path, policy: nn.Module) -> None:
    """Set the policy's trained weights to those of a checkpoint."""
    weights = {name: x for name, x in policy.named_parameters("policy") if x.requires_grad}
    with _reading(path):
        _load_weights(path, weights, prefix="policy.")


@torch.no_grad()
def _load_weights(
    path: Path, weights: Mapping[str, Tensor], prefix: str = "", name: str = _WEIGHTS
) -> dict[str, torch.dtype]:
    """Returns the dtype in which each was saved."""
    state, dtypes = _read_state(path), {}
    files = TensorFiles(path, name, state.get("ranks", 1))
    saved = {key: shape for key, shape in files.shapes.items() if key.startswith(prefix)}
    if state["version"] < 3:  # some families' experts had no adapters then. They start anew
        is_new = {key for key in weights.keys() - saved if re.search(r"experts.*\.lora_", key)}
        weights = {key: x for key, x in weights.items() if key not in is_new}
    wanted = {key: list(weight.shape) for key, weight in weights.items()}
    for key in sorted(saved | wanted):
        if saved.get(key) != wanted.get(key):
            raise InputError(
                f"cannot resume: {key} is {saved.get(key, 'absent')} in {path}, and "
                f"{wanted.get(key, 'absent')} in the model"
            )
    for key, weight in weights.items():
        values = files.read(key, like=weight)
        weight.copy_(values)
        dtypes[key] = values.dtype
    return dtypes


def _own_parts(weights: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    parts = {name: own_part(weight, ranks) for name, weight in weights.items()}
    return {name: part.contiguous() for name, part in parts.items() if part is not None}


def _write_on_each_rank(
    files: Mapping[str, dict[str, Tensor]], draft: Path, ranks: Ranks
) -> dict[str, str]:
    """Returns all the files' checksums. A rank that cannot see ``draft`` sends its files."""
    mark = broadcast(f".{secrets.token_hex(8)}", ranks)
    run_on_first((draft / mark).touch, ranks)
    can_write = all_gather((draft / mark).exists(), ranks)
    checksums = {}
    if can_write[ranks.rank]:
        for name, tensors in files.items():
            save_file(tensors, draft / name)
            sync(draft / name)
            checksums[name] = _checksum(draft / name)
    else:
        send({name: save(tensors) for name, tensors in files.items()}, 0, ranks)
    if ranks.is_first:
        senders = [rank for rank in range(ranks.size) if not can_write[rank]]
        for rank in senders:
            for name, data in receive(rank, ranks).items():
                (draft / name).write_bytes(data)
                checksums[name] = _checksum(draft / name)
    by_rank = all_gather(checksums, ranks)
    if ranks.is_first:
        (draft / mark).unlink()
    return {name: checksum for each in by_rank for name, checksum in each.items()}


def _state_checksum(state: dict[str, Any]) -> str:
    """It covers all of the state but the checksums themselves."""
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
