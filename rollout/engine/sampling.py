"""From logits to a token, its logprobs and the entropy.

::

    logits ─┬─ / temperature ──▶ logprob, entropy, top_logprobs
            └─ guidance ─ penalties ─ processors ─ grammar and bans ─┐
                  token, sampling_logprob ◀── filters ─ / temperature ┘
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rollout.engine.filters import FILTERS
from rollout.engine.noise import gumbel
from rollout.engine.options import LogitsProcessor, Options
from rollout.engine.processors import apply_penalties, as_row_processor
from rollout.engine.row import NextToken, Penalties, Row, SampledToken, SamplingSettings
from rollout.errors import InputError
from rollout.kernels.device import Download, to_device
from rollout.kernels.softmax import SEGMENT, Distribution, log_softmax
from rollout.models.tokenizers import Tokenizer
from rollout.result import record_layout

NOT_FINITE = "got NaN or infinite logits from the model; check its weights and dtype"
_NO_TOKEN_LEFT = (
    "has no token left to sample: guidance or logits_processors returned NaN or +inf, or they, the "
    "grammar and the minimum length ruled every token out"
)
Groups = dict[SamplingSettings, list[int]]  # for each set of settings, its places in ``wanted``


def sampling_settings(
    options: Options, stop_tokens: frozenset[int], grammar: LogitsProcessor | None
) -> SamplingSettings:
    filters = [
        (each.apply, getattr(options, name))
        for name, each in FILTERS.items()
        if getattr(options, name) not in (None, each.off)
    ]
    processors = tuple(options.logits_processors or ())
    return SamplingSettings(
        temperature=options.temperature,
        filters=tuple(filters),
        guidance_scale=options.guidance_scale,
        penalties=Penalties(
            options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        ),
        top_logprobs=options.top_logprobs,
        layout=record_layout(options),
        grammar=grammar,
        min_new_tokens=options.min_new_tokens,
        stop_tokens=stop_tokens,
        processors=tuple(map(as_row_processor, processors)),
        processor_ids=tuple(map(id, processors)),
    )


class Sampling:
    """Tokens that the device may still be sampling.

    Args:
        tables: For each group, a line per token: its id and its records, as the bits of int32s.
    """

    def __init__(self, wanted: Sequence[NextToken], groups: Groups, tables: list[Tensor]) -> None:
        self._wanted, self._groups, self._tables = wanted, groups, tables
        self._download = Download(torch.cat([table.flatten() for table in tables]))

    def wait(self) -> list[SampledToken]:
        """One for each of ``wanted``. This is the step's one wait for the device."""
        data, sampled = self._download.wait().numpy(), dict[int, SampledToken]()
        for (settings, places), table in zip(self._groups.items(), self._tables, strict=True):
            lines, data = data[: table.numel()].reshape(table.shape), data[table.numel() :]
            records = lines[:, 1:].copy().view(settings.layout)[:, 0]
            packed = records.view(f"V{records.itemsize}").tolist()
            tokens = map(SampledToken, lines[:, 0].tolist(), packed, _problems(records))
            sampled.update(zip(places, tokens, strict=True))
        return [sampled[place] for place in range(len(sampled))]

    def placeholders(self) -> dict[Row, int]:
        """For each row, a negative number that can stand for its token in the next forward."""
        order = (place for places in self._groups.values() for place in places)
        return {self._wanted[place].row: -1 - line for line, place in enumerate(order)}

    def fill_placeholders(self, tokens: Tensor) -> None:
        """Write the sampled tokens over their placeholders in ``tokens [t]``, on the device."""
        sampled = torch.cat([table[:, 0] for table in self._tables])[(-1 - tokens).clamp_(min=0)]
        tokens.copy_(torch.where(tokens < 0, sampled, tokens))


