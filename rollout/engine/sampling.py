"""From logits to a token, its logprobs and the entropy.

::

    logits ─┬─ / temperature ──▶ logprob, entropy, top_logprobs
            └─ guidance ─ penalties ─ processors ─ grammar and bans ─┐
                  token, sampling_logprob ◀── filters ─ / temperature ┘
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.cache.device_table import SAMPLED_AT_ONCE
from rollout.engine.noise import gumbel
from rollout.engine.options import LogitsProcessor, Options
from rollout.engine.processors import apply_penalties, as_row_processor
from rollout.engine.row import Penalties, Row, SamplingSettings
from rollout.engine.row_table import NextTokens
from rollout.engine.sampling_mask import layout_with_sets, set_records
from rollout.errors import InputError
from rollout.kernels.cuda.graphs import Graphs, bucket
from rollout.kernels.device import Download, to_device
from rollout.kernels.softmax import SEGMENT, Distribution, log_softmax

NOT_FINITE = "got NaN or infinite logits from the model; check its weights and dtype"
_NO_TOKEN_LEFT = (
    "has no token left to sample: guidance or logits_processors returned NaN or +inf, or they, the "
    "grammar and the minimum length ruled every token out"
)


def sampling_settings(
    options: Options, stop_tokens: frozenset[int], grammar: LogitsProcessor | None
) -> SamplingSettings:
    processors = tuple(options.logits_processors or ())
    return SamplingSettings(
        temperature=options.temperature,
        filters=options.filters,
        guidance_scale=options.guidance_scale,
        penalties=Penalties(
            options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        ),
        top_logprobs=options.top_logprobs,
        layout=layout_with_sets(options),
        grammar=grammar,
        min_new_tokens=options.min_new_tokens,
        stop_tokens=stop_tokens,
        processors=tuple(map(as_row_processor, processors)),
        processor_ids=tuple(map(id, processors)),
    )


class Sampled(NamedTuple):
    """A token for each row."""

    tokens: np.ndarray
    records: list[bytes]  # each in the layout of its row's form
    problems: dict[int, str]  # why a token is meaningless, by its line


class _Group(NamedTuple):
    """The tokens of rows with equal settings."""

    lines: np.ndarray  # among all the rows
    layout: np.dtype
    table: Tensor  # a line per token: its id and its records, as the bits of int32s


class _Inputs(NamedTuple):
    """What the device needs to sample ``b`` rows with equal settings."""

    logits: list[Tensor]  # [b, v] for each branch
    keys: Tensor  # [b], of the noise
    positions: Tensor  # [b]
    # The ids that are never sampled, and then any that are not before ``min_new_tokens``.
    banned_ids: Tensor
    rows: Sequence[Row] = ()  # if the settings read them


class Sampling:
    """Tokens that the device may still be sampling."""

    def __init__(self, groups: Sequence[_Group]) -> None:
        self._groups, self._lines = groups, np.concatenate([group.lines for group in groups])
        self._download = Download(torch.cat([group.table.flatten() for group in groups]))

    def wait(self) -> Sampled:
        """This is the step's one wait for the device."""
        data, b = self._download.wait().numpy(), len(self._lines)
        tokens, packed, problems = np.empty(b, np.int64), np.empty(b, object), dict[int, str]()
        for lines, layout, table in self._groups:
            own, data = data[: table.numel()].reshape(table.shape), data[table.numel() :]
            records = own[:, 1:].copy().view(layout)[:, 0]
            tokens[lines], packed[lines] = own[:, 0], records.view(f"V{layout.itemsize}")
            has_no_token = ~np.isfinite(records["sampling_logprobs"])
            problems |= dict.fromkeys(lines[has_no_token].tolist(), _NO_TOKEN_LEFT)
            problems |= dict.fromkeys(lines[np.isnan(records["entropy"])].tolist(), NOT_FINITE)
        return Sampled(tokens, packed.tolist(), dict(sorted(problems.items())))

    def placeholders(self) -> np.ndarray:
        """For each row, a negative number that can stand for its token in the next forward."""
        placeholders = np.empty_like(self._lines)
        placeholders[self._lines] = -1 - np.arange(len(self._lines))
        return placeholders

    def fill_placeholders(self, tokens: Tensor) -> None:
        """Write the sampled tokens over their placeholders in ``tokens [t]``, on the device."""
        sampled = torch.cat([x.table[:, 0] for x in self._groups])[(-1 - tokens).clamp_(min=0)]
        tokens.copy_(torch.where(tokens < 0, sampled, tokens))


