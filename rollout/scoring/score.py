"""The differentiable logprobs and values of rollouts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rollout.errors import InputError, OptionTypeError
from rollout.internals import torch as torch_internals
from rollout.kernels.device import to_device
from rollout.kernels.invariance import require_invariance
from rollout.kernels.modes import keeping_grad_mode
from rollout.kernels.reference.two_way import with_blocks
from rollout.kernels.softmax import chosen_logprobs
from rollout.kernels.tuning import tune
from rollout.models import make_shadow
from rollout.models.copying import unwrap, wrappers
from rollout.models.images import with_images
from rollout.models.routing import other_model
from rollout.models.shadow import Head, ModelInput, Shadow
from rollout.result import Rollouts, padded
from rollout.schema import checked
from rollout.scoring.head import in_chunks
from rollout.scoring.packing import Packing, with_image_keys
from rollout.scoring.replay import SampledSets, replay_of, with_routing_keys


class _Row(NamedTuple):
    """The first ``s`` tokens of a row, which a forward reads."""

    sequence: np.ndarray  # [s, 2]: ids and positions
    tokens: list[int]  # the same ids, with their images
    wanted: np.ndarray  # the places whose output is needed


class _States(NamedTuple):
    """What a forward gives for the ``k`` sampled tokens of a batch, end to end."""

    shadow: Shadow
    hidden: Tensor  # [k, e], the head's input just before each token
    to_logits: Head
    tokens: Tensor  # [k]
    rerouted: Tensor | None  # [k], as in ``Scores``


class Routing(NamedTuple):
    """What one layer's router made of the ``t`` tokens of a forward."""

    logits: Tensor  # [t, experts]
    counts: Tensor  # [t], in how many rows each token stands


_routings: ContextVar[list[Routing] | None] = ContextVar("routings", default=None)


@contextmanager
def noting_routing() -> Iterator[list[Routing]]:
    """The list gains the routing of every token of the rows that a policy scores in the block."""
    routings: list[Routing] = []
    token = _routings.set(routings)
    try:
        yield routings
    finally:
        _routings.reset(token)


Reader = Callable[[_States], dict[str, Tensor]]  # gives results by name, each [k]


class Scores(NamedTuple):
    """What one forward of a policy gives. Each is ``[b, r]``, or ``None`` if it is not wanted."""

    logprobs: Tensor
    whole_logprobs: Tensor  # the same without any mask, and without gradients
    entropy: Tensor | None = None
    values: Tensor | None = None
    rerouted: Tensor | None = None  # 1 where a token's own routing is not the one that it replayed
    is_greedy: Tensor | None = None  # 1 where a token is the model's likeliest


@overload
def score(
    model: nn.Module,
    out: Rollouts,
    *,
    return_entropy: Literal[False] = False,
    batch_invariant: bool = False,
    replay: bool = False,
) -> Tensor: ...
@overload
def score(
    model: nn.Module,
    out: Rollouts,
    *,
    return_entropy: Literal[True],
    batch_invariant: bool = False,
    replay: bool = False,
) -> tuple[Tensor, Tensor]: ...
def score(
    model: nn.Module,
    out: Rollouts,
    *,
    return_entropy: bool = False,
    batch_invariant: bool = False,
    replay: bool = False,
) -> Any:
    """The ``[b, r]`` logprobs of ``out.responses`` under ``model``, at ``out.temperature``.

    They are fp32, differentiable, and 0 where ``out.response_mask`` is false. Dropout is off. The
    backward pass is the model's own: DDP and FSDP2 reduce gradients, and activation checkpointing
    and autocast apply. With ``return_entropy``, a differentiable ``[b, r]`` entropy comes second.

    With ``batch_invariant``, the logprobs have the very bits that an ``Engine`` with that option
    gives on the same weights.

    With ``replay``, it follows whichever of ``sampling_mask`` and ``routing`` ``out`` has. Each
    logprob is then over the tokens that could be sampled, and a token keeps its experts.
    """
    batch_invariant = checked("batch_invariant", batch_invariant, bool)
    if not checked("replay", replay, bool):
        out = _without_replay(out)
    scores = replayed_scores(model, out, entropy=return_entropy, batch_invariant=batch_invariant)
    return (scores.logprobs, scores.entropy) if return_entropy else scores.logprobs


