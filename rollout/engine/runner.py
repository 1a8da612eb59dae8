"""What ``Engine``'s arguments plug into the loop: a cache layout, a forward and a drafter."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from rollout.cache import Cache
from rollout.cache.padded import PaddedCache
from rollout.cache.paged import PackedCache
from rollout.engine.budget import Budget
from rollout.engine.compiled import CompiledDecode, StaticCache
from rollout.engine.options import EngineOptions
from rollout.engine.request import Request
from rollout.engine.sampling import Sampler
from rollout.engine.speculation import Drafter, step_overhead
from rollout.engine.speculation.lookup import LookupDrafter
from rollout.engine.speculation.model import ModelDrafter
from rollout.kernels.reference.attention import require_masked_kernel
from rollout.models import adapt
from rollout.models.shadow import Adapter, Batch

# Packing the weights costs about as much as this many decode steps save.
STEPS_TO_REPAY_PACKING = 16


class Modes:
    """Making one refuses what cannot work with ``model``, whose shadow is ``shadow``."""

    def __init__(self, model: nn.Module, shadow: Adapter, options: EngineOptions) -> None:
        self.shadow, self.options, self.layout = shadow, options, options.layout
        if self.layout == "auto":  # only the CPU has a kernel that reads the packed cache in place
            is_packed = shadow.device.type == "cpu" and not options.compile
            self.layout = "packed" if is_packed else "padded"
        require_masked_kernel(shadow.device, shadow.dtype)
        require_compilable(options, shadow.device)
        self.compiled = CompiledDecode(adapt(model)) if options.compile else None
        draft = options.draft
        self.draft = _adapt_draft(draft, shadow) if isinstance(draft, nn.Module) else None

    @torch.no_grad()
    def ready_weights(self, request: Request, budget: Budget, stack: ExitStack) -> None:
        """Gather and tune them, once a call. ``stack`` frees the copies."""
        new, compiled = request.max_new_tokens, self.compiled
        steps = max([*new, sum(new) * request.n // budget.rows])
        for each in filter(None, (self.shadow, self.draft)):
            twins = [each, compiled.model] if compiled and each is self.shadow else [each]
            stack.enter_context(each.sharding.gathered(*(twin.root for twin in twins)))
            for twin in twins:
                stack.callback(twin.close)
            each.tune(pack=budget.copy_weights and steps >= STEPS_TO_REPAY_PACKING)

    def start(
        self, request: Request, budget: Budget, sampler: Sampler, stack: ExitStack
    ) -> tuple[Cache, Callable[[Batch], Tensor], Drafter | None]:
        """The parts of one run of the loop. ``stack`` frees their memory."""
        shadow, compiled = self.shadow, self.compiled
        capacity = min(request.most_cached(budget.rows), budget.cache_tokens)
        static = self._static(request, budget, capacity)
        cache: Cache = static or PackedCache(capacity, shadow.device)
        stack.callback(cache.close)

        def forward(batch: Batch) -> Tensor:
            if compiled and static and static.step:
                return compiled.logits(batch, static)
            return shadow.logits(batch, cache.attend)

        most = self.options.draft_tokens
        drafter: Drafter | None = None
        if self.draft is not None:
            drafter = ModelDrafter(self.draft, shadow, sampler, budget, capacity, most)
        elif self.options.draft is not None:
            drafter = LookupDrafter(most, step_overhead(shadow.device), cache.lockstep)
        if drafter is not None:
            stack.callback(drafter.close)
        return cache, forward, drafter

    def _static(self, request: Request, budget: Budget, capacity: int) -> "StaticCache | None":
        """One whose decode steps have fixed shapes, if the layout or ``compile`` asks for that."""
        device, compiled = self.shadow.device, self.compiled is not None
        if self.layout == "padded":
            drafts = self.options.draft is not None  # they pay only once the batch has shrunk
            return PaddedCache(budget.cache_tokens, device, buckets=drafts, compiled=compiled)
        if not compiled:
            return None
        from rollout.cache.resident import ResidentCache

        sequences = min(budget.rows, len(request)) * (1 + (request.negatives is not None))
        return ResidentCache(capacity, device, sequences, request.most_room())


def require_compilable(options: EngineOptions, device: torch.device) -> None:
    runs_triton = device.type == "cuda" or os.getenv("TRITON_INTERPRET") == "1"
    if options.compile and options.layout == "packed" and not (runs_triton and find_spec("triton")):
        raise ValueError('compile needs CUDA and Triton, or else layout="padded"')


def _adapt_draft(draft: nn.Module, policy: Adapter) -> Adapter:
    try:
        shadow = adapt(draft)
    except (ValueError, TypeError) as error:
        raise type(error)(f"draft: {str(error).removeprefix('model: ')}") from error
    if shadow.vocab_size != policy.vocab_size:
        raise ValueError(
            f"draft has a vocabulary of {shadow.vocab_size} tokens, and the model one of "
            f"{policy.vocab_size}. They must be the same."
        )
    if shadow.device != policy.device:
        raise ValueError(f"draft is on {shadow.device}, and the model is on {policy.device}")
    return shadow
