"""How much a session may hold at once, and the refusal of work that cannot fit in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rollout.cache.device_table import graph_bytes
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions
from rollout.errors import InputError, OptionName
from rollout.kernels import cuda
from rollout.kernels.device import free_memory, total_memory
from rollout.models.shadow import Shadow

# If rows can stop, their limit may be far above any real length. They count as this long.
LIKELY_LENGTH = 256
# What a row holds until the result is built, and then in the result.
_BYTES_PER_ROW, _BYTES_PER_PROMPT_TOKEN, _BYTES_PER_NEW_TOKEN = 700, 25, 60
_TOKENS_BETWEEN_CHECKS = 64  # of the free memory, as reading that takes a system call
_LOGITS_ADVICE = "Ask for fewer prompts or tokens (n, max_new_tokens), or leave return_logits out."


@dataclass(frozen=True)
class Budget:
    """The limits within which the scheduler works."""

    rows: int  # that run at once
    branches: int  # a guided row has two
    cache_tokens: int
    upfront_cache_tokens: int  # the most that the cache takes before rows have grown into it
    prefill_tokens: int  # in one forward, which bounds its activations
    can_copy_weights: bool  # whether there is memory for prepacked copies of the weights
    can_run_ahead: bool  # whether a second forward may be queued behind the one that runs
    prefills_first: bool = False  # whether no row decodes while another is in its prefill
    is_open_ended: bool = False  # whether requests of any size may come at any time
    keeps_histories: bool = False  # whether finished rows stay in the cache

    def rows_with(self, branches_per_row: int) -> int:
        """How many rows can run at once, if each has so many branches."""
        return min(self.rows, self.branches // branches_per_row)


def plan_budget(model: LiveModel, options: EngineOptions, reserved: int = 0) -> Budget:
    """The caller's limits, with defaults from the device's memory and the model's size.

    Args:
        reserved: Bytes that the caller will allocate later, such as an optimizer's state.
    """
    policy = model.policy
    on_cpu = policy.device.type == "cpu"
    spare = memory_to_plan_with(model, reserved)
    if options.max_batch_size is not None:
        rows, branches = options.max_batch_size, 2 * options.max_batch_size
    else:
        # The sampler may take a sixteenth of the spare memory.
        sampler_bytes_per_row = 8 * 4 * policy.vocab_size  # about eight fp32 copies of the logits
        affordable = spare // 16 // sampler_bytes_per_row
        if policy.state_bytes:
            # Recurrent states may take only an eighth, because a step copies one layer's states.
            affordable = min(affordable, spare // 8 // policy.state_bytes)
        rows = min(max(affordable, 1), 128 if on_cpu else 512)
        branches = max(rows, 2)
    models = [policy] if model.draft is None else [policy, model.draft]
    beside_cache = min(bytes_beside_cache(model, rows), spare // 2)
    cache_bytes = spare // 4 if on_cpu else (spare - beside_cache) // 2
    default_cache_tokens = max(cache_bytes // sum(map(bytes_per_cached_token, models)), 1)
    copy_bytes = policy.weight_bytes * 4 // policy.dtype.itemsize  # they may be prepacked as fp32
    return Budget(
        rows=rows,
        branches=branches,
        cache_tokens=options.max_cache_tokens or default_cache_tokens,
        upfront_cache_tokens=spare_memory(policy) // 2 // bytes_per_cached_token(policy),
        prefill_tokens=512 if on_cpu else 8192,
        can_copy_weights=on_cpu and copy_bytes <= spare // 3,
        can_run_ahead=cuda.is_gpu(policy.device),
    )


def most_logits(branches: int, options: EngineOptions) -> int:
    """Of one forward. Drafts stop paying before a forward has 512 tokens."""
    drafted = 0 if options.draft is None else options.draft_tokens
    return max(branches, min(branches * (1 + drafted), 512))


def bytes_beside_cache(model: LiveModel, rows: int) -> int:
    """What a GPU holds to run so many rows: its graphs, and under autocast the cast weights."""
    total = 0
    for shadow in filter(None, (model.policy, model.draft)):
        total += sum(graph_bytes(shadow, most_logits(rows, model.options)))
        if shadow.dtype == torch.float32 and torch.is_autocast_enabled(shadow.device.type):
            total += shadow.weight_bytes // 2
    return total


def memory_to_plan_with(model: LiveModel, reserved: int = 0) -> int:
    """The bytes that a budget may divide up.

    On a GPU, that is the memory that is free now. On a CPU, it is the total less the weights. Its
    free memory changes with every other program, which would change the batches and so the
    rounding.
    """
    policy = model.policy
    if policy.device.type == "cpu":
        available = spare_memory(policy)
    else:
        available = free_memory(policy.device)
        if policy.sharding.is_sharded and not model.is_loaded:  # the whole weights are yet to come
            available = max(available - policy.weight_bytes, 0)
    # ``reserved`` is an estimate, which is far too high for some optimizers.
    return max(available - reserved, available // 8)


def spare_memory(model: Shadow) -> int:
    """The bytes that the weights leave on their device."""
    return max(total_memory(model.device) - model.weight_bytes, 0)


def bytes_per_cached_token(model: Shadow) -> int:
    return 2 * len(model.own_layers) * model.kv_width * model.dtype.itemsize


class MemoryLimit:
    """The memory that a model's weights leave on its device."""

    def __init__(self, model: Shadow) -> None:
        self._device, self._vocab_size = model.device, model.vocab_size
        self._token_bytes = bytes_per_cached_token(model)
        # If the weights alone fill the memory, the system must be swapping, and we cannot judge.
        self._spare = spare_memory(model) or math.inf

    def require_step(self, rows: int, cached_tokens: int) -> None:
        logits_bytes = min(rows, cached_tokens) * 4 * self._vocab_size
        self._require(
            cached_tokens * self._token_bytes + logits_bytes,
            f"running {rows:,} rows at once, with {cached_tokens:,} cached tokens,",
            ("Lower ", OptionName("max_batch_size"), " or ", OptionName("max_cache_tokens"), "."),
        )

    def require_result(self, rows: int, p: int, r: int, advice: Sequence[str]) -> None:
        self._require(
            rows * (_BYTES_PER_ROW + p * _BYTES_PER_PROMPT_TOKEN + r * _BYTES_PER_NEW_TOKEN),
            f"a result of {rows:,} rows, with {p:,} prompt tokens and {r:,} new ones,",
            advice,
        )

    def require_logits(self, rows: int, r: int, kept_tokens: int) -> None:
        """The result's padded logits must fit beside those of the ``kept_tokens`` in the rows."""
        v = self._vocab_size
        what = f"return_logits for {rows:,} rows of {r:,} tokens and a vocabulary of {v:,}"
        self._require((rows * r + kept_tokens) * v * 4, what, [_LOGITS_ADVICE])

    def require_free_for_logits(self, rows: int, r: int, tokens_to_come: int) -> None:
        """Refuse logits that are sure not to fit beside all else that is in memory right now."""
        needed, free = (rows * r + tokens_to_come) * self._vocab_size * 4, free_memory(self._device)
        if needed > free:
            raise InputError(
                f"return_logits for {rows:,} rows of {r:,} tokens needs {needed / 1e9:,.1f} GB "
                f"more, and the {self._device} has {free / 1e9:,.1f} GB free. {_LOGITS_ADVICE}"
            )

    def _require(self, needed: int, what: str, advice: Sequence[str]) -> None:
        if needed > self._spare:
            raise InputError(
                f"{what} needs {needed / 1e9:,.1f} GB, and the {self._device} has "
                f"{self._spare / 1e9:,.1f} GB beside the weights. ",
                *advice,
            )


class LogitsLimit:
    """Judges the logits that one request keeps: when it is made, and again as its rows grow."""

    def __init__(self, memory: MemoryLimit, rows: int, length: int, *, can_stop: bool) -> None:
        self._memory, self._rows, self._length = memory, rows, length
        self._can_stop, self._kept, self._longest = can_stop, 0, 0
        memory.require_logits(rows, length, 0 if can_stop else rows * length)
        if not can_stop:
            memory.require_free_for_logits(rows, length, rows * length)

    def count_token(self, length: int) -> None:
        """Count one more kept token, with which its row has ``length`` tokens."""
        if self._can_stop:  # otherwise the first judgement was exact
            self._kept += 1
            self._longest = max(self._longest, length)
            self._memory.require_logits(self._rows, max(self._longest, self._length), self._kept)
            if self._kept % _TOKENS_BETWEEN_CHECKS == 0:
                self._memory.require_free_for_logits(self._rows, self._longest, 0)
