"""How much one call may hold at once."""

import os
from dataclasses import dataclass

import torch

from rollout.engine.options import EngineOptions
from rollout.models.shadow import Adapter


@dataclass(frozen=True)
class Budget:
    rows: int
    cache_tokens: int
    prefill_tokens: int  # in one forward, which bounds its activations
    copy_weights: bool  # whether packed copies of the weights have room


def plan_budget(model: Adapter, options: EngineOptions, halves: int = 1) -> Budget:
    """The caller's limits, with defaults from the device's total memory and the model's size.

    Free memory would suit better, but it varies between runs, and with it would the rounding.
    """
    on_cpu = model.device.type == "cpu"
    spare = spare_memory(model)
    # The sampler holds about eight fp32 copies of a step's logits.
    rows = min(max(spare // 16 // (32 * model.vocab_size), 1), 128 if on_cpu else 512)
    rows = max(rows // halves, 1)  # with guidance, a row is two sequences
    copy_bytes = model.weight_bytes * 4 // model.dtype.itemsize  # they may be packed as fp32
    return Budget(
        rows=options.max_batch_size or rows,
        cache_tokens=options.max_cache_tokens or max(spare // 4 // token_bytes(model), 1),
        prefill_tokens=512 if on_cpu else 8192,
        copy_weights=on_cpu and copy_bytes <= spare // 3,
    )


def spare_memory(model: Adapter) -> int:
    return max(total_memory(model.device) - model.weight_bytes, 0)


def token_bytes(model: Adapter) -> int:
    """In the cache."""
    return 2 * len(model.held) * model.kv_width * model.dtype.itemsize


def total_memory(device: torch.device) -> int:
    """The processes that torchrun starts on one machine share its CPU's."""
    if device.type == "cpu":
        import psutil  # a GPU does without it

        return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return torch.accelerator.get_memory_info(device)[1]
