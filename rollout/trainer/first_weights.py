"""Checksums of the weights that a checkpoint does not hold, and that its run depends on."""

import hashlib
import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rollout.algorithms.algorithm import Algorithm
from rollout.distributed.fsdp import is_shard
from rollout.distributed.ranks import Ranks, all_gather
from rollout.internals.torch import flatten_subclass
from rollout.models.copying import named_weights
from rollout.trainer.tensor_files import own_part

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_NUMBERS_PER_SUM = 2**22


def checksums(algorithm: Algorithm, ranks: Ranks) -> dict[str, str]:
    """By what they are of, as a checkpoint and a message name that."""
    parts = {
        frozen_part_of(name): named_weights(x, trained=False)
        for name, x in algorithm.models.items()
    }
    for name, model in (("reference", algorithm.reference), ("teacher", algorithm.teacher)):
        if model is not None and not model.is_in_checkpoints:
            parts[f"the {name}'s weights"] = model.weights
    return {label: checksum(weights, ranks) for label, weights in parts.items()}


def frozen_part_of(model_name: str) -> str:
    return f"the frozen weights of {model_name}_model"


def checksum(weights: Mapping[str, Tensor], ranks: Ranks) -> str:
    """It is the same on any device and any number of ranks. Every rank must call this."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        weight = weights[name]
        own = _sums(own_part(weight, ranks) if ranks.size > 1 or is_shard(weight) else weight)
        packed, rows = zip(*all_gather(own, ranks), strict=True)
        digest.update(json.dumps([name, sum(packed), list(chain(*rows))]).encode())
    return digest.hexdigest()


def _sums(weight: Any) -> tuple[int, list[int]]:
    """One sum of a quantised weight, or else one of each row, as ranks hold whole rows."""
    if weight is None or hasattr(weight, "quant_state") or flatten_subclass(weight):
        return _sum_of_bits(weight), []
    if not weight.numel():
        return 0, []
    rows = _as_integers(weight).reshape(len(weight) if weight.ndim else 1, -1)
    parts = rows.split(_NUMBERS_PER_SUM // rows.shape[1] + 1)
    return 0, torch.cat([part.sum(1, dtype=torch.int64) for part in parts]).tolist()


def _as_integers(weight: Tensor) -> Tensor:
    return weight.detach().flatten().view(_INTEGERS[weight.element_size()])


def _sum_of_bits(weight: Any) -> int:
    """Its numbers, read as integers, and added up. Unlike floats, those add up in any order."""
    if weight is None:
        return 0
    if state := getattr(weight, "quant_state", None):  # devices round to 4 bits differently
        return _sum_of_bits(state.absmax)
    if flat := flatten_subclass(weight):
        return sum(map(_sum_of_bits, flat[0].values()))
    parts = _as_integers(weight).split(_NUMBERS_PER_SUM)
    return sum(int(part.sum(dtype=torch.int64)) for part in parts)