def values(value_model: nn.Module, out: Rollouts) -> Tensor:
    """``[b, r]``: the output of ``value_model`` on all that precedes each sampled token.

    ``value_model`` has one output: a torchtune classifier, or a transformers decoder for sequence
    or token classification. The result and its backward pass are like those of ``score``.
    """
    return _per_token(value_model, _without_replay(out), _values, scalar=True)["values"]


def replayed_scores(
    model: nn.Module,
    out: Rollouts,
    *,
    entropy: bool = False,
    greedy: bool = False,
    head: Head | None = None,
    batch_invariant: bool = False,
) -> Scores:
    """``score(replay=True)`` and more. ``head`` reads values from the same hidden states."""

    def read(states: _States) -> dict[str, Tensor]:
        results = _logprobs(states, out, entropy, greedy)
        if head is not None:
            results["values"] = head(states.hidden)
        if states.rerouted is not None:
            results["rerouted"] = states.rerouted.float()
        return results

    results = _per_token(model, out, read, invariant=batch_invariant)
    whole_logprobs = results.pop("whole_logprobs", results["logprobs"]).detach()
    return Scores(whole_logprobs=whole_logprobs, **results)


def head_values(model: nn.Module, head: Head, out: Rollouts) -> Tensor:
    """The values of ``replayed_scores``, without the work of the logprobs."""
    return _per_token(model, out, lambda x: {"values": head(x.hidden)})["values"]


def _without_replay(out: Rollouts) -> Rollouts:
    if not isinstance(out, Rollouts):
        raise OptionTypeError("out", f"must be a Rollouts, not {type(out).__name__}")
    return replace(out, sampling_mask=None, routing=None)


def final_values(model: nn.Module, rows: list[list[int]]) -> Tensor:
    """``[b]``: the one output of ``model`` at the last token of each row."""
    out = padded(rows, [[0]] * len(rows), [[True]] * len(rows), pad_id=0)  # any token follows
    return values(unwrap(model), out).flatten()


@keeping_grad_mode
def _per_token(
    model: nn.Module, out: Rollouts, read: Reader, *, scalar: bool = False, invariant: bool = False
) -> dict[str, Tensor]:
    """Run ``model`` with any kept routing, and spread each result of ``read`` over ``[b, r]``."""
    probe = next((image.sample for images in out.images for image in images), None)
    shadow = make_shadow(model, for_training=True, scalar=scalar, probe=probe)
    if invariant:
        require_invariance(shadow)
    # A balancing loss counts the last token too.
    rows = _rows_to_read(shadow, out, to_the_end=shadow.balances_experts and not scalar)
    routings = None if scalar else _routings.get()
    mask, sampled = out.response_mask.to(shadow.device), out.responses[out.response_mask]
    kept = out.routing if out.routing and any(map(len, out.routing)) else None
    if kept and not shadow.has_routers:
        raise other_model()

    def run() -> dict[str, Tensor]:
        shadow.follow_gathered_weights()
        tune(shadow, invariant=invariant)
        hidden, to_logits, rerouted = _hidden_states(shadow, rows, routings, kept)
        hidden = shadow.sharding.reaching(hidden, shadow.trained_tower_weights, probe is not None)
        results = read(_States(shadow, hidden, to_logits, sampled.to(shadow.device), rerouted))
        return {k: x.new_zeros(mask.shape).masked_scatter(mask, x) for k, x in results.items()}

    return _through_ddp(model, partial(shadow.sharding.run_forward, run))


def _rows_to_read(shadow: Shadow, out: Rollouts, *, to_the_end: bool) -> list[_Row]:
    """The rows without padding, checked against the model. Another may have sampled them."""
    pairs = torch.stack([out.tokens, out.position_ids], dim=2).numpy(force=True)
    is_target = F.pad(out.response_mask, (out.prompt_length, 0)).numpy(force=True)
    rows = []
    for index, is_real in enumerate(out.attention_mask.numpy(force=True)):
        # The token before a sampled one gives its logprob, and none after the last such is needed.
        whole, wanted = pairs[index, is_real], np.flatnonzero(is_target[index, is_real]) - 1
        length = wanted.max(initial=0) + 1
        if to_the_end:
            length = len(whole) if len(whole) <= shadow.context else len(whole) - 1
        try:
            tokens = with_images(whole[:, 0].tolist(), out.images[index])
            shadow.vocabulary.require_has(tokens)
            if length > shadow.context:
                raise InputError(f"is longer than the model's context of {shadow.context}")
        except InputError as error:
            error.prefix(f"out: row {index} ")
            raise
        rows.append(_Row(whole[:length], tokens[:length], wanted))
    return rows


