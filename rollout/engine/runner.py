"""Runs the model's forward on a batch, with the cache and the drafter that the options ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.cache import Cache
from rollout.cache.branch import Branch, Demand, Spans
from rollout.cache.general import GeneralCache
from rollout.cache.hybrid import HybridCache
from rollout.cache.padded import PaddedCache
from rollout.cache.paged import PagedCache
from rollout.engine.budget import Budget, most_logits, plan_budget
from rollout.engine.live_model import LiveModel
from rollout.engine.request import Request
from rollout.engine.sampling import Sampler, Sampling
from rollout.engine.speculation import Drafter, step_overhead
from rollout.engine.speculation.lookup import LookupDrafter
from rollout.engine.speculation.model import ModelDrafter
from rollout.models.layout import Piece, Vision

# Prepacking the weights costs about as much as this many decode steps save.
_STEPS_TO_REPAY_PREPACKING = 16
# An open session's block table starts no larger than this, which is 256 MB.
_LIKELY_BRANCHES, _LIKELY_LONGEST_BRANCH = 1024, 2**16


class _TorchModes(NamedTuple):
    inference: bool
    autocast: bool
    autocast_dtype: torch.dtype


class ModelRunner:
    """Owns the cache and the drafter, and turns the scheduler's spans into logits."""

    def __init__(self, model: LiveModel, budget: Budget, sampler: Sampler) -> None:
        self._model, self._budget = model, budget
        self.cache = _make_cache(model, budget)
        self.cache.histories = budget.rows if budget.keeps_histories else 0
        self.drafter = _make_drafter(model, budget, sampler, lockstep=self.cache.lockstep)
        self._caches = [self.cache, *(self.drafter.caches if self.drafter else ())]
        # Whether a forward may start before the tokens of the one before it have been read.
        self.runs_ahead = budget.can_run_ahead and self.cache.can_run_ahead and not self.drafter
        self._expected_steps = self._largest_row = 0
        self._keeps_logits = self._was_released = False
        self._modes: _TorchModes | None = None  # those in which the cache was made
        self._may_change_modes = False
        if budget.is_open_ended and self.cache.graphs is not None:
            # A GPU's cache takes its whole budget, as growing it would invalidate the graphs.
            branches = min(budget.branches, _LIKELY_BRANCHES)
            longest = min(model.policy.context, budget.cache_tokens, _LIKELY_LONGEST_BRANCH)
            self._expect(min(budget.cache_tokens, branches * longest), branches, longest)

    def expect(self, request: Request, unfinished: int) -> None:
        """Size the cache for a request beside ``unfinished`` rows, and note how long it may run."""
        rows = self._budget.rows_with(request.branches_per_row)
        largest_row = request.largest_row()
        self._largest_row = max(self._largest_row, largest_row)
        self.cache.max_tokens = max(self.cache.max_tokens, self._largest_row)
        branches = min(rows, len(request) + unfinished) * request.branches_per_row
        self._expect(request.max_cached(rows), branches, largest_row)
        self._keeps_logits |= request.settings.options.return_logits
        limits = [request.max_new_tokens[index] for index in request.selected]
        steps_if_always_full = sum(limits) * request.n // rows
        self._expected_steps += max([*limits, steps_if_always_full])

    def keep_routing(self) -> None:
        """Clear the caches, and keep the routing of every token from now on."""
        self._clear_caches()
        self.cache.keeps_routing = True

    def allow_new_modes(self) -> None:
        """No row is running, so the next step may start again in its caller's modes."""
        self._may_change_modes = True

    @contextmanager
    def ready(self) -> Iterator[None]:
        """The context of a step: the model loaded and tuned.

        Every step runs in the inference and autocast modes of the one that made the cache.
        """
        device_type = self._model.policy.device.type
        modes = _TorchModes(
            inference=torch.is_inference_mode_enabled(),
            autocast=torch.is_autocast_enabled(device_type),
            autocast_dtype=torch.get_autocast_dtype(device_type),
        )
        if self._may_change_modes and self._modes not in (None, modes):
            self._clear_caches()
        self._may_change_modes = False
        if self._modes is None:
            self._modes = modes
        first = self._modes
        with ExitStack() as stack:
            if modes != first:
                stack.enter_context(torch.inference_mode(first.inference))
                autocast = torch.autocast(device_type, first.autocast_dtype, first.autocast)
                stack.enter_context(autocast)
            self._model.load()
            if self._was_released:
                self._fit_cache_to_memory()
            is_long = self._expected_steps >= _STEPS_TO_REPAY_PREPACKING
            with torch.no_grad():
                self._model.tune(prepack=is_long and self._budget.can_copy_weights)
            yield

    def forward(self, spans: Spans, sampling: Sampling | None = None) -> Tensor:
        """The logits that the spans ask for, as ``Cache.forward`` gives them.

        Args:
            sampling: It has the tokens for which the spans hold placeholders.
        """
        fill = sampling.fill_placeholders if sampling else None
        if self._vision is not None:
            _add_images(spans, self._vision)
        logits = self.cache.forward(self._model.policy, spans, fill)
        if self._keeps_logits and self.runs_ahead:  # they are read after the next has started
            return logits[: int(spans.logits.sum())].clone()
        return logits

    def lay_out(self, branch: Branch) -> None:
        """Find the images among the tokens of a branch that is about to be read."""
        if self._vision is not None:
            branch.layout = self._vision.layout(branch.prompt + branch.completion)

    def release(self) -> None:
        """Free the caches, the graphs and the copies of the weights."""
        self._clear_caches()
        self._model.release()
        self._was_released = True

    @property
    def _vision(self) -> Vision | None:
        """On the general path, the model's own forward finds its images."""
        return None if self._model.layout == "general" else self._model.policy.vision

    def _expect(self, tokens: int, branches: int, longest: int) -> None:
        """Pass the hint on, with a cap: the user's limits may be far above the memory."""
        tokens = min(tokens, self._budget.upfront_cache_tokens)
        demand = Demand(tokens, branches, longest, most_logits(branches, self._model.options))
        for cache in self._caches:
            cache.expect(demand)

    def _fit_cache_to_memory(self) -> None:
        """Plan the cache again after a pause, in which an optimizer may have taken memory."""
        self._was_released = False
        affordable = plan_budget(self._model, self._model.options).cache_tokens
        tokens = min(affordable, self._budget.cache_tokens)
        for cache in self._caches:
            cache.limit(max(tokens, self._largest_row))

    def _clear_caches(self) -> None:
        self.cache.clear()
        if self.drafter is not None:
            self.drafter.clear()
        self._modes = None


