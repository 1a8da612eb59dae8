"""The models that a run reads and never trains: the reference of the KL term, and a teacher."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from rollout.distributed.fsdp import Sharding
from rollout.models import library_of
from rollout.models.copying import named_weights
from rollout.result import Rollouts
from rollout.scoring.score import score


class Frozen:
    """A call gives the logprobs under ``model``, with the same replays as the policy's."""

    is_in_checkpoints = False  # or else those hold only a checksum of ``weights``

    def __init__(self, model: nn.Module, *, batch_invariant: bool = False) -> None:
        self._model, self._batch_invariant = model, batch_invariant
        self.weights: dict[str, Tensor] = dict(model.named_parameters())

    @torch.no_grad()
    def __call__(self, out: Rollouts) -> Tensor:
        # With free routing, rounding alone would give an unchanged policy a KL.
        return score(self._model, out, batch_invariant=self._batch_invariant, replay=True)


class OtherModel(Frozen):
    """A teacher or a reference that may be another kind of model, and chooses its own experts."""

    def __call__(self, out: Rollouts) -> Tensor:
        return super().__call__(replace(out, routing=None))


class Reference(Frozen):
    """The policy as it is now. It shares the frozen weights, and keeps the values of the others.

    Make it before the policy is trained or resumed, and after it is sharded.
    """

    def __init__(self, policy: nn.Module, *, batch_invariant: bool = False) -> None:
        super().__init__(policy, batch_invariant=batch_invariant)
        # Adapters are small, and new ones would be other numbers.
        self.is_in_checkpoints = library_of(policy).training.has_adapters(policy)
        self._to_swap: dict[str, Tensor] = {}
        if Sharding(policy).is_sharded:
            # Two models cannot share shards, so the values take turns in the policy's own.
            self._to_swap = named_weights(policy, trained=True)
            self.weights = {name: x.detach().clone() for name, x in self._to_swap.items()}
        else:
            frozen = {id(x): x for x in policy.parameters() if not x.requires_grad}
            self._model = copy.deepcopy(policy, frozen)
            self.weights = named_weights(self._model, trained=True)
            self._model.requires_grad_(False)

    @torch.no_grad()
    def __call__(self, out: Rollouts) -> Tensor:
        self._swap()
        try:
            return super().__call__(out)
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, weight in self._to_swap.items():
            values = weight.clone()
            weight.copy_(self.weights[name])
            self.weights[name].copy_(values)
