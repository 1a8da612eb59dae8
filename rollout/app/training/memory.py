"""A training run's memory: estimates for its budgets, and the allocator's settings."""

import ctypes
import platform
from collections.abc import Mapping

import torch
from torch import nn

from rollout.app.config.budgets import Budgets, fix_budgets
from rollout.distributed.groups import Group
from rollout.engine.budget import memory_to_plan_with
from rollout.engine.live_model import LiveModel
from rollout.train.passes import activation_bytes


def fix_training_budgets(
    saved: Budgets,
    policy: LiveModel,
    trained: Mapping[str, nn.Module],
    group: Group,
    *,
    is_guided: bool,
    is_checkpointed: bool,
    fp32_copies: bool,
) -> Budgets:
    """Call it when every model is loaded, and before there is an optimizer.

    Args:
        trained: The models that get gradients, with the policy under the name ``policy``.
    """
    weights = [x for model in trained.values() for x in model.parameters() if x.requires_grad]
    copied = [x for x in weights if fp32_copies and x.dtype != torch.float32]
    count = sum(x.numel() for x in copied) // group.size
    weight_bytes = sum(x.numel() * x.dtype.itemsize for x in weights) // group.size
    copied_bytes = sum(x.numel() * x.dtype.itemsize for x in copied) // group.size
    # Adam has two numbers per weight. With an fp32 copy, they and the gradient's sum are in fp32.
    optimizer_bytes = 12 * count + 2 * (weight_bytes - copied_bytes)
    gradient_bytes = weight_bytes + 4 * count
    bytes_per_token = sum(
        activation_bytes(model, scalar=name != "policy", is_checkpointed=is_checkpointed)
        for name, model in trained.items()
        if not isinstance(model, nn.Linear)  # a value head keeps nothing of its own
    )
    # The other half is for the head's logits, the backward pass and fragmentation.
    for_activations = memory_to_plan_with(policy, optimizer_bytes + gradient_bytes) // 2
    return fix_budgets(
        saved,
        policy,
        group,
        is_guided=is_guided,
        reserved=optimizer_bytes,
        tokens_per_pass=max(for_activations // bytes_per_token, 1),
        settings=f"{optimizer_bytes:,} of optimizer state, {bytes_per_token:,} per trained token",
    )


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault gigabytes in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # the names of two of mallopt's parameters
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
