"""Chooses a model's path by short checks against its own forward.

In turn, it tries the fast path, the general path with rows of any lengths in one cache, with rows
of equal length, and with no cache. The first that gives the model's own outputs is taken.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rollout.errors import ModelError
from rollout.internals import torch as torch_internals
from rollout.internals import transformers as transformers_internals
from rollout.models.attention import AttentionSpec, Mixer
from rollout.models.images import has_images
from rollout.models.layout import ImageInput, Piece
from rollout.models.shadow import ModelInput
from rollout.models.transformers.base import find_decoder, find_head
from rollout.models.transformers.fast import FastPlan, FastShadow
from rollout.models.transformers.general import CacheUse, GeneralPlan, GeneralShadow
from rollout.models.transformers.listed import text_config
from rollout.models.transformers.masks import NeedsGeneralPath, read_masks
from rollout.models.transformers.mixers import find_mixers
from rollout.models.transformers.twin import make_twin

_LENGTHS = (13, 9)  # of the two sequences that the checks run
_DECODE_STEPS = 3
_WITHOUT_CACHE = GeneralPlan("", CacheUse.NONE)
# As a share of the outputs' size. Rounding gives about 1e-6, and a wrong mask about 1e-1. A GPU's
# fused kernels may multiply in TF32.
_TOLERANCE_ON_A_CPU, _TOLERANCE_ELSEWHERE = 2e-4, 5e-3
# Llama 4 scales its queries by their column in the batch, but only after thousands of tokens.
_SETTING_THAT_READS_COLUMNS = "attn_temperature_tuning"

T = TypeVar("T")
_results: dict[Any, Any] = {}  # by all that a check's result depends on


def choose_path(model: nn.Module, scalar: bool) -> FastPlan | GeneralPlan:
    """The checks run once for each config and set of modules. A model that fails all is refused."""
    return checked_once(model, scalar, "text", lambda: Checks(model, scalar).best_plan())


def checked_once(model: nn.Module, scalar: bool, subject: str, check: Callable[[], T]) -> T:
    key = subject, scalar, _fingerprint(model, scalar)
    if key not in _results:
        with _quietly_in_fp32(), torch.random.fork_rng(devices=[]):
            _results[key] = check()
    return _results[key]


class Checks:
    """They run a longer and a shorter sequence."""

    def __init__(self, model: nn.Module, scalar: bool) -> None:
        self._twin, self._scalar = make_twin(model, scalar), scalar
        self._decoder = find_decoder(self._twin, scalar)
        self._shadow = self._general_shadow(_WITHOUT_CACHE)
        self._config = text_config(self._decoder)
        self._sequences = list(map(self._random_tokens, _LENGTHS))
        try:
            self._expected = [self._own_forward(tokens) for tokens in self._sequences]
        except Exception as error:
            self._refuse(f"its forward fails on token ids alone, with {describe(error)}", error)

    def best_plan(self) -> FastPlan | GeneralPlan:
        try:
            return self._fast_plan()
        except NeedsGeneralPath as error:
            reason = str(error)
        except Exception as error:  # the model's code was never meant for this, and may do anything
            reason = f"its forward fails with another attention function ({describe(error)})"
        self._require_causal()
        return self._general_plan(reason)

    def _general_plan(self, reason: str) -> GeneralPlan:
        if self._scalar:  # a value or reward model never decodes, so its cache needs no check
            return GeneralPlan(reason, CacheUse.MERGED)
        for cache_use in (CacheUse.MERGED, CacheUse.EQUAL_LENGTHS):
            with suppress(Exception):  # as above
                if plan := self._plan_if_cache_works(GeneralPlan(reason, cache_use)):
                    return plan
        return GeneralPlan(reason, CacheUse.NONE)

    def _fast_plan(self) -> FastPlan:
        if getattr(self._config, _SETTING_THAT_READS_COLUMNS, False):
            raise NeedsGeneralPath(f"it has {_SETTING_THAT_READS_COLUMNS}")
        plan = read_masks(self._twin, self._shadow, self._tensor(self._sequences[0]))
        if not (plan.windows or find_mixers(self._shadow.layers, self._config)):
            raise NeedsGeneralPath("its layers do not use transformers' attention interface")
        if not self._agrees(self._fast_outputs(plan, self._sequences), torch.cat(self._expected)):
            raise NeedsGeneralPath(
                "its tokens meet, or get their positions, outside of attention that we can cache"
            )
        return plan

    def _fast_outputs(self, plan: FastPlan, sequences: list[list[int]]) -> Tensor:
        """End to end, from one forward that interleaves them. One with images must be alone."""
        shadow = FastShadow(self._twin, plan, for_training=False, scalar=self._scalar)
        shadow.trust_unknown_code()  # this check is the stronger one
        images = None
        if has_images(tokens := sequences[0]):
            vision = shadow.read_images(self._twin)
            images = vision.inputs([Piece(vision.layout(tokens), 0, len(tokens))])
        line = _InterleavedLine(list(map(self._tensor, sequences)), images)
        hidden, to_logits = shadow.hidden_states(line.inputs, line.attend)
        return hidden if self._scalar else to_logits(hidden)

    def _require_causal(self) -> None:
        """``score`` pads on the right, and needs each token's output from the tokens before it."""
        try:
            outputs = self._padded_outputs(self._sequences)
        except Exception as error:
            problem = f"its logits do not come from one linear layer ({describe(error)})"
            self._refuse(problem, error)
        if not self._agrees(outputs, torch.cat(self._expected)):
            self._refuse(
                "a token's logits depend on the tokens after it, or on the batch's other rows. An "
                "encoder such as BERT needs is_decoder=True in its config"
            )

    def _padded_outputs(self, rows: list[list[int]]) -> Tensor:
        """End to end, from one forward of the general path."""
        width = max(map(len, rows))
        wanted = self._tensor([i * width + j for i, x in enumerate(rows) for j in range(len(x))])
        hidden, to_logits = self._general_shadow(_WITHOUT_CACHE).padded_hidden_states(rows, wanted)
        return hidden if self._scalar else to_logits(hidden)

    def _plan_if_cache_works(self, plan: GeneralPlan) -> GeneralPlan | None:
        """Decode the sequences' last tokens. If they agree, the plan gains its cache's size."""
        shadow, steps = self._general_shadow(plan), _DECODE_STEPS
        if shadow.can_merge and getattr(self._config, _SETTING_THAT_READS_COLUMNS, False):
            return None
        sequences, expected = self._sequences, self._expected
        long, short = map(len, sequences)
        logits, longer = shadow.start([sequences[0][:-steps]])
        _, shorter = shadow.start([sequences[1][:-steps]])
        if not self._agrees(logits[0], expected[0][-steps - 1]):
            return None
        longer_size, shorter_size = _count_numbers(longer.cache), _count_numbers(shorter.cache)
        per_token = max((longer_size - shorter_size) // (long - short), 0)
        per_row = max(shorter_size - per_token * (short - steps), 0)
        if shadow.can_merge:
            batch = shadow.merge([(shorter, [0, 0]), (longer, [0])])
            rows = [1, 1, 0]  # which of the sequences each line of the batch holds
        else:  # two different rows, as some caches work for one alone
            sequences = [self._random_tokens(short, seed=1), sequences[1]]
            expected = [self._own_forward(sequences[0]), expected[1]]
            _, batch = shadow.start([tokens[:-steps] for tokens in sequences])
            shadow.start([self._sequences[0]])  # the model itself must keep nothing of a batch
            rows = [0, 1]
        for step in range(-steps, 0):
            if shadow.can_merge and step == -1:  # the longest row leaves, and the padding with it
                batch, rows = shadow.merge([(batch, [1])]), [1]
            logits = shadow.step(batch, self._tensor([sequences[row][step] for row in rows]))
            if not self._agrees(logits, torch.stack([expected[row][step] for row in rows])):
                return None
        return replace(plan, numbers_per_token=per_token, numbers_per_row=per_row)

    def _random_tokens(self, length: int, seed: int = 0) -> list[int]:
        """Some models take the pad id for padding, so each sequence holds it."""
        ids = np.setdiff1d(np.arange(self._shadow.vocab_size), self._shadow.placeholder_ids)
        tokens = np.random.default_rng([length, seed]).choice(ids, length).tolist()
        pad_id = getattr(self._config, "pad_token_id", None)
        if isinstance(pad_id, int) and 0 <= pad_id < self._shadow.vocab_size:
            tokens[2] = pad_id
        return tokens

    def _tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, device=self._shadow.device)

    def _own_forward(self, tokens: list[int], **inputs: Tensor) -> Tensor:
        """``[s, v]`` logits. For a value model, its head's input ``[s, e]``."""
        head_inputs: list[Tensor] = []
        head = find_head(self._decoder, self._scalar)
        with head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            inputs["input_ids"] = self._tensor(tokens)[None]
            logits = self._twin(**inputs, use_cache=False).logits
        return head_inputs[0][0] if self._scalar else logits[0]

    def _general_shadow(self, plan: GeneralPlan) -> GeneralShadow:
        return GeneralShadow(self._twin, plan, for_training=False, scalar=self._scalar)

    def _agrees(self, actual: Tensor, expected: Tensor) -> bool:
        if actual.shape != expected.shape:
            return False
        is_usable = expected > torch.finfo(expected.dtype).min  # some models rule tokens out
        actual, expected = actual.where(is_usable, 0), expected.where(is_usable, 0)
        tolerance = _TOLERANCE_ON_A_CPU if expected.is_cpu else _TOLERANCE_ELSEWHERE
        return bool(((actual - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all())

    def _refuse(self, problem: str, cause: Exception | None = None) -> None:
        name = type(self._decoder).__name__
        raise ModelError(f"{name} is not supported, because {problem}") from cause


class _InterleavedLine:
    """Sequences in one forward, a token of each in turn, with plain attention over each one's own.

    So a token that reads its neighbour or its place in the line gets another sequence's.
    """

    def __init__(self, sequences: list[Tensor], images: ImageInput | None) -> None:
        self._images, device = images, sequences[0].device
        positions = torch.cat([torch.arange(len(each), device=device) for each in sequences])
        owners = torch.cat([torch.full_like(each, i) for i, each in enumerate(sequences)])
        order = positions.argsort(stable=True)
        self._positions, self._owners = positions[order], owners[order]
        tokens, arguments = torch.cat(sequences)[order], images.arguments if images else {}
        self.inputs = ModelInput(
            tokens, self._positions, order.argsort(), mix=self._mix, arguments=arguments
        )

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        distance = self._positions[:, None] - self._positions
        is_seen = (self._owners[:, None] == self._owners) & (distance >= 0)
        if self._images is not None and spec.layer in self._images.two_way_layers:
            for own, *_ in self._images.blocks:
                is_seen[own.start : own.stop, own.start : own.stop] = True
        if spec.window is not None:
            is_seen &= distance < spec.window
        k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
        scores = q @ k.mT * spec.scale
        if spec.softcap is not None:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        scores = scores.where(is_seen, -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks[:, None, None].expand(*q.shape[:2], 1)], dim=2)
        return (scores.softmax(-1)[..., : len(distance)] @ v).transpose(0, 1)

    def _mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run each sequence in pieces, as the engine does: a start, a continuation, one token."""
        output = torch.empty_like(hidden)
        for owner in self._owners.unique():
            state = None
            for piece in (self._owners == owner).nonzero()[:, 0].tensor_split([2, -1]):
                result, state = mixer.advance(hidden[None, piece], state)
                output[piece] = result[0]
        return output


@contextmanager
def _quietly_in_fp32() -> Iterator[None]:
    """The checks' warnings would be about inputs that the user never gave."""
    log = logging.getLogger("transformers")
    level, default_dtype = log.level, torch.get_default_dtype()
    try:
        log.setLevel(logging.ERROR)
        torch.set_default_dtype(torch.float32)
        with (
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        log.setLevel(level)
        torch.set_default_dtype(default_dtype)


def _fingerprint(model: nn.Module, scalar: bool) -> tuple[Any, ...]:
    """The config, and all the code that a forward runs."""
    code: list[Any] = []
    for module in model.modules():
        before, after = torch_internals.forward_hooks(module)
        patches = [vars(module).get("forward"), *before.values(), *after.values()]
        # A hook itself would keep its model alive.
        code += [type(module), *(getattr(x, "__code__", type(x)) for x in patches if x is not None)]
    config = find_decoder(model, scalar).config
    return transformers_internals.describe_config(config), *code


def _count_numbers(cache: Any) -> int:
    """The elements of all the tensors in a cache of any class."""
    if isinstance(cache, Tensor):
        return cache.numel()
    if isinstance(cache, dict):
        return sum(map(_count_numbers, cache.values()))
    if isinstance(cache, list | tuple):
        return sum(map(_count_numbers, cache))
    return _count_numbers(vars(cache)) if hasattr(cache, "__dict__") else 0


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.120}"
