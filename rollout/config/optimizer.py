"""From a config's optimizer and schedule to an ``Updater``."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rollout.config import components
from rollout.config.train_config import TrainConfig
from rollout.distributed.fsdp import is_shard, shard
from rollout.distributed.ranks import Ranks
from rollout.errors import InputError
from rollout.kernels.device import tensor_bytes
from rollout.trainer.checkpoint import Progress
from rollout.trainer.updater import Updater

_TRIED_UPDATES = 10_000


def build_updater(
    cfg: TrainConfig, models: Mapping[str, nn.Module], start: Progress | None, **by_model: Any
) -> Updater:
    """``by_model`` has, under a model's name, the optimizer's arguments that apply to it alone."""
    node = cfg.optimizer

    def make_optimizer(groups: list[dict[str, Any]]) -> Any:
        # The fused step is several times as fast, on a CPU too.
        is_adam = components.resolve("optimizer", node) in (torch.optim.Adam, torch.optim.AdamW)
        fused = {"fused": True} if is_adam and not node.get("foreach") else {}
        return components.build("optimizer", node, params=groups, **fused)

    def make_schedule(optimizer: Any) -> Any:
        if cfg.lr_scheduler is None:
            return None
        supplied = {"optimizer": optimizer, "num_training_steps": _updates(cfg, start)}
        schedule = components.build("lr_scheduler", cfg.lr_scheduler, **supplied)
        if components.is_instance(cfg.lr_scheduler) and schedule.optimizer is not optimizer:
            raise InputError("lr_scheduler belongs to another optimizer. Pass that one too.")
        return schedule

    updater = Updater(
        models,
        make_optimizer,
        group_options=by_model,
        make_schedule=make_schedule,
        max_norm=cfg.training.clip_grad_norm,
        fp32_copies=cfg.training.fp32_master_weights,
    )
    held = {weight for group in updater.optimizer.param_groups for weight in group["params"]}
    if components.is_instance(node) and not held >= {*updater.weights.values()}:
        updater.close()
        raise InputError(
            "optimizer lacks some of the weights to train. The run makes new ones for "
            "lora.rank, a value head and sharding. Pass its class instead, as in "
            'optimizer={"_component_": torch.optim.AdamW, "lr": 1e-5}'
        )
    return updater


def try_out(cfg: TrainConfig, device: torch.device, ranks: Ranks) -> float:
    """Run it on one small layer, so that a bad value is refused before the models load.

    Returns the size of its state on the device, as a multiple of the weights'.
    """
    if components.is_instance(cfg.optimizer):  # it is bound to the policy's weights
        return 2 * isinstance(components.build("optimizer", cfg.optimizer), torch.optim.Adam)
    layer = nn.Linear(64, 64 * ranks.size, bias=False, device=device)
    if ranks.size > 1:
        shard([layer], device, ranks)
    updater = build_updater(cfg, {"policy": layer}, None)
    optimizer, layer.weight.grad = updater.optimizer, torch.ones_like(layer.weight)
    problem = f"optimizer: {components.name_of(cfg.optimizer)} does not work on sharded weights"
    try:
        with components.blamed("optimizer", cfg.optimizer):
            optimizer.step()
    except InputError as error:
        if ranks.size > 1:
            error.prefix(f"{problem}, or with these arguments. ")
        raise
    if cfg.lr_scheduler is not None and updater.schedule is not None:
        with components.blamed("lr_scheduler", cfg.lr_scheduler):
            for _ in range(min(_updates(cfg, None), _TRIED_UPDATES)):
                updater.schedule.step()
    states = [x for x in optimizer.state[layer.weight].values() if getattr(x, "ndim", 0)]
    for state in states:
        if is_shard(state) and type(state.to_local()) is not torch.Tensor:
            raise InputError(f"{problem}: its quantised state depends on the number of ranks")
    on_device = [x for x in states if x.device.type == device.type]
    return sum(map(tensor_bytes, on_device)) / tensor_bytes(layer.weight)


def _updates(cfg: TrainConfig, start: Progress | None) -> int:
    """In the whole run, with any earlier stages."""
    per_step = cfg.training.updates_per_step(cfg.collecting.batch_size * cfg.sampling.n)
    steps = cfg.training.max_steps or 1
    return max(start.planned_updates_at(steps, per_step), 1) if start else steps * per_step
