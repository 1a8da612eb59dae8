"""Named tensors in safetensors files, of which each rank writes and reads just its own part.

One rank writes ``NAME.safetensors``. Several write ``NAME-00001-of-00004.safetensors`` and so on.
A sharded tensor is then the pieces in those files, joined along the first dimension in their order.
Any other tensor is whole in the first file.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rollout.distributed.fsdp import gather_whole, is_shard, rows_of_rank
from rollout.distributed.ranks import Ranks


def file_name(name: str, rank: int, count: int) -> str:
    part = f"-{rank + 1:05}-of-{count:05}" if count > 1 else ""
    return f"{name}{part}.safetensors"


def own_part(tensor: Any, ranks: Ranks) -> Tensor | None:
    """What this rank stores of a tensor, if anything. Every rank must ask."""
    if is_shard(tensor) and tensor.placements[0].is_shard(0):
        return tensor.detach().to_local()
    whole = gather_whole(tensor.detach())
    return whole if ranks.is_first else None


class TensorFiles:
    """The tensors that so many ranks have written under ``name``."""

    def __init__(self, folder: Path, name: str, ranks: int) -> None:
        self._files = [safe_open(folder / file_name(name, x, ranks), "pt") for x in range(ranks)]
        self._pieces: dict[str, list[Any]] = {}
        for file in self._files:
            for key in file.keys():  # noqa: SIM118
                self._pieces.setdefault(key, []).append(file.get_slice(key))
        self.shapes = {key: self._shape(key) for key in self._pieces}

    def read(self, key: str, like: Any = None) -> Tensor:
        """A tensor with the shape of the shard ``like`` is read in part, and sharded as that is."""
        shape = self.shapes[key]
        if is_shard(like) and shape == list(like.shape):
            from torch.distributed.tensor import DTensor

            mesh = like.device_mesh
            own = self._rows(key, rows_of_rank(shape[0], mesh.get_local_rank(), mesh.size()))
            layout = {"shape": like.shape, "stride": like.stride()}
            return DTensor.from_local(own.to(like.device), mesh, like.placements, **layout)
        if len(self._pieces[key]) == 1:
            return self._files[0].get_tensor(key)
        return self._rows(key, range(shape[0]))

    def _shape(self, key: str) -> list[int]:
        first, *others = (piece.get_shape() for piece in self._pieces[key])
        return [first[0] + sum(shape[0] for shape in others), *first[1:]] if others else first

    def _rows(self, key: str, rows: range) -> Tensor:
        parts, offset = [], 0
        for piece in self._pieces[key]:
            length = piece.get_shape()[0]
            start, stop = max(rows.start - offset, 0), min(rows.stop - offset, length)
            if start < stop:
                parts.append(piece[start:stop])
            offset += length
        return torch.cat(parts) if parts else self._pieces[key][0][:1][:0]
