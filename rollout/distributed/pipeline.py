"""The messages between the stages of a pipeline.

Hidden states go from each stage to the next, which knows their shape. The last stage sends what it
sampled to all the others, pickled and after its size.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.distributed.ranks import ALONE, Ranks


class StageLink:
    """This rank's connection to the other stages of its pipeline.

    ``ranks`` may hold several pipelines. Neighbouring ranks form one, so that it fits on one
    machine where it can. With one stage, each rank is a pipeline of its own.
    """

    def __init__(self, ranks: Ranks = ALONE, stages: int = 1) -> None:
        self.ranks, self.stages = ranks, stages
        self.pipeline, self.stage = divmod(ranks.rank, stages)
        self.pipelines = ranks.size // stages
        self.is_last = self.stage == stages - 1
        self._first_rank = ranks.rank - self.stage
        self._sends: dict[int, list[Any]] = defaultdict(list)  # under way, by micro-batch

    def send_to_next(self, tensor: Tensor, micro_batch: int, *values: object) -> None:
        """The next stage must receive the tensor first, and then any ``values``."""
        pickled = [part for value in values for part in _pickled(value)]
        self._send([tensor.contiguous(), *pickled], [self.ranks.rank + 1], micro_batch)

    def send_to_earlier(self, value: object, micro_batch: int) -> None:
        self._send(_pickled(value), range(self._first_rank, self.ranks.rank), micro_batch)

    def receive_from_previous(self, like: Tensor) -> Tensor:
        return self._receive(like, self.ranks.rank - 1)

    def receive_value(self, stage: int) -> Any:
        rank = self._first_rank + stage
        size = int(self._receive(torch.tensor([0], device="cpu"), rank))
        data = self._receive(torch.empty(size, dtype=torch.uint8, device="cpu"), rank)
        return pickle.loads(data.numpy().tobytes())

    def finish_sending(self, micro_batch: int) -> None:
        for request in self._sends.pop(micro_batch, ()):
            request.wait()

    def _send(self, tensors: list[Tensor], targets: Iterable[int], micro_batch: int) -> None:
        # One message under way per micro-batch bounds how far a stage can run ahead.
        self.finish_sending(micro_batch)
        self._sends[micro_batch] = [
            dist.isend(tensor, group=self.ranks.handle, group_dst=rank)
            for rank in targets
            for tensor in tensors
        ]

    def _receive(self, like: Tensor, rank: int) -> Tensor:
        tensor = like.new_empty(like.shape)
        dist.recv(tensor, group=self.ranks.handle, group_src=rank)
        return tensor


def _pickled(value: object) -> list[Tensor]:
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return [torch.tensor([len(data)], device="cpu"), data]
