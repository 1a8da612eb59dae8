"""The user's model while a session runs it: its shadows, and any copies of its weights."""

import os
from contextlib import ExitStack
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from rollout.cache.padded import PaddedCache
from rollout.engine.compiled import compiled_logits
from rollout.engine.options import EngineOptions
from rollout.errors import ModelError, OptionError, OptionName, model_named
from rollout.kernels import cuda
from rollout.kernels.invariance import require_invariance
from rollout.kernels.reference.attention import require_masked_kernel
from rollout.kernels.tuning import tuned
from rollout.models import make_shadow
from rollout.models.images import Probe
from rollout.models.shadow import ModelInput, Shadow
from rollout.models.stages import Stage


class LiveModel:
    """The shadows of the policy and of any draft model, and the cache layout that they run on.

    The constructor refuses a model that cannot run with these options, and allocates nothing.
    PyTorch gives no sure sign of a write through ``.data``. So whatever is derived from the weights
    lasts only from ``load`` to ``release``.
    """

    layout: str  # "packed", "padded", or "general" on the general path
    policy: Shadow
    draft: Shadow | None
    compiled: Shadow | None  # for the compiled decode step. It is not tuned, so it can be traced

    def __init__(
        self,
        model: nn.Module,
        options: EngineOptions,
        stage: Stage | None = None,
        probe: Probe | None = None,
    ) -> None:
        self._model, self.options, self._stage, self._probe = model, options, stage, probe
        self._make_shadows()
        self.is_loaded = self._is_stale = False
        self._is_prepacked: bool | None = None  # None while it is not tuned
        self._gathering, self._tuning = ExitStack(), ExitStack()

    def load(self) -> None:
        """Take up the weights as they are now. With FSDP2, every rank must call this."""
        if self.is_loaded:
            return
        if self._is_stale:
            self._remake_shadows()
        torch.clear_autocast_cache()  # it may hold casts of earlier weights
        # The compiled step's shadow shares the policy's gathered weights.
        policies = [self.policy, self.compiled] if self.compiled else [self.policy]
        with ExitStack() as stack, torch.no_grad():
            _gather_weights(policies, stack)
            if self.draft is not None:
                _gather_weights([self.draft], stack)
            self._gathering = stack.pop_all()
        self.is_loaded = True

    def mark_stale(self) -> None:
        """The user may change the model before it is loaded, so ``load`` must copy it again."""
        self._is_stale = True

    def tune(self, *, prepack: bool) -> None:
        """Tune the loaded shadows, unless they are tuned in this way already."""
        if self._is_prepacked == prepack:
            return
        self._tuning.close()
        invariant = self.options.batch_invariant
        self._tuning.enter_context(tuned(self.policy, prepack=prepack, invariant=invariant))
        if self.draft is not None:
            self._tuning.enter_context(tuned(self.draft, prepack=prepack))
        self._is_prepacked = prepack

    def compiled_logits(self, inputs: ModelInput, cache: PaddedCache) -> Tensor:
        assert self.compiled is not None
        return compiled_logits(self.compiled, inputs, cache)

    def release(self) -> None:
        """Free the copies of the weights. The model may change before the next ``load``."""
        self._tuning.close()
        self._gathering.close()
        torch.clear_autocast_cache()
        self.is_loaded, self._is_stale, self._is_prepacked = False, True, None

    def _make_shadows(self) -> None:
        options = self.options
        self.policy = make_shadow(self._model, stage=self._stage, probe=self._probe)
        if options.batch_invariant:
            require_invariance(self.policy)
        require_masked_kernel(self.policy.device, self.policy.dtype)
        _require_possible_modes(options, self.policy)
        require_compilable(options, self.policy.device)
        self.layout = _choose_layout(options, self.policy)
        self.compiled = self.draft = None
        if options.compile and self.layout == "padded":
            self.compiled = make_shadow(self._model)
            self.compiled.prepare_to_compile()
        if isinstance(options.draft, nn.Module):
            self.draft = _draft_shadow(options.draft, self.policy)

    def _remake_shadows(self) -> None:
        """The session's rows were checked against the first shadow, so the sizes must stay."""
        before, layout = self.policy, self.layout
        self._make_shadows()
        sizes = ("device", "vocab_size", "context")
        changes = [(name, getattr(before, name), getattr(self.policy, name)) for name in sizes]
        for name, old, new in [("layout", layout, self.layout), *changes]:
            if old != new:
                self.policy, self.layout = before, layout
                raise ModelError(f"its {name} changed from {old} to {new} in a pause")


def _gather_weights(shadows: list[Shadow], stack: ExitStack) -> None:
    """Give the shadows of one model their whole weights, until ``stack`` closes."""
    first, roots = shadows[0], [shadow.root for shadow in shadows]
    stack.enter_context(first.sharding.gathered(*roots, only=first.weights_of_stage))
    for shadow in shadows:
        stack.callback(shadow.close)


def _require_possible_modes(options: EngineOptions, policy: Shadow) -> None:
    """Refuse what a hybrid model or the general path cannot do."""
    if options.draft is not None:
        _require_rewinding(policy)
    limit = _cache_limitation(policy)
    if limit is None:
        return
    if options.compile:
        raise OptionError("compile", f"needs a cache of keys and values alone, and {limit}")
    possible_layouts = ("auto",) if policy.general_reason else ("auto", "packed")
    if options.layout not in possible_layouts:
        raise OptionError("layout", f'must be "auto" and not "{options.layout}", as {limit}')


def _require_rewinding(shadow: Shadow) -> None:
    """With drafts, the policy and any draft model must both be able to drop rejected tokens."""
    if limit := _cache_limitation(shadow):
        raise OptionError("draft", f"needs a cache that can take a wrong token back, and {limit}")


def _cache_limitation(shadow: Shadow) -> str | None:
    """Why the model's cache is more than our keys and values, as a clause for an error message."""
    if reason := shadow.general_reason:
        return f"this {shadow.name} takes the general path with its own cache ({reason})"
    return f"this {shadow.name} has layers with a recurrent state" if shadow.state_bytes else None


def _choose_layout(options: EngineOptions, policy: Shadow) -> str:
    """``auto`` is packed wherever a kernel reads the paged cache in place."""
    if policy.general_reason:
        return "general"
    if policy.state_bytes:
        return "packed"
    if options.layout != "auto":
        return options.layout
    device = policy.device
    has_cpu_kernel = device.type == "cpu" and not options.compile
    return "packed" if has_cpu_kernel or cuda.runs_triton(device) else "padded"


def require_compilable(options: EngineOptions, device: torch.device) -> None:
    runs_triton = device.type == "cuda" or os.getenv("TRITON_INTERPRET") == "1"
    if options.compile and options.layout == "packed" and not (runs_triton and find_spec("triton")):
        advice = OptionName("layout"), '="padded"'
        raise OptionError("compile", "needs CUDA and Triton, or else ", *advice)


def _draft_shadow(draft: nn.Module, policy: Shadow) -> Shadow:
    with model_named("draft"):
        shadow = make_shadow(draft)
    _require_rewinding(shadow)
    if shadow.vocab_size != policy.vocab_size:
        raise OptionError(
            "draft",
            f"has a vocabulary of {shadow.vocab_size} tokens, and the model one of "
            f"{policy.vocab_size}. They must be the same.",
        )
    if shadow.device != policy.device:
        raise OptionError("draft", f"is on {shadow.device}, and the model is on {policy.device}")
    return shadow