def _add_images(spans: Spans, vision: Vision) -> None:
    layouts = [branch.layout for branch in spans.branches]
    if spans.is_decode:
        spans.shifts = np.array([layout.shift if layout else 0 for layout in layouts])
    else:
        starts, ends = spans.starts.tolist(), (spans.starts + spans.counts).tolist()
        spans.images = vision.inputs(list(map(Piece, layouts, starts, ends)))


def _make_cache(model: LiveModel, budget: Budget) -> Cache:
    device, options = model.policy.device, model.options
    if model.layout == "general":
        return GeneralCache(budget.cache_tokens)
    if model.policy.state_bytes:
        return HybridCache(budget.cache_tokens, device)
    if model.layout == "padded":
        shrinks = options.draft is not None  # drafts pay only once the batch has become small
        compiled = model.compiled_logits if options.compile else None
        return PaddedCache(budget.cache_tokens, device, shrinks=shrinks, compiled=compiled)
    return PagedCache(budget.cache_tokens, device)


def _make_drafter(
    model: LiveModel, budget: Budget, sampler: Sampler, *, lockstep: bool
) -> Drafter | None:
    max_tokens = model.options.draft_tokens
    if model.draft is not None:
        return ModelDrafter(model, sampler, budget, max_tokens)
    if model.options.draft == "lookup":
        return LookupDrafter(max_tokens, step_overhead(model.policy.device), lockstep)
    return None
