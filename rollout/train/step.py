"""One training step: generate, reward, score, update. An ``Algorithm`` plugs into it.

Ranks share out the work of each phase, and each then holds the whole batch's result, which is
small. So advantages, minibatches and metrics are those of one process, however many there are.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor, nn

from rollout.advantages import group_sizes
from rollout.distributed import groups as ranks
from rollout.losses import token_mean
from rollout.result import Rollouts
from rollout.rewards.calling import Conversation, Reward, Sample, judge, samples_of
from rollout.train.data import Example, derive_seed, permutation
from rollout.train.updater import Updater

Metrics = dict[str, float | None]
Targets = dict[str, Tensor]  # each with one row a sample
Generated = tuple[Rollouts, list[Conversation] | None]  # with an environment, the conversations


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
    new_tokens: int  # the most in a row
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
    errors: list[str]  # of the rows that are left out, because their environment failed


@dataclass(kw_only=True)
class Trainer:
    algorithm: Algorithm
    generate: Callable[[Sequence[Example], int, list[int]], Generated]  # with n, and a seed each
    rewards: Sequence[Reward]
    reference: Callable[[Rollouts], Tensor] | None
    updater: Updater
    settings: Settings

    def collect(self, examples: Sequence[Example], n: int, seed: int, *, learn: bool) -> Experience:
        """The half of a step that changes no weight. Only to ``learn`` are targets made."""
        settings, metrics, targets = self.settings, Metrics(), Targets()
        costs = (len(example.tokens) + n * settings.new_tokens for example in examples)
        shares = ranks.share_out(enumerate(costs), ranks.count())
        own = [examples[index] for index in shares[ranks.rank()]]
        with _timed(metrics, "generate"):
            part, talks = self.generate(own, n, [seed * 2**32 + i for i in shares[ranks.rank()]])
        with _timed(metrics, "reward"):
            kept = [row for row, error in enumerate(part.errors) if error is None]
            samples = samples_of(own, part, talks or ())
            rewards = judge(self.rewards, [samples[row] for row in kept])
            out, rewards = join(part[kept], rewards, shares[ranks.rank()])
        errors = [x for each in ranks.everyones(part.errors) for x in each if x is not None]
        if not len(out):
            raise ValueError(f"the environment failed in all {len(errors)} samples: {errors[0]}")
        with _timed(metrics, "score"), torch.no_grad():
            reference = None
            if self.reference is not None:
                reference = in_batches(self.reference, out, settings.forward_rows)
            if learn:
                penalised = penalise(rewards["reward"], out, settings)
                targets = self.algorithm.targets(out, penalised, reference)
        metrics = _describe(out, rewards, reference) | metrics
        if talks is not None:
            metrics |= {"turns": _mean_turns(out), "environment_errors": len(errors)}
        return Experience(
            out, samples_of(examples, out), rewards["reward"], metrics, targets, errors
        )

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
        whole, gap = self.algorithm.count(experience.out[rows]), 0.0
        passes = min(self.settings.accumulation, -(-len(rows) // ranks.count()))
        for part in rows.tensor_split(ranks.count())[ranks.rank()].tensor_split(passes):
            # A rank with no rows left must still join the collectives, with a weight of 0.
            share = self.algorithm.count(experience.out[part]) / whole
            out = experience.out[part := part if len(part) else rows[:1]]
            loss = self.algorithm.loss(out, {k: x[part] for k, x in experience.targets.items()})
            self.updater.backward(loss.value * (share * ranks.count()))  # FSDP2 takes the mean
            for key, value in {"loss": loss.value, **loss.metrics}.items():
                totals[key] += value.item() * share
            gap = max(gap, (loss.logprobs - out.logprobs).abs().max().item())
        all_totals, gaps = zip(*ranks.everyones((totals, gap)), strict=True)
        sums = {key: sum(each[key] for each in all_totals) for key in totals}
        return sums | {"logprob_gap": max(gaps)} | self.updater.update()

    def _minibatches(self, out: Rollouts, seed: int) -> Iterator[Tensor]:
        """Prompts are shuffled, and their samples stay together to share the prompt's forward."""
        groups = torch.arange(len(out)).split(group_sizes(out.prompt_index))
        for epoch in range(self.settings.epochs):
            order = permutation(len(groups), derive_seed(seed, "minibatches", epoch))
            yield from torch.cat([groups[i] for i in order]).split(self.settings.minibatch)


def in_batches(read: Callable[[Rollouts], Tensor], out: Rollouts, rows: int | None) -> Tensor:
    """``read(out)``, shared among the ranks, on so many rows at a time. It has no gradient."""
    shares = torch.arange(len(out)).tensor_split(ranks.count())
    size = rows or len(shares[0])  # every rank makes as many calls as the first
    parts = [read(out[shares[ranks.rank()][i : i + size]]) for i in range(0, len(shares[0]), size)]
    return torch.cat(ranks.everyones(torch.cat(parts).cpu())).to(out.tokens.device)


def join(
    part: Rollouts, rewards: dict[str, list[float]], share: list[int]
) -> tuple[Rollouts, dict[str, list[float]]]:
    """All ranks' rollouts and rewards, in prompt order. ``share`` numbers this rank's prompts."""
    if ranks.count() == 1:
        return part, rewards
    own = [share[index] for index in part.prompt_index.tolist()]
    parts, all_rewards, places = zip(*ranks.everyones((part.to("cpu"), rewards, own)), strict=True)
    prompt_index = torch.tensor([index for each in places for index in each], dtype=torch.long)
    order = prompt_index.argsort(stable=True)
    out = replace(Rollouts.cat(parts), prompt_index=prompt_index)[order].to(part.tokens.device)
    out.stats.seconds = max(each.stats.seconds for each in parts)
    joined = {name: [x for each in all_rewards for x in each[name]] for name in rewards}
    return out, {name: [values[i] for i in order.tolist()] for name, values in joined.items()}


def penalise(rewards: list[float], out: Rollouts, settings: Settings) -> Tensor:
    """``[b]``. The penalty replaces the reward of a row that is too short or never stopped."""
    unstopped = [settings.penalise_no_stop and why != "stop" for why in out.finish_reasons]
    is_short = out.response_mask.sum(1) < settings.min_length
    is_bad = is_short | is_short.new_tensor(unstopped)
    return out.logprobs.new_tensor(rewards).masked_fill(is_bad, settings.penalty)


def _describe(out: Rollouts, rewards: dict[str, list[float]], reference: Tensor | None) -> Metrics:
    return {
        **{name: fmean(values) for name, values in rewards.items()},
        "kl": None if reference is None else (out.logprobs - reference).sum(1).mean().item(),
        "entropy": token_mean(out.entropy, out.response_mask).item(),
        "response_length": fmean(out.response_mask.sum(1).tolist()),
        "stop_rate": out.finish_reasons.count("stop") / len(out),
        "generated_tokens": out.stats.generated,
        **({"acceptance_rate": out.stats.acceptance_rate} if out.stats.drafted else {}),
    }


def _mean_turns(out: Rollouts) -> float:
    mask = out.response_mask
    return 1 + int((mask[:, 1:] & ~mask[:, :-1]).sum()) / len(out)


@contextmanager
def _timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"{phase}_seconds"] = time.perf_counter() - start
