"""The differentiable logprobs and values of rollouts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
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
from rollout.kernels.softmax import chosen_logprobs
from rollout.kernels.tuning import tune
from rollout.models import make_shadow
from rollout.models.copying import unwrap, wrappers
from rollout.models.shadow import Head, ModelInput, Shadow
from rollout.result import Rollouts, padded
from rollout.schema import checked
from rollout.scoring.head import in_chunks
from rollout.scoring.packing import Packing


@dataclass(frozen=True)
class _States:
    """What a forward gives for the ``k`` sampled tokens of a batch, end to end."""

    shadow: Shadow
    hidden: Tensor  # [k, e], the head's input just before each token
    to_logits: Head
    tokens: Tensor  # [k]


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


Reader = Callable[[_States], Sequence[Tensor]]  # gives one or more results, each [k]


@overload
def score(
    model: nn.Module,
    out: Rollouts,
    *,
    return_entropy: Literal[False] = False,
    batch_invariant: bool = False,
) -> Tensor: ...
@overload
def score(
    model: nn.Module, out: Rollouts, *, return_entropy: Literal[True], batch_invariant: bool = False
) -> tuple[Tensor, Tensor]: ...
def score(
    model: nn.Module, out: Rollouts, *, return_entropy: bool = False, batch_invariant: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The ``[b, r]`` logprobs of ``out.responses`` under ``model``, at ``out.temperature``.

    They are fp32, differentiable, and 0 where ``out.response_mask`` is false. Dropout is off. The
    backward pass is the model's own: DDP and FSDP2 reduce gradients, and activation checkpointing
    and autocast apply. With ``return_entropy``, a differentiable ``[b, r]`` entropy comes second.

    With ``batch_invariant``, the logprobs have the very bits that an ``Engine`` with that option
    gives on the same weights.
    """
    batch_invariant = checked("batch_invariant", batch_invariant, bool)

    def read(states: _States) -> Sequence[Tensor]:
        return _logprobs(states, out.temperature, return_entropy)

    results = _per_token(model, out, read, scalar=False, invariant=batch_invariant)
    return (results[0], results[1]) if return_entropy else results[0]


def values(value_model: nn.Module, out: Rollouts) -> Tensor:
    """``[b, r]``: the output of ``value_model`` on all that precedes each sampled token.

    ``value_model`` has one output: a torchtune classifier, or a transformers decoder for sequence
    or token classification. The result and its backward pass are like those of ``score``.
    """
    return _per_token(value_model, out, _values, scalar=True)[0]


def score_with_head(
    model: nn.Module, head: Head, out: Rollouts, *, batch_invariant: bool = False
) -> tuple[Tensor, Tensor]:
    """``score``, and the values that ``head`` reads from the same hidden states."""

    def read(states: _States) -> list[Tensor]:
        return [*_logprobs(states, out.temperature, entropy=False), head(states.hidden)]

    logprobs, estimates = _per_token(model, out, read, scalar=False, invariant=batch_invariant)
    return logprobs, estimates


def head_values(model: nn.Module, head: Head, out: Rollouts) -> Tensor:
    """The values of ``score_with_head``, without the work of the logprobs."""
    return _per_token(model, out, lambda states: [head(states.hidden)], scalar=False)[0]


def final_values(model: nn.Module, rows: list[list[int]]) -> Tensor:
    """``[b]``: the one output of ``model`` at the last token of each row."""
    out = padded(rows, [[0]] * len(rows), [[True]] * len(rows), pad_id=0)  # any token follows
    return values(unwrap(model), out).flatten()


def logprobs_and_greedy(model: nn.Module, out: Rollouts, *, batch_invariant: bool) -> list[Tensor]:
    """``score``, and 1 for each token that is the model's likeliest."""

    def read(states: _States) -> Sequence[Tensor]:
        def of_chunk(hidden: Tensor, tokens: Tensor) -> Tensor:
            logits = states.to_logits(hidden).float()
            logprobs = chosen_logprobs(logits, tokens, out.temperature, entropy=False)
            return torch.column_stack([logprobs, logits.argmax(-1) == tokens])

        return in_chunks(states.shadow, of_chunk, states.hidden, states.tokens).unbind(1)

    return _per_token(model, out, read, scalar=False, invariant=batch_invariant)


@keeping_grad_mode
def _per_token(
    model: nn.Module, out: Rollouts, read: Reader, *, scalar: bool, invariant: bool = False
) -> list[Tensor]:
    """Run ``model`` on the rows, and spread each result of ``read`` over ``[b, r]``."""
    if not isinstance(out, Rollouts):
        raise OptionTypeError("out", f"must be a Rollouts, not {type(out).__name__}")
    shadow = make_shadow(model, for_training=True, scalar=scalar)
    if invariant:
        require_invariance(shadow)
    real = out.attention_mask.numpy(force=True)
    pairs = torch.stack([out.tokens, out.position_ids], dim=2).numpy(force=True)
    is_target = F.pad(out.response_mask, (out.prompt_length, 0)).numpy(force=True)
    rows = [row[mask] for row, mask in zip(pairs, real, strict=True)]
    # The token before a sampled one gives its logprob, and nothing after the last such is needed.
    wanted = [np.flatnonzero(row[mask]) - 1 for row, mask in zip(is_target, real, strict=True)]
    sequences = [row[: at.max(initial=0) + 1] for row, at in zip(rows, wanted, strict=True)]
    if shadow.balances_experts and not scalar:  # whose loss counts the last token too, if that fits
        sequences = [x if len(x) <= shadow.context else x[:-1] for x in rows]
    _require_fit(shadow, rows, sequences)
    routings = None if scalar else _routings.get()
    mask, sampled = out.response_mask.to(shadow.device), out.responses[out.response_mask]

    def run() -> Sequence[Tensor]:
        hidden, to_logits = _hidden_states(shadow, sequences, wanted, invariant, routings)
        results = read(_States(shadow, hidden, to_logits, sampled.to(shadow.device)))
        return [result.new_zeros(mask.shape).masked_scatter(mask, result) for result in results]

    return list(_through_ddp(model, partial(shadow.sharding.run_forward, run)))


def _hidden_states(
    shadow: Any,
    sequences: list[np.ndarray],
    wanted: list[np.ndarray],
    invariant: bool,
    routings: list[Routing] | None,
) -> tuple[Tensor, Head]:
    """The head's input at the ``wanted`` places of each sequence, end to end, and the head."""
    has_rows = bool(sequences)
    if not has_rows:  # a rank with no rows must still reach every parameter
        sequences, wanted = [np.zeros((1, 2), np.int64)], [np.arange(0)]
    shadow.follow_gathered_weights()
    tune(shadow, invariant=invariant)
    if routings is not None:
        shadow.keep_router_logits()
    if shadow.general_reason:
        # No token reads what follows it, so padding on the right needs no mask.
        width = max(map(len, sequences))
        filled = np.stack([np.pad(x[:, 0], (0, width - len(x)), "edge") for x in sequences])
        paths = [row * width + np.arange(len(x)) for row, x in enumerate(sequences)]
        tokens, indices = to_device(filled, shadow.device), _indices(paths, wanted, shadow)
        result = shadow.padded_hidden_states(tokens, indices)
    else:
        packing = Packing(sequences, shadow.device)
        paths, tokens = packing.paths, packing.tokens
        inputs = ModelInput(tokens, packing.positions, _indices(paths, wanted, shadow), packing.mix)
        result = shadow.hidden_states(inputs, packing.attend)
    if routings is not None:
        if not shadow.router_logits:
            raise InputError(f"{shadow.name} returns no router_logits for its balancing loss")
        in_rows = np.bincount(np.concatenate(paths), minlength=tokens.numel()) * has_rows
        counts = to_device(in_rows, shadow.device).float()
        routings += [Routing(x.reshape(len(counts), -1), counts) for x in shadow.router_logits]
    return result


def _indices(paths: list[np.ndarray], wanted: list[np.ndarray], shadow: Shadow) -> Tensor:
    """Where the wanted tokens stand in a forward. A path says so for all of a sequence's."""
    places = [path[at] for path, at in zip(paths, wanted, strict=True)]
    return to_device(np.concatenate(places), shadow.device)


def _logprobs(states: _States, temperature: float, entropy: bool) -> Sequence[Tensor]:
    """The tokens' logprobs, and perhaps the entropy. The head runs on a chunk at a time."""
    hidden, sampled, to_logits = states.hidden, states.tokens, states.to_logits

    def read(hidden: Tensor, sampled: Tensor) -> Tensor:
        return chosen_logprobs(to_logits(hidden).float(), sampled, temperature, entropy)

    return in_chunks(states.shadow, read, hidden, sampled).unbind(1)


def _values(states: _States) -> Sequence[Tensor]:
    return states.shadow.head(states.hidden).float().unbind(1)


def _require_fit(shadow: Shadow, rows: list[np.ndarray], read: list[np.ndarray]) -> None:
    """Refuse rows that the model cannot read, as another model may have sampled them."""
    for index, (row, part) in enumerate(zip(rows, read, strict=True)):
        if row[:, 0].min() < 0 or row[:, 0].max() >= shadow.vocab_size:
            problem = f"holds an id outside the vocabulary of {shadow.vocab_size} tokens"
            raise InputError(f"out: row {index} {problem}")
        if len(part) > shadow.context:
            problem = f"is longer than the model's context of {shadow.context}"
            raise InputError(f"out: row {index} {problem}")


def _through_ddp(model: nn.Module, run: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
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