class Sampler:
    """Samples each row's next token. A row's noise comes from the row alone."""

    def __init__(self, vocab_size: int, tokenizer: Tokenizer | None, device: torch.device) -> None:
        self._vocab_size, self._tokenizer, self._device = vocab_size, tokenizer, device
        self.policy_version = 0

    def start(self, wanted: Sequence[NextToken], logits: Tensor) -> Sampling:
        """Start sampling a token for each of ``wanted``. ``logits [k, v]`` are left unchanged."""
        groups, tables = _group_by_settings(wanted), []
        for settings, places in groups.items():
            tokens, records = self._sample(settings, [wanted[place] for place in places], logits)
            layout = settings.layout
            columns = [_as_bits(records[name], layout[name]) for name in layout.names or ()]
            tables.append(torch.column_stack([tokens.int(), *columns]))
        return Sampling(wanted, groups, tables)

    def _sample(
        self, settings: SamplingSettings, wanted: Sequence[NextToken], all_logits: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """For rows with equal settings: their tokens ``[b]``, and each record by its name."""
        rows = [each.row for each in wanted]
        logits = scores = _select(all_logits, [each.logit_indices[0] for each in wanted])
        if len(wanted[0].logit_indices) > 1:  # guidance
            negative = _select(all_logits, [each.logit_indices[1] for each in wanted])
            scores = guide(logits, negative, settings.guidance_scale)
        scores = self._process(settings, rows, scores)
        policy = Distribution(logits, settings.logprob_temperature)
        if settings.temperature == 0:
            best, tokens = scores.max(-1)
            sampling_logprobs = (best - best).float()  # 0, or NaN if no token was left
        else:
            is_the_policy = scores is logits and not settings.filters
            distribution = policy if is_the_policy else _filtered(scores, settings)
            tokens = draw(distribution, rows)
            sampling_logprobs = distribution.logprobs(tokens)
        records = {
            "logprobs": policy.logprobs(tokens),
            "sampling_logprobs": sampling_logprobs,
            "entropy": policy.entropy(),
            "policy_version": torch.full_like(tokens, self.policy_version, dtype=torch.int32),
        }
        if settings.top_logprobs:
            records["top_tokens"], records["top_logprobs"] = policy.likeliest(settings.top_logprobs)
        return tokens, records

    def _process(self, settings: SamplingSettings, rows: Sequence[Row], logits: Tensor) -> Tensor:
        """The logits after penalties, processors and bans. With none, the very same tensor."""
        too_short = []
        if settings.min_new_tokens and settings.stop_tokens:
            minimum = settings.min_new_tokens
            too_short = [i for i, row in enumerate(rows) if len(row.completion) < minimum]
        has_penalties = settings.penalties != Penalties()
        has_bans = settings.grammar or too_short or len(self._undecodable_ids)
        if not (has_penalties or settings.processors or has_bans):
            return logits
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if has_penalties:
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
        if settings.grammar is not None:
            scores = settings.grammar(rows, scores)
        if too_short:
            short_rows = to_device(too_short, self._device)[:, None]
            stop_ids = to_device(list(settings.stop_tokens), self._device)
            scores.index_put_((short_rows, stop_ids), scores.new_full((), -torch.inf))
        return scores.index_fill_(1, self._undecodable_ids, -torch.inf)

    @cached_property
    def _undecodable_ids(self) -> Tensor:
        """The ids that the model has and the tokenizer lacks, which are never sampled."""
        if self._tokenizer is None:
            return to_device([], self._device)
        missing = set(range(self._vocab_size)) - self._tokenizer.decodable_ids()
        return to_device(sorted(missing), self._device)


def guide(logits: Tensor, negative_logits: Tensor, scale: float) -> Tensor:
    """``negative + scale * (prompt - negative)``, in log-probabilities."""
    prompt, negative = log_softmax(logits), log_softmax(negative_logits)
    guided = negative + scale * (prompt - negative)
    return guided.masked_fill_(prompt == -torch.inf, -torch.inf)  # a token's logprob must be finite


def draw(distribution: Distribution, rows: Sequence[Row]) -> Tensor:
    """``[b]``: choose a segment of the vocabulary, and then a token in it, each by Gumbel-max.

    That is exact, and needs a few hundred random numbers per row in place of ``v``. Unlike an
    inverse CDF, it lets rounding change the token only on a near tie.
    """
    weights, v = distribution.segment_weights, distribution.scores.shape[1]
    counters = [row.noise_key for row in rows], [len(row.completion) for row in rows]
    keys, positions = to_device(counters, weights.device)
    noise = gumbel(keys, positions, SEGMENT + weights.shape[1])
    token_noise, segment_noise = noise[:, :SEGMENT], noise[:, SEGMENT:]
    first = (weights.log() + segment_noise).argmax(-1) * SEGMENT
    candidates = first[:, None] + torch.arange(SEGMENT, device=weights.device)
    noisy = distribution.log_weights(candidates.clamp(max=v - 1)) + token_noise
    return first + noisy.masked_fill(candidates >= v, -torch.inf).argmax(-1)


def _as_bits(x: Tensor, dtype: np.dtype) -> Tensor:
    return x.float().view(torch.int32) if dtype.base.kind == "f" else x.int()


def _problems(records: np.ndarray) -> list[str | None]:
    columns = np.isnan(records["entropy"]), np.isfinite(records["sampling_logprobs"])
    return [
        NOT_FINITE if is_nan else None if has_token else _NO_TOKEN_LEFT
        for is_nan, has_token in zip(*(x.tolist() for x in columns), strict=True)
    ]


def _group_by_settings(wanted: Sequence[NextToken]) -> Groups:
    groups: Groups = defaultdict(list)
    start = 0
    # Neighbours mostly share their settings, which are then hashed once per run and not per row.
    for settings, run in groupby(each.row.settings.sampling for each in wanted):
        end = start + len(list(run))
        groups[settings] += range(start, end)
        start = end
    return groups


def _filtered(scores: Tensor, settings: SamplingSettings) -> Distribution:
    """The distribution that is sampled from: temperature first, and then each filter."""
    scores = scores.float()
    scores = (scores - scores.amax(-1, keepdim=True)) / settings.temperature
    for apply, value in settings.filters:
        scores = apply(scores, value)
    return Distribution(scores, 1.0)


def _select(logits: Tensor, indices: list[int]) -> Tensor:
    """``logits[indices]``. In plain decoding that is all of them, and nothing is copied."""
    if indices == list(range(len(logits))):
        return logits
    return logits[to_device(indices, logits.device)]
