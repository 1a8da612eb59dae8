"""One training step: generate, reward, score, update. An ``Algorithm`` plugs into it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor, nn

from rollout.result import Rollouts
from rollout.train.data import Example, derive_seed, permutation
from rollout.train.judging import Reward, Sample, judge, samples_of
from rollout.train.losses import token_mean
from rollout.train.updater import Updater

Metrics = dict[str, float | None]
Targets = dict[str, Tensor]  # each with one row a sample


@dataclass(frozen=True)
class Loss:
    value: Tensor  # a mean over ``Algorithm.count`` things
    logprobs: Tensor  # [b, r], the trainer's
    metrics: dict[str, Tensor]  # means over the same things


class Algorithm(Protocol):
    """How advantages and the loss are made."""

    models: dict[str, nn.Module]  # all that it trains, the policy first

    def targets(self, out: Rollouts, rewards: Tensor, reference: Tensor | None) -> Targets:
        """All that the loss needs, from ``rewards [b]`` and the reference's logprobs ``[b, r]``."""

    def loss(self, out: Rollouts, targets: Targets) -> Loss:
        """Of some of the rows."""

    def count(self, out: Rollouts) -> int:
        """The tokens or rows that the loss averages over, which weighs a part against the whole."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int
    minibatch: int  # rows an update
    accumulation: int  # backward passes an update
    forward_rows: int | None  # rows a forward without gradients
    penalise_no_stop: bool
    min_length: int
    penalty: float


@dataclass(frozen=True)
class Experience:
    out: Rollouts
    samples: list[Sample]
    rewards: list[float]  # before penalties and KL
    metrics: Metrics
    targets: Targets


@dataclass(kw_only=True)
class Trainer:
    algorithm: Algorithm
    generate: Callable[[list[list[int]], int, int], Rollouts]  # from prompts, n and a seed
    rewards: Sequence[Reward]
    reference: Callable[[Rollouts], Tensor] | None
    updater: Updater
    settings: Settings

    def collect(self, examples: Sequence[Example], n: int, seed: int, *, learn: bool) -> Experience:
        """The half of a step that changes no weight. Only to ``learn`` are targets made."""
        settings, metrics, targets = self.settings, Metrics(), Targets()
        with _timed(metrics, "generate"):
            out = self.generate([example.tokens for example in examples], n, seed)
        with _timed(metrics, "reward"):
            rewards = judge(self.rewards, samples := samples_of(examples, out))
        with _timed(metrics, "score"), torch.no_grad():
            reference = None
            if self.reference is not None:
                reference = in_batches(self.reference, out, settings.forward_rows)
            if learn:
                penalised = penalise(rewards["reward"], out, settings)
                targets = self.algorithm.targets(out, penalised, reference)
        metrics = _describe(out, rewards, reference) | metrics
        return Experience(out, samples, rewards["reward"], metrics, targets)

    def learn(self, experience: Experience, seed: int) -> Metrics:
        """The other half. Returns the metrics of the whole step."""
        metrics, updates = dict(experience.metrics), []
        with _timed(metrics, "update"):
            for rows in self._minibatches(experience.out, seed):
                updates.append(self._update(experience, rows))
        means = {key: fmean(update[key] for update in updates) for key in updates[0]}
        return metrics | means | {key: updates[0][key] for key in ("logprob_gap", "lr")}

    def _update(self, experience: Experience, rows: Tensor) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        whole = self.algorithm.count(experience.out[rows])
        for part in rows.tensor_split(min(self.settings.accumulation, len(rows))):
            out = experience.out[part]
            loss = self.algorithm.loss(out, {k: x[part] for k, x in experience.targets.items()})
            share = self.algorithm.count(out) / whole
            self.updater.backward(loss.value * share)
            for key, value in {"loss": loss.value, **loss.metrics}.items():
                totals[key] += value.item() * share
            gap = (loss.logprobs - out.logprobs).abs().max().item()
            totals["logprob_gap"] = max(totals["logprob_gap"], gap)
        return totals | self.updater.update()

    def _minibatches(self, out: Rollouts, seed: int) -> Iterator[Tensor]:
        """Prompts are shuffled, and their samples stay together to share the prompt's forward."""
        groups = torch.arange(len(out)).view(int(out.prompt_index.max()) + 1, -1)
        for epoch in range(self.settings.epochs):
            order = permutation(len(groups), derive_seed(seed, "minibatches", epoch))
            yield from groups[order].flatten().split(self.settings.minibatch)


def in_batches(read: Callable[[Rollouts], Tensor], out: Rollouts, rows: int | None) -> Tensor:
    """``read(out)``, on so many rows at a time."""
    rows = rows or len(out)
    return torch.cat([read(out[start : start + rows]) for start in range(0, len(out), rows)])


def penalise(rewards: list[float], out: Rollouts, settings: Settings) -> Tensor:
    """``[b]``. The penalty replaces the reward of a row that is too short or never stopped."""
    unstopped = [settings.penalise_no_stop and why != "stop" for why in out.finish_reasons]
    is_bad = (out.lengths < settings.min_length) | out.lengths.new_tensor(unstopped).bool()
    return out.logprobs.new_tensor(rewards).masked_fill(is_bad, settings.penalty)


def _describe(out: Rollouts, rewards: dict[str, list[float]], reference: Tensor | None) -> Metrics:
    return {
        **{name: fmean(values) for name, values in rewards.items()},
        "kl": None if reference is None else (out.logprobs - reference).sum(1).mean().item(),
        "entropy": token_mean(out.entropy, out.response_mask).item(),
        "response_length": fmean(out.lengths.tolist()),
        "stop_rate": out.finish_reasons.count("stop") / len(out),
        "generated_tokens": out.stats.generated,
        **({"acceptance_rate": out.stats.acceptance_rate} if out.stats.drafted else {}),
    }


@contextmanager
def _timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"{phase}_seconds"] = time.perf_counter() - start