class Sampler:
    """Samples each row's next token. A row's noise comes from the row alone."""

    def __init__(self, never_sampled: Callable[[], Sequence[int]], device: torch.device) -> None:
        self._never_sampled, self._device = cache(never_sampled), device
        self._banned_ids: dict[frozenset[int], Tensor] = {}  # by the stop tokens among them
        self.policy_version = 0

    def start(self, wanted: NextTokens, logits: Tensor, graphs: Graphs | None = None) -> Sampling:
        """Start sampling a token for each of ``wanted``. ``logits [k, v]`` are left unchanged.

        If they are those of ``graphs``, then so far as the settings allow, sampling is replayed.
        """
        ids, groups = wanted.table.settings_ids, []
        graphs = graphs if graphs and graphs.logits is logits else None
        for each in dict.fromkeys(ids.tolist()):
            lines = np.flatnonzero(ids == each)
            own = wanted if len(lines) == len(wanted) else wanted[lines]
            settings = own.table.rows[0].settings.sampling
            table = self._table(settings, own, logits, graphs)
            groups.append(_Group(lines, settings.layout, table))
        return Sampling(groups)

    def _table(
        self, settings: SamplingSettings, wanted: NextTokens, logits: Tensor, graphs: Graphs | None
    ) -> Tensor:
        table, b = wanted.table, len(wanted)
        indices = wanted.logit_indices.T[table.has_branch[0]]  # [branches, b]
        is_too_short = bool((table.lengths < settings.min_new_tokens).any())
        banned_ids = self._banned(settings.stop_tokens if is_too_short else frozenset())
        if graphs is None or settings.reads_rows:
            keys, positions = to_device([table.noise_keys, table.lengths], self._device)
            selected, rows = [_select(logits, x) for x in indices], table.rows.tolist()
            inputs = _Inputs(selected, keys, positions, banned_ids, rows)
            return self._sample_as_table(settings, inputs)
        numbers = np.zeros((2 + len(indices), bucket(b)), np.int64)
        numbers[:, :b] = table.noise_keys, table.lengths, *indices
        step = partial(self._sample_in_chunks, settings, logits, graphs.load(numbers), banned_ids)
        return graphs.run((settings, numbers.shape, is_too_short), step)[:b].clone()

    def _sample_in_chunks(
        self, settings: SamplingSettings, logits: Tensor, numbers: Tensor, banned_ids: Tensor
    ) -> Tensor:
        """The step that is replayed. ``numbers`` are the keys, positions and logits' indices."""
        tables = []
        for keys, positions, *indices in numbers.split(SAMPLED_AT_ONCE, dim=1):
            inputs = _Inputs([logits[x] for x in indices], keys, positions, banned_ids)
            tables.append(self._sample_as_table(settings, inputs))
            del inputs  # before the next chunk's logits are copied
        return torch.cat(tables)

    def _sample_as_table(self, settings: SamplingSettings, inputs: _Inputs) -> Tensor:
        (tokens, records), layout = self._sample(settings, inputs), settings.layout
        columns = [_as_bits(records[name], layout[name]) for name in layout.names or ()]
        return torch.column_stack([tokens.int(), *columns])

    def _sample(
        self, settings: SamplingSettings, inputs: _Inputs
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """For rows with equal settings: their tokens ``[b]``, and each record by its name."""
        logits = scores = inputs.logits[0]
        if len(inputs.logits) > 1:
            scores = guide(logits, inputs.logits[1], settings.guidance_scale)
        if settings.reads_rows:
            scores = _process(settings, inputs.rows, scores)
        policy = Distribution(logits, settings.logprob_temperature)
        is_the_policy = scores is logits and not (settings.filters or len(inputs.banned_ids))
        with self._banning(scores, settings, inputs):
            if settings.temperature == 0:
                best, tokens = scores.max(-1)
                sampling_logprobs = (best - best).float()  # 0, or NaN if no token was left
            else:
                distribution = policy if is_the_policy else _filtered(scores, settings)
                tokens = draw(distribution, inputs.keys, inputs.positions)
                sampling_logprobs = distribution.logprobs(tokens)
                scores = distribution.scores
            records = {}
            if "set_size" in (settings.layout.names or ()):
                records = set_records(scores, None if settings.temperature else tokens)
        records |= {
            "logprobs": policy.logprobs(tokens),
            "sampling_logprobs": sampling_logprobs,
            "entropy": policy.entropy(),
            "policy_version": torch.full_like(tokens, self.policy_version, dtype=torch.int32),
        }
        if settings.top_logprobs:
            records["top_tokens"], records["top_logprobs"] = policy.likeliest(settings.top_logprobs)
        return tokens, records

    @contextmanager
    def _banning(
        self, scores: Tensor, settings: SamplingSettings, inputs: _Inputs
    ) -> Iterator[None]:
        """Rule the banned ids out for the block. They are few, so ``scores`` is not copied."""
        ids, always = inputs.banned_ids, len(self._never_sampled())
        if not len(ids):
            yield
            return
        before = scores.index_select(1, ids)
        banned = torch.full_like(before, -torch.inf)
        if len(ids) > always:
            is_too_short = inputs.positions[:, None] < settings.min_new_tokens
            banned[:, always:] = before[:, always:].masked_fill(is_too_short, -torch.inf)
        scores.index_copy_(1, ids, banned)
        yield
        scores.index_copy_(1, ids, before)

    def _banned(self, stop_tokens: frozenset[int]) -> Tensor:
        if stop_tokens not in self._banned_ids:
            always = self._never_sampled()
            ids = [*always, *stop_tokens.difference(always)]
            self._banned_ids[stop_tokens] = to_device(ids, self._device)
        return self._banned_ids[stop_tokens]


def _process(settings: SamplingSettings, rows: Sequence[Row], logits: Tensor) -> Tensor:
    """A copy of the logits after penalties, processors and the grammar."""
    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    apply_penalties(settings.penalties, rows, scores)
    for index, processor in enumerate(settings.processors):
        scores = processor(rows, scores)
        if not isinstance(scores, Tensor) or scores.shape != logits.shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(
                f"logits_processors[{index}] must return a tensor of shape "
                f"{list(logits.shape)}, and returned {got}"
            )
    if settings.processors:  # what the last one returned may be a tensor that it keeps
        scores = scores.to(torch.float32, copy=True)
    return scores if settings.grammar is None else settings.grammar(rows, scores)


def guide(logits: Tensor, negative_logits: Tensor, scale: float) -> Tensor:
    """``negative + scale * (prompt - negative)``, in log-probabilities."""
    prompt, negative = log_softmax(logits), log_softmax(negative_logits)
    guided = negative + scale * (prompt - negative)
    return guided.masked_fill_(prompt == -torch.inf, -torch.inf)  # a token's logprob must be finite


def draw(distribution: Distribution, keys: Tensor, positions: Tensor) -> Tensor:
    """``[b]``: choose a segment of the vocabulary, and then a token in it, each by Gumbel-max.

    That is exact, and needs a few hundred random numbers per row in place of ``v``. Unlike an
    inverse CDF, it lets rounding change the token only on a near tie.
    """
    weights, v = distribution.segment_weights, distribution.scores.shape[1]
    noise = gumbel(keys, positions, SEGMENT + weights.shape[1])
    token_noise, segment_noise = noise[:, :SEGMENT], noise[:, SEGMENT:]
    first = (weights.log() + segment_noise).argmax(-1) * SEGMENT
    candidates = first[:, None] + torch.arange(SEGMENT, device=weights.device)
    noisy = distribution.log_weights(candidates.clamp(max=v - 1)) + token_noise
    return first + noisy.masked_fill(candidates >= v, -torch.inf).argmax(-1)


def _as_bits(x: Tensor, dtype: np.dtype) -> Tensor:
    return x.float().view(torch.int32) if dtype.base.kind == "f" else x.int()


def _filtered(scores: Tensor, settings: SamplingSettings) -> Distribution:
    """The distribution that is sampled from: temperature first, and then each filter."""
    if not settings.filters:
        return Distribution(scores, settings.temperature)
    scores = (scores - scores.amax(-1, keepdim=True).float()).div_(settings.temperature)
    for apply, value in settings.filters:
        scores = apply(scores, value)
    return Distribution(scores, 1.0)


def _select(logits: Tensor, indices: np.ndarray) -> Tensor:
    """``logits[indices]``. In plain decoding those are the first lines, and nothing is copied."""
    if np.array_equal(indices, np.arange(len(indices))):
        return logits[: len(indices)]
    return logits[to_device(indices, logits.device)]
