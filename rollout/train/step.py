"""The training step: generate, reward, score, update. An ``Algorithm`` plugs into it.

Ranks split the work of each phase, and each then holds the whole batch's result, which is small. So
advantages, minibatches and metrics are those of one process, however many there are.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.distributed.groups import Group, all_gather
from rollout.kernels.device_memory import peak_memory
from rollout.result import Rollouts
from rollout.train.algorithm import Algorithm, Batch, Targets
from rollout.train.backlog import Backlog
from rollout.train.collector import Collector, Order
from rollout.train.data import Example, Position, derive_seed, permutation
from rollout.train.data_parallel import forward_as_in_updates, forward_in_passes, sum_over_ranks
from rollout.train.experience import Experience
from rollout.train.metrics import (
    LOGGED,
    Metrics,
    divergences,
    reward_metrics,
    rewards_that_failing_cannot_raise,
    sample_metrics,
    share_of_equal_groups,
    timed,
)
from rollout.train.pass_at_k import PassRates
from rollout.train.passes import Passes
from rollout.train.selection import Rules
from rollout.train.updater import Updater

Scorer = Callable[[Rollouts], Tensor]


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    rules: Rules  # by which groups make a step
    n: int  # samples per prompt
    temperature: float
    epochs: int  # passes over a step's samples
    minibatch_rows: int  # per update


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    n: int
    temperature: float
    pass_threshold: float
    pass_at: Sequence[int] | None


@dataclass(kw_only=True)
class Trainer:
    algorithm: Algorithm
    collector: Collector
    # Each of these three gives the logprobs under that model.
    policy: Scorer
    reference: Scorer | None
    teacher: Scorer | None
    updater: Updater
    settings: StepSettings
    evaluation: EvaluationSettings
    passes: Passes
    group: Group

    def step(
        self,
        example_at: Callable[[int], Example],
        backlog: Backlog,
        seed: int,
        position: Position,
        before_update: Callable[[], object],
    ) -> tuple[Experience, Metrics, Backlog]:
        """Train on one batch. No weight changes until ``before_update`` has been called."""
        settings = self.settings
        order = Order(
            example_at=example_at,
            rules=settings.rules,
            n=settings.n,
            temperature=settings.temperature,
            seed=seed,
            position=position,
        )
        experience, backlog = self.collector.collect(order, backlog)  # generate, and reward
        metrics = _describe(experience) | {"score_seconds": 0.0, "update_seconds": 0.0}
        rewards = self.collector.penalty.apply(experience.rewards, experience.out)
        rows = [row for row, reward in enumerate(rewards) if reward is not None]
        if not rows:  # no reward could score any sample
            before_update()
            return replace(experience, advantages=[0.0] * len(rewards)), metrics, backlog
        with timed("score", metrics), torch.no_grad():
            batch = self._batch(experience.out[rows], [rewards[row] for row in rows], seed)
            targets = self.algorithm.targets(batch)
        before_update()
        with timed("update", metrics):
            update_metrics = self._update(batch, targets, order.version)
        for name in metrics.keys() & update_metrics.keys():  # a reward and the loss both log it
            update_metrics[name.replace(LOGGED, f"{LOGGED}loss/")] = update_metrics.pop(name)
        metrics |= update_metrics | self._describe_training(batch)
        return _with_advantages(experience, rows, targets), metrics, backlog

    def evaluate(
        self, examples: Sequence[Example], seed: int, position: Position, earlier: Metrics
    ) -> tuple[Experience, Metrics]:
        """Reward samples of each example, and change nothing. ``earlier`` is the last result."""
        order = Order(
            example_at=examples.__getitem__,
            rules=Rules(batch_size=len(examples)),
            n=self.evaluation.n,
            temperature=self.evaluation.temperature,
            seed=seed,
            position=position,
        )
        experience, _ = self.collector.collect(order, Backlog())
        out, metrics = experience.out, _describe(experience)
        with timed("score", metrics), torch.no_grad():
            if self.reference or self.teacher:
                run = partial(forward_in_passes, out=out, passes=self.passes)
                others = (run(model) if model else None for model in (self.reference, self.teacher))
                metrics |= divergences(out, run(self.policy), *others)
        if experience.rewards.names:
            metrics |= rewards_that_failing_cannot_raise(experience.rewards, earlier)
            metrics |= self._pass_rates(experience, len(examples))
        return experience, metrics

    def _batch(self, out: Rollouts, rewards: list[float | None], seed: int) -> Batch:
        epochs = [self._minibatches(out, seed, epoch) for epoch in range(self.settings.epochs)]
        run = partial(forward_as_in_updates, out=out, minibatches=epochs[0], passes=self.passes)
        return Batch(
            out=out,
            rewards=out.logprobs.new_tensor(rewards),
            reference=run(self.reference) if self.reference else None,
            teacher=run(self.teacher) if self.teacher else None,
            epochs=epochs,
            passes=self.passes,
        )

    def _minibatches(self, out: Rollouts, seed: int, epoch: int) -> list[Tensor]:
        """Prompts are shuffled, and their samples stay together to share the prompt's forward."""
        groups = torch.arange(len(out)).split(group_sizes(out.prompt_index))
        order = permutation(len(groups), derive_seed(seed, "minibatches", epoch))
        return list(torch.cat([groups[i] for i in order]).split(self.settings.minibatch_rows))

    def _update(self, batch: Batch, targets: Targets, version: int) -> Metrics:
        """Update the weights on each minibatch, and return the mean of the updates' metrics."""
        minibatches = [rows for epoch in batch.epochs for rows in epoch]
        out, metrics = batch.out, Metrics()
        seen = torch.zeros_like(out.logprobs)  # the logprobs in this rank's own forwards
        updates = [self._update_once(out, targets, rows, version, seen) for rows in minibatches]
        logprobs = (
            targets["logprobs"] if "logprobs" in targets else sum_over_ranks(seen, self.group)
        )
        for key in dict.fromkeys(key for update in updates for key in update):
            mean = fmean(update[key] for update in updates if key in update)
            metrics[key] = mean if math.isfinite(mean) else None  # JSON has no NaN
        has_new_tokens = _new_tokens(batch.out, version)[minibatches[0]].any()
        for key in ("logprob_gap", "logprob_gap_mean"):  # later updates have other weights
            metrics[key] = updates[0][key] if has_new_tokens else None
        metrics |= divergences(out, logprobs, batch.reference, batch.teacher)
        return metrics | {"lr": updates[0]["lr"]}

    def _update_once(
        self, out: Rollouts, targets: Targets, rows: Tensor, version: int, seen: Tensor
    ) -> dict[str, float]:
        minibatch, largest_gap = out[rows], 0.0
        is_new = _new_tokens(out, version)
        shares: dict[str, float] = defaultdict(float)
        for own_rows in self.passes.for_update(out, rows):
            # A rank without rows must still join the collectives, so it runs one at weight 0.
            part, weight = (own_rows, 1) if len(own_rows) else (rows[:1], 0)
            part_out, part_targets = out[part], {key: x[part] for key, x in targets.items()}
            loss = self.algorithm.loss(part_out, part_targets, minibatch)
            self.updater.backward(loss.value * (weight * self.group.size))  # FSDP2 takes their mean
            seen[own_rows] = loss.logprobs.detach()[: len(own_rows)]
            gaps = (loss.logprobs.detach() - part_out.logprobs).abs().where(is_new[part], 0)
            largest_gap = max(largest_gap, gaps.max().item())
            mean_gap = gaps.sum() / is_new[rows].sum().clamp(min=1)
            metrics = {"loss": loss.value, **loss.metrics, "logprob_gap_mean": mean_gap}
            for key, x in metrics.items():
                shares[key] += x.item() * weight
        all_shares, all_gaps = zip(*all_gather((shares, largest_gap), self.group), strict=True)
        keys = dict.fromkeys(key for each in all_shares for key in each)
        sums = {key: sum(each[key] for each in all_shares) for key in keys}
        return sums | {"logprob_gap": max(all_gaps)} | self.updater.update()

    def _describe_training(self, batch: Batch) -> Metrics:
        peaks = all_gather(peak_memory(batch.rewards.device), self.group)
        metrics: Metrics = {"peak_memory_gb": max(peaks) / 1e9}
        if self.settings.n > 1:
            share = share_of_equal_groups(batch.rewards, batch.out.prompt_index)
            metrics["frac_reward_zero_std"] = share
        return metrics

    def _pass_rates(self, experience: Experience, prompts: int) -> dict[str, float]:
        settings, rewards = self.evaluation, experience.rewards
        rates = PassRates(settings.n, settings.pass_threshold, settings.pass_at)
        for row, prompt in enumerate(experience.out.prompt_index.tolist()):
            parts = {name: scores[row] for name, scores in rewards.by_name.items()}
            if rewards.failures[row] is None:
                rates.add(prompt, rewards.totals[row], parts)
        return rates.metrics(prompts)


def _describe(experience: Experience) -> Metrics:
    metrics = reward_metrics(experience.rewards, experience.totals)
    metrics["failed_samples"] = len(experience.errors)
    return metrics | sample_metrics(experience.out) | experience.metrics


def _new_tokens(out: Rollouts, version: int) -> Tensor:
    """``[b, r]``, the tokens that the gap counts. An older policy's logprob is meant to differ."""
    return out.response_mask & (out.policy_version == version)


def _with_advantages(experience: Experience, rows: list[int], targets: Targets) -> Experience:
    """A sample that is not among the ``rows`` that were trained on has the advantage 0."""
    sums = experience.out.logprobs.new_zeros(len(experience.out))
    sums[rows] = targets["advantages"].sum(1)
    return replace(experience, advantages=(sums / experience.out.response_mask.sum(1)).tolist())
