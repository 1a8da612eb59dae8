"""How much a session may hold at once."""

import os
from dataclasses import dataclass

import torch

from rollout.engine.options import EngineOptions
from rollout.models.shadow import Shadow


@dataclass(frozen=True)
class Budget:
    rows: int
    branches: int  # a guided row has two
    cache_tokens: int
    prefill_tokens: int  # in one forward, which bounds its activations
    can_copy_weights: bool  # whether there is memory for prepacked copies of the weights

    def rows_with(self, branches_per_row: int) -> int:
        """How many rows can run at once, if each has so many branches."""
        return min(self.rows, self.branches // branches_per_row)


def plan_budget(model: Shadow, options: EngineOptions) -> Budget:
    """The caller's limits, with defaults from the device's total memory and the model's size.

    Free memory would suit better, but it varies between runs, and the rounding would vary with it.
    """
    on_cpu, spare = model.device.type == "cpu", spare_memory(model)
    if options.max_batch_size is not None:
        rows, branches = options.max_batch_size, 2 * options.max_batch_size
    else:
        # The sampler holds about eight fp32 copies of a step's logits, and gets a sixteenth.
        affordable = spare // 16 // (8 * 4 * model.vocab_size)
        rows = min(max(affordable, 1), 128 if on_cpu else 512)
        branches = max(rows, 2)
    default_cache_tokens = max(spare // 4 // bytes_per_cached_token(model), 1)
    copy_bytes = model.weight_bytes * 4 // model.dtype.itemsize  # they may be prepacked as fp32
    return Budget(
        rows=rows,
        branches=branches,
        cache_tokens=options.max_cache_tokens or default_cache_tokens,
        prefill_tokens=512 if on_cpu else 8192,
        can_copy_weights=on_cpu and copy_bytes <= spare // 3,
    )


def spare_memory(model: Shadow) -> int:
    """The bytes that the weights leave on their device."""
    return max(total_memory(model.device) - model.weight_bytes, 0)


def bytes_per_cached_token(model: Shadow) -> int:
    return 2 * len(model.own_layers) * model.kv_width * model.dtype.itemsize


def total_memory(device: torch.device) -> int:
    """The device's bytes. The processes that torchrun starts on one machine share its CPU's."""
    if device.type == "cpu":
        import psutil  # a GPU does without it

        return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return torch.accelerator.get_memory_info(device)[1]


def free_memory(device: torch.device) -> int:
    """The bytes that can be allocated right now. Only refusals may depend on it, never results."""
    if device.type == "cpu":
        import psutil

        return psutil.virtual_memory().available
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached
