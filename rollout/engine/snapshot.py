"""A row as plain data, which is all that leaves a session, and from such rows to ``Rollouts``."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.errors import InputError
from rollout.models.chat import Message
from rollout.models.history import Chat
from rollout.result import (
    FOR_REPLAY,
    RECORDS,
    Rollouts,
    SamplingMask,
    as_field,
    padded,
    record_layout,
)


class Form(NamedTuple):
    """What a result has only one of. The rows of a request share it."""

    layout: np.dtype = record_layout()  # of one token's records
    temperature: float = 1.0  # the one behind ``logprobs``
    pad_id: int = 0
    has_text: bool = False
    logits: int = 0  # how many are kept for each token, with ``return_logits``
    for_replay: tuple[str, ...] = ()  # the fields of ``FOR_REPLAY`` that are kept


class Reply(NamedTuple):
    """An environment's answer to a turn."""

    place: range  # in the completion
    messages: list[Message] | None  # ``None`` if it came as text or ids
    interrupts_thinking: bool = False  # whether the turn ended in the midst of that


class EarlierRow(NamedTuple):
    """A row that could not go on, as the chat template wrote its history anew after this reply."""

    row: "Snapshot"
    reply: list[int]  # as it would have followed the row
    messages: list[Message] | None


@dataclass(eq=False, slots=True, kw_only=True)
class Snapshot:
    """One completion of one prompt, with all that has been recorded of it so far."""

    id: int = 0  # within its session
    prompt_id: int = 0
    prompt: list[int] = field(default_factory=list)
    form: Form = field(default_factory=Form)

    completion: list[int] = field(default_factory=list)
    # One entry in ``form.layout`` per token of the completion. Those of a reply are 0.
    packed_records: bytearray = field(default_factory=bytearray)
    logits: list[Tensor] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    tool_calls: int = 0
    tool_errors: int = 0
    reused: int = 0  # how many tokens it found in the cache

    # In a recipe, a chat with an environment follows its template, and may take several rows.
    chat: Chat | None = None
    earlier: list[EarlierRow] = field(default_factory=list)
    max_new_tokens: int = 0  # what those have left it

    routing: Tensor | None = None  # as in ``Rollouts``, from when it last stopped or was set aside
    sampling_mask: SamplingMask | None = None  # once it has finished

    finish_reason: str | None = None
    text: str | None = None  # once it has stopped, given a tokenizer
    error: str | None = None  # of its environment

    @property
    def records(self) -> np.ndarray:
        """A table with a line per token, whose columns have the names of ``Rollouts``' records."""
        return np.frombuffer(bytes(self.packed_records), self.form.layout)

    @property
    def sampled_count(self) -> int:
        return len(self.completion) - sum(len(reply.place) for reply in self.replies)

    @property
    def sampled_in_all(self) -> int:
        return self.sampled_count + sum(each.row.sampled_count for each in self.earlier)

    @property
    def response_mask(self) -> list[bool]:
        """For each token of the completion, whether the policy sampled it."""
        mask = [True] * len(self.completion)
        for place, *_ in self.replies:
            mask[place.start : place.stop] = [False] * len(place)
        return mask

    def copy(self, sampled: int | None = None) -> "Snapshot":
        """The row now, or when it had sampled so many tokens. No reply may have followed those."""
        values = {x.name: getattr(self, x.name) for x in fields(Snapshot)}
        row = Snapshot(**{k: x if k in FOR_REPLAY else copy.copy(x) for k, x in values.items()})
        if sampled is not None and sampled < self.sampled_in_all:
            length = len(self.completion) - self.sampled_in_all + sampled
            del row.completion[length:], row.logits[length:]
            del row.packed_records[length * self.form.layout.itemsize :]
            row.finish_reason = row.text = row.error = row.routing = row.sampling_mask = None
        return row


@torch.inference_mode(False)  # the trainer's backward pass must accept these tensors
def collect(rows: Sequence[Snapshot], form: Form, device: torch.device) -> Rollouts:
    """The rows as one result, with empty stats. They must be able to have one ``form``."""
    _require_one_form([row.form for row in rows])
    prompts, completions = [row.prompt for row in rows], [row.completion for row in rows]
    out = padded(prompts, completions, [row.response_mask for row in rows], form.pad_id)
    names = [name for name in form.layout.names or () if name in RECORDS]
    table = np.zeros(out.response_mask.shape, [(x, form.layout[x]) for x in names])  # [b, r]
    for line, row in zip(table, rows, strict=True):
        line[: len(row.completion)] = row.records[names]
    records: dict[str, Any] = {name: as_field(table[name]) for name in names}
    if "sampling_mask" in form.for_replay:
        records["sampling_mask"] = [row.sampling_mask for row in rows]
    if "routing" in form.for_replay:  # a row that was aborted early may have none
        none = torch.zeros(0, 0, 0, dtype=torch.uint8, device="cpu")
        records["routing"] = [none if row.routing is None else row.routing for row in rows]
    if form.logits:
        out.logits = torch.zeros(*table.shape, form.logits, dtype=torch.float32, device=device)
        for logits, row in zip(out.logits, rows, strict=True):
            if row.logits:  # an aborted row may have none
                logits[: len(row.logits)] = torch.stack(row.logits)
    return replace(
        out,
        **records,
        prompt_index=torch.tensor([row.prompt_id for row in rows], dtype=torch.long),
        finish_reasons=[str(row.finish_reason) for row in rows],
        errors=[row.error for row in rows],
        texts=[row.text or "" for row in rows] if form.has_text else None,
        temperature=form.temperature,
    ).to(device)


def _require_one_form(forms: list[Form]) -> None:
    if len(temperatures := {form.temperature for form in forms}) > 1:
        raise InputError(
            f"a result has one temperature, and these rows have {sorted(temperatures)}. Take them "
            "separately, by their ids."
        )
    if len({form.logits for form in forms}) > 1:
        raise InputError("only some of these rows have return_logits. Take them separately.")
    kept = [
        {x for x in form.layout.descr if x[0] in RECORDS} | {(x,) for x in form.for_replay}
        for form in set(forms)
    ]
    if kept and (names := sorted({x[0] for x in set.union(*kept) - set.intersection(*kept)})):
        raise InputError(f"these rows differ in {' and '.join(names)}. Take them separately.")
