"""The weights that a run reads and never trains: the reference's, the teacher's and any base's."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from rollout.app.loading import Loader
from rollout.app.training.policy import has_adapters
from rollout.components.models import ModelSource
from rollout.distributed.groups import Group
from rollout.train import first_weights
from rollout.train.reference import Reference
from rollout.train.scoring import score
from rollout.train.step import Scorer

_REFERENCE = "the reference's weights"


@dataclass
class FrozenWeights:
    """Loads them, and notes what a checkpoint needs to know of them, as it does not hold them."""

    loader: Loader
    group: Group
    checksums: dict[str, str] = field(default_factory=dict)
    reference_adapters: dict[str, Any] = field(default_factory=dict)

    def note_base_of(self, name: str, trained: nn.Module) -> None:
        self._note(first_weights.frozen_part_of(name), first_weights.frozen_weights(trained))

    def copy_reference(self, policy: nn.Module, *, batch_invariant: bool) -> Scorer:
        reference = Reference(policy, batch_invariant=batch_invariant)
        if has_adapters(policy):  # they are small, and new ones would be other numbers
            self.reference_adapters = reference.weights
        else:
            self._note(_REFERENCE, reference.weights)
        return reference

    def load_reference(self, source: ModelSource, *, batch_invariant: bool) -> Scorer:
        model = self.loader.load(source.without_output_dir(), to_shard=True)
        model = self.loader.shard(model.requires_grad_(False))
        weights = first_weights.frozen_weights(model)
        # A builder's adapters are random, and have no effect.
        self._note(_REFERENCE, {k: x for k, x in weights.items() if ".lora_" not in k})
        return partial(score, model, batch_invariant=batch_invariant)

    def load_teacher(self, source: ModelSource) -> Scorer:
        model = self.loader.shard(self.loader.load_teacher(source))
        self._note("the teacher's weights", dict(model.named_parameters()))
        return partial(score, model)

    def _note(self, label: str, weights: dict[str, Any]) -> None:
        self.checksums[label] = first_weights.checksum(weights, self.group)