def _hidden_states(
    shadow: Any, rows: list[_Row], routings: list[Routing] | None, kept: list[Tensor] | None
) -> tuple[Tensor, Head, Tensor | None]:
    """The head's input at the wanted places of each row, end to end, and the head.

    With each row's ``kept`` routing, it replays that, and tells which of those places it rerouted.
    """
    # A rank with no rows must still reach every parameter.
    stand_in = _Row(np.zeros((1, 2), np.int64), [0], np.arange(0))
    sequences, tokens, wanted = map(list, zip(*(rows or [stand_in]), strict=True))
    rerouted = None
    if routings is not None:
        shadow.keep_router_logits()
    if shadow.general_reason:
        width = max(map(len, tokens))
        t = width * len(tokens)
        paths = [i * width + np.arange(len(x)) for i, x in enumerate(tokens)]
        hidden, head = shadow.padded_hidden_states(tokens, _indices(paths, wanted, shadow))
    else:
        keyed = with_image_keys(sequences, tokens) if shadow.vision else sequences
        packing = Packing(with_routing_keys(keyed, kept) if kept else keyed, shadow.device)
        t, paths = len(packing.tokens), packing.paths
        indices = _indices(paths, wanted, shadow)
        replay = replay_of(shadow, kept, paths, t) if kept else None
        images = packing.images(shadow.vision, tokens) if shadow.vision else None
        extras = packing.mix, replay, images.arguments if images else {}
        inputs = ModelInput(packing.tokens, packing.positions, indices, *extras)
        attend = with_blocks(packing.attend, images, packing.context)
        hidden, head = shadow.hidden_states(inputs, attend)
        if replay is not None:
            replay.require_used()
            rerouted = replay.would_differ[indices]
    if routings is not None:
        if not shadow.router_logits:
            raise InputError(f"{shadow.name} returns no router_logits for its balancing loss")
        in_rows = np.bincount(np.concatenate(paths), minlength=t) * bool(rows)
        counts = to_device(in_rows, shadow.device).float()
        routings += [Routing(x.reshape(len(counts), -1), counts) for x in shadow.router_logits]
    return hidden, head, rerouted


def _indices(paths: list[np.ndarray], wanted: list[np.ndarray], shadow: Shadow) -> Tensor:
    """Where the wanted tokens stand in a forward. A path says so for all of a sequence's."""
    places = [path[at] for path, at in zip(paths, wanted, strict=True)]
    return to_device(np.concatenate(places), shadow.device)


def _logprobs(states: _States, out: Rollouts, entropy: bool, greedy: bool) -> dict[str, Tensor]:
    """The fields of ``Scores`` that come from the head, which runs on a chunk at a time."""
    has_mask, temperature = bool(out.sampling_mask) and len(states.tokens) > 0, out.temperature
    sets = SampledSets(out, states.shadow.vocab_size) if has_mask else None

    def read(hidden: Tensor, part: slice) -> Tensor:
        logits, tokens = states.to_logits(hidden).float(), states.tokens[part]
        mask = partial(sets.mask, part=part) if sets else None
        columns = [chosen_logprobs(logits, tokens, temperature, entropy, mask)]
        if has_mask:
            columns.append(chosen_logprobs(logits.detach(), tokens, temperature, False))
        if greedy:
            columns.append(logits.argmax(-1) == tokens)
        return torch.column_stack(columns)

    names = ["logprobs", *["entropy"] * entropy, *["whole_logprobs"] * has_mask]
    names += ["is_greedy"] * greedy
    return dict(zip(names, in_chunks(states.shadow, read, states.hidden).unbind(1), strict=True))


def _values(states: _States) -> dict[str, Tensor]:
    return {"values": states.shadow.head(states.hidden).float()[:, 0]}


def _through_ddp(model: nn.Module, run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Call ``run`` inside the forward of the model's DDP wrapper, which arms the all-reduce."""
    ddp = next((m for m in wrappers(model) if isinstance(m, DistributedDataParallel)), None)
    if ddp is None:
        return run()
    inner, stand_in = ddp.module, nn.Module()
    # DDP looks at its module's buffers on the way in, to broadcast them.
    torch_internals.child_table(stand_in).update(torch_internals.child_table(inner))
    torch_internals.buffer_table(stand_in).update(torch_internals.buffer_table(inner))
    stand_in.forward = lambda _: run()
    try:
        ddp.module = stand_in
        return ddp(None)
    finally:
        ddp.module = inner
