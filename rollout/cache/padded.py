"""The padded cache: one left-padded batch at a time, with shapes that stay fixed while it decodes.

Shapes: ``b`` lines in the batch, ``s`` columns, ``c`` tokens per line in a decode step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.cache import ROUTING, Cache, Fill, Leaders
from rollout.cache.branch import Branch, Span, Spans
from rollout.kernels.cuda.graphs import Graphs
from rollout.kernels.reference.attention import causal_attention, masked_attention
from rollout.masks import length_mask
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput, Shadow

Layers = dict[int, tuple[Tensor, Tensor]]  # keys and values, [b, kv, s, d]
Decode = Callable[[ModelInput, "PaddedCache"], Tensor]
# A compiled step would need other code for a single line, and for a mask that is not aligned.
_MIN_COMPILED_LINES, _COMPILED_COLUMN_MULTIPLE = 2, 16


@dataclass
class PaddedStep:
    """All that a decode step reads, in fixed buffers.

    A line with fewer than ``c`` tokens repeats its last one.
    """

    inputs: Tensor  # [4, b, c]: each token's id, position and column, and which token it repeats
    mask: Tensor  # [b, s]
    layers: Layers

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, _, columns, originals = self.inputs
        b, c = columns.shape
        keys, values = self.layers[spec.layer]
        mask = self.mask[:, None]
        if c > 1 or spec.window is not None:  # a line has no gaps, so columns count as positions do
            distance = columns[:, :, None] - torch.arange(mask.shape[2], device=mask.device)
            mask = mask & (distance >= 0)
            if spec.window is not None:
                mask = mask & (distance < spec.window)
        lines = torch.arange(b, device=mask.device)[:, None]
        for stored, new in ((keys, k), (values, v)):
            new = new.transpose(0, 1).reshape(b, c, len(new), -1)
            # A repeat writes its original's very bits, so the order of the writes cannot matter.
            stored[lines, :, columns] = new[lines, originals] if c > 1 else new
        query = q.reshape(len(q), b, c, -1).transpose(0, 1)
        return masked_attention(spec, query, keys, values, mask).transpose(1, 2).flatten(0, 1)


class PaddedCache(Cache):
    """Each branch has one line of ``[b, kv, s, d]``, and every prompt ends at the same column.

    A decode step sets one column of the mask in each live line::

        after prefill    step 1       step 2, the second row has stopped
        1 1 1 0 0        1 1 1 1 0    1 1 1 1 1
        0 0 1 0 0        0 0 1 1 0    0 0 1 1 0

    Every decode step runs all lines over all columns, so nothing in it waits for the host. The next
    batch starts when this one's last branch is released. When the columns run out, the live lines
    move into buffers with twice as many for the completions.

    Args:
        shrinks: When the live branches fit in a smaller power of two, shrink the batch to that.
        compiled: It runs a decode step that this cache has prepared, and implies ``shrinks``.
    """

    lockstep = True
    can_rewind = True

    def __init__(
        self, max_tokens: int, device: torch.device, *, shrinks: bool, compiled: Decode | None
    ) -> None:
        self.max_tokens, self.device = max_tokens, device
        self._shrinks, self._compiled = shrinks or compiled is not None, compiled
        self.layers: Layers = {}
        self.mask: Tensor | None = None  # [b, s], once the batch is under way
        self.step: PaddedStep | None = None  # the prepared one, unless that is a prefill
        # Both by the shape of a step's inputs. They point into this batch's buffers.
        self.compiled_graphs = Graphs(device)
        self._steps: dict[tuple[int, ...], PaddedStep] = {}
        self._lines: dict[Branch, int] = {}
        self._prompt_sources: dict[Branch, int] = {}  # the line from which to copy its prompt
        self._prompt_width = self._response_width = 0
        self._spans, self._logit_indices = list[Span](), torch.arange(0)  # of the latest forward

    def admit(self, branches: Sequence[Branch], leaders: Leaders, growth: int = 0) -> bool:
        p = max(self._prompt_width, *(len(branch.prompt) for branch in branches))
        r = max(self._response_width, branches[0].likely_cached - len(branches[0].prompt))
        is_under_way = self.mask is not None
        if is_under_way or (len(self._lines) + len(branches)) * (p + r) > self.max_tokens:
            return False
        self._prompt_width, self._response_width = p, r
        for branch in branches:
            self._lines[branch] = len(self._lines)
            branch.capacity = len(branch.prompt) + r
        if leaders is not None:
            for branch, leader in zip(branches, leaders, strict=True):
                self._prompt_sources[branch] = self._lines[leader]
                branch.cached = len(branch.prompt)
        return True

    def grow(self, branch: Branch, tokens: int) -> bool:
        r = tokens - len(branch.prompt)
        if r > self._response_width:
            # A released line stays if its prompt has yet to be copied.
            kept = sorted({*self._lines.values(), *self._prompt_sources.values()})
            affordable = self.max_tokens // len(kept) - self._prompt_width
            if r > affordable:
                return False
            longest = max(each.max_new_tokens - 1 for each in self._lines)
            self._widen(kept, min(max(r, 2 * self._response_width), longest, affordable))
        branch.capacity = len(branch.prompt) + self._response_width
        return True

    def release(self, branch: Branch) -> None:
        del self._lines[branch]
        self._prompt_sources.pop(branch, None)
        if not self._lines:
            self.clear()

    def decode_width(self, branches: int) -> int:
        """The lines in a decode step. Rows that wait for an environment keep theirs."""
        assert self.mask is not None
        if not self._shrinks:
            return len(self.mask)
        bucket = 1 << (len(self._lines) - 1).bit_length()  # the next power of two
        if self._compiled:
            bucket = max(bucket, _MIN_COMPILED_LINES)
        return min(bucket, len(self.mask))

    def forward(self, model: Shadow, spans: Spans, fill: Fill | None = None) -> Tensor:
        inputs = self.prepare(spans)
        if self._compiled is not None and self.step is not None:
            return self._compiled(inputs, self)
        self._logit_indices = inputs.logit_indices
        return self._logits(model, spans, inputs, self.attend)

    def prepare(self, spans: Spans) -> ModelInput:
        if self.mask is None:
            self.mask = self._prompt_mask()
        # A branch that has sampled its first token has a leader whose prefill is done.
        ready = [branch for branch in self._prompt_sources if branch.completion]
        source_of = {self._lines[branch]: self._prompt_sources.pop(branch) for branch in ready}
        self._copy_lines(source_of, self.mask)
        self.step, self._spans = None, list(spans)
        if spans.is_decode:
            return self._prepare_decode(self._spans, self.mask)
        for span in self._spans:
            if span.branch.completion:  # the mask has only the prompt so far
                first, line = self._column(span.branch, 0), self._lines[span.branch]
                self.mask[line, first + span.start : first + span.end] = True
        return spans.as_input(self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert self.mask is not None
        if spec.layer not in self.layers:  # zeros, since a masked NaN would still spread
            shape = (len(self.mask), len(k), self.mask.shape[1], k.shape[2])
            self.layers[spec.layer] = k.new_zeros(shape), v.new_zeros(shape)
        if self.step is None:
            return self._attend_in_prefill(spec, q, k, v)
        return self.step.attend(spec, q, k, v)

    def context(self, branch: Branch, end: int, layer: int) -> Sequence[Tensor]:
        line, first = self._prompt_sources.get(branch, self._lines[branch]), self._column(branch, 0)
        return [each[line, :, first : first + end] for each in self.layers[layer]]

    def store_routing(self, routing: Tensor) -> None:
        assert self.mask is not None
        if ROUTING not in self.layers:
            pool = routing.new_zeros(len(self.mask), 1, self.mask.shape[1], routing[0].numel())
            self.layers[ROUTING], self._routing_shape = (pool, pool), routing.shape[1:]
        own = routing if self.step is None else routing[self._logit_indices]  # without the idle
        for span, part in zip(self._spans, own.split(list(map(len, self._spans))), strict=True):
            first, line = self._column(span.branch, span.start), self._lines[span.branch]
            self.layers[ROUTING][0][line, 0, first : first + len(span)] = part.flatten(1)

    def clear(self) -> None:
        self.mask, self.step, self._spans = None, None, []
        self._prompt_width = self._response_width = 0
        self.compiled_graphs.clear()
        for table in (self._steps, self.layers, self._lines, self._prompt_sources):
            table.clear()

    def _prompt_mask(self) -> Tensor:
        lengths = [len(branch.prompt) for branch in self._lines]
        if self._compiled:
            lengths += [1] * (_MIN_COMPILED_LINES - len(lengths))
        mask = torch.zeros(len(lengths), self._columns(), dtype=torch.bool, device=self.device)
        mask[:, : self._prompt_width] = length_mask(lengths, self._prompt_width, left=True)
        return mask

    def _columns(self) -> int:
        s = self._prompt_width + self._response_width
        return s + -s % _COMPILED_COLUMN_MULTIPLE if self._compiled else s

    def _widen(self, kept: list[int], response_width: int) -> None:
        """Move the ``kept`` lines into new buffers, with more columns."""
        self._response_width = response_width
        if self.mask is None:
            return
        new_line = {line: place for place, line in enumerate(kept)}
        for table in (self._lines, self._prompt_sources):
            table.update({branch: new_line[line] for branch, line in table.items()})
        if self._compiled:
            kept = kept + kept[:1] * (_MIN_COMPILED_LINES - len(kept))
        self.step = None
        self.compiled_graphs.clear()
        self._steps.clear()
        more = self._columns() - self.mask.shape[1]
        self.mask = F.pad(self.mask[kept], (0, more))
        for layer, (keys, values) in self.layers.items():
            padding = (0, 0, 0, more)
            self.layers[layer] = F.pad(keys[kept], padding), F.pad(values[kept], padding)

    def _column(self, branch: Branch, position: int) -> int:
        return self._prompt_width - len(branch.prompt) + position

    def _prepare_decode(self, spans: Sequence[Span], mask: Tensor) -> ModelInput:
        b, c = self.decode_width(len(spans)), max(map(len, spans))
        self._move_into_first_lines(b, mask)
        # Each entry is a token's id, position, column and original, as in ``PaddedStep.inputs``.
        inputs = [[(0, 0, column, 0)] * c for column in self._idle_columns(b)]
        logit_indices: list[int] = []
        for span in spans:
            line, column = self._lines[span.branch], self._column(span.branch, span.start)
            position = span.start + (span.branch.layout.shift if span.branch.layout else 0)
            own = [(token, position + i, column + i, i) for i, token in enumerate(span.tokens)]
            inputs[line] = own + own[-1:] * (c - len(own))
            logit_indices += range(line * c, line * c + len(own))
        step = self.step = self._step_of_shape(b, c, mask)
        step.inputs.copy_(torch.tensor(inputs).permute(2, 0, 1))
        tokens, positions, columns, _ = step.inputs
        step.mask.scatter_(1, columns, True)
        if self._shrinks:  # an earlier step may have set the columns of wrong drafts
            step.mask &= torch.arange(mask.shape[1], device=self.device) <= columns[:, -1:]
        wanted = torch.tensor(logit_indices, device=self.device)
        return ModelInput(tokens.flatten(), positions.flatten(), wanted)

    def _idle_columns(self, b: int) -> list[int]:
        """Where each line may write a meaningless token, in a step that has nothing for it."""
        # A free line takes the last prompt column, which is in every line's mask.
        columns = [self._prompt_width - 1] * b
        for branch, line in self._lines.items():
            # One that waits for its environment takes the column that it will write next.
            if branch.length <= branch.max_cached:
                columns[line] = self._column(branch, branch.length - 1)
        return columns

    def _step_of_shape(self, b: int, c: int, mask: Tensor) -> PaddedStep:
        if (b, c) not in self._steps:
            inputs = torch.zeros(4, b, c, dtype=torch.long, device=self.device)
            # Detached, so that the compiler does not specialise on the size of the whole cache.
            layers = {i: (k[:b].detach(), v[:b].detach()) for i, (k, v) in self.layers.items()}
            self._steps[b, c] = PaddedStep(inputs, mask[:b].detach(), layers)
        return self._steps[b, c]

    def _move_into_first_lines(self, b: int, mask: Tensor) -> None:
        outside = [branch for branch, line in self._lines.items() if line >= b]
        if not outside:
            return
        free_lines = sorted(set(range(b)) - set(self._lines.values()))
        moves = dict(zip(outside, free_lines, strict=False))
        self._copy_lines({line: self._lines[branch] for branch, line in moves.items()}, mask)
        self._lines |= moves

    def _copy_lines(self, source_of: dict[int, int], mask: Tensor) -> None:
        if not source_of:
            return
        targets, sources = torch.tensor(list(source_of.items()), device=self.device).T
        mask[targets] = mask[sources]
        for keys, values in self.layers.values():
            keys[targets], values[targets] = keys[sources], values[sources]

    def _attend_in_prefill(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each span runs unpadded in its own line, so prefill needs no ``[b, p, p]`` mask."""
        keys, values = self.layers[spec.layer]
        parts, done = [], 0
        for span in self._spans:
            new = slice(done, done + len(span))
            line, first = self._lines[span.branch], self._column(span.branch, 0)
            context = slice(first, first + span.end)
            own_keys, own_values = keys[line, :, context], values[line, :, context]
            own_keys[:, span.start :], own_values[:, span.start :] = k[:, new], v[:, new]
            parts.append(causal_attention(spec, q[:, new], own_keys, own_values))
            done += len(span)
        return torch.cat(parts)
