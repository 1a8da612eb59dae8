"""From a config's optimizer and schedule to an ``Updater``."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rollout import components, live_objects
from rollout.components import COMPONENT, Node
from rollout.distributed.fsdp import is_shard, shard
from rollout.distributed.groups import Group
from rollout.errors import InputError
from rollout.train.updater import Updater

_TRIED_UPDATES = 10_000


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: Node
    schedule: Node | None
    updates: int  # in the whole run
    group_options: Mapping[str, Node]
    max_norm: float | None
    fp32_copies: bool

    def make_updater(self, models: Mapping[str, nn.Module]) -> Updater:
        updater = Updater(
            models,
            self._make_optimizer,
            group_options=self.group_options,
            make_schedule=self._make_schedule,
            max_norm=self.max_norm,
            fp32_copies=self.fp32_copies,
        )
        held = {weight for group in updater.optimizer.param_groups for weight in group["params"]}
        if live_objects.is_instance(self.optimizer) and not held >= {*updater.weights.values()}:
            updater.close()
            raise InputError(
                "optimizer lacks some of the weights to train. The run makes new ones for "
                "lora.rank, a value head and sharding. Pass its class instead, as in "
                'optimizer={"_component_": torch.optim.AdamW, "lr": 1e-5}'
            )
        return updater

    def try_out(self, device: torch.device, group: Group) -> None:
        """Run it on one small layer, so that a bad value is refused before the models load."""
        if live_objects.is_instance(self.optimizer):  # it is bound to the policy's weights
            return
        layer = nn.Linear(64, 64 * group.size, bias=False, device=device)
        if group.size > 1:
            shard([layer], device, group)
        updater = self.make_updater({"policy": layer})
        optimizer, layer.weight.grad = updater.optimizer, torch.ones_like(layer.weight)
        problem = f"optimizer: {self.optimizer[COMPONENT]} does not work on sharded weights"
        try:
            with components.blamed("optimizer", self.optimizer):
                optimizer.step()
        except InputError as error:
            if group.size > 1:
                error.prefix(f"{problem}, or with these arguments. ")
            raise
        if self.schedule is not None and updater.schedule is not None:
            with components.blamed("lr_scheduler", self.schedule):
                for _ in range(min(self.updates, _TRIED_UPDATES)):
                    updater.schedule.step()
        for state in optimizer.state[layer.weight].values():
            if is_shard(state) and type(state.to_local()) is not torch.Tensor:
                raise InputError(f"{problem}: its quantised state depends on the number of ranks")

    def _make_optimizer(self, groups: list[dict[str, Any]]) -> Any:
        if live_objects.is_instance(self.optimizer):
            return components.build("optimizer", self.optimizer)
        # The fused step is several times as fast, on a CPU too.
        component = components.resolve("optimizer", self.optimizer)
        is_adam = component in (torch.optim.Adam, torch.optim.AdamW)
        fused = {"fused": True} if is_adam and not self.optimizer.get("foreach") else {}
        return components.build("optimizer", self.optimizer, params=groups, **fused)

    def _make_schedule(self, optimizer: Any) -> Any:
        if self.schedule is None:
            return None
        supplied = {"optimizer": optimizer, "num_training_steps": self.updates}
        schedule = components.build("lr_scheduler", self.schedule, **supplied)
        if live_objects.is_instance(self.schedule) and schedule.optimizer is not optimizer:
            raise InputError("lr_scheduler belongs to another optimizer. Pass that one too.")
        return schedule
