"""The training step: generate, reward, score, update. An ``Algorithm`` plugs into it.

Ranks split the work of each phase, and each then holds the whole batch's result, which is small. So
advantages, minibatches and metrics are those of one process, however many there are.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.distributed.groups import Group, all_gather, split_by_cost
from rollout.errors import InputError
from rollout.kernels.device_memory import peak_memory
from rollout.result import Rollouts
from rollout.train.algorithm import Algorithm, Batch, Targets
from rollout.train.data import (
    Example,
    Position,
    Rewards,
    Sample,
    derive_seed,
    permutation,
    samples_of,
)
from rollout.train.data_parallel import forward_in_passes, gather_rollouts
from rollout.train.generation import BatchGenerator, Generated
from rollout.train.metrics import (
    LOGGED,
    Metrics,
    batch_metrics,
    mean_turns,
    share_of_equal_groups,
    timed,
)
from rollout.train.pass_at_k import PassRates
from rollout.train.passes import Passes
from rollout.train.updater import Updater


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """The reward that replaces that of a sample which is too short, or which never stopped."""

    value: float
    min_length: int
    requires_stop: bool

    def apply(self, rewards: list[float], out: Rollouts) -> Tensor:
        """``[b]``, the rewards after the penalty."""
        is_penalised = out.response_mask.sum(1) < self.min_length
        if self.requires_stop:
            is_penalised |= is_penalised.new_tensor([x != "stop" for x in out.finish_reasons])
        return out.logprobs.new_tensor(rewards).masked_fill(is_penalised, self.value)


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    n: int  # samples per prompt
    temperature: float
    max_new_tokens: int
    epochs: int  # passes over a step's samples
    minibatch_rows: int  # per update
    penalty: Penalty


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    n: int
    temperature: float
    pass_threshold: float
    pass_at: Sequence[int] | None


@dataclass(frozen=True)
class Experience:
    """The whole batch's samples and their rewards, without those whose environment failed."""

    out: Rollouts
    samples: list[Sample]
    rewards: Rewards  # before penalties and KL
    errors: list[str]  # of the samples that are left out
    advantages: list[float] | None = None  # in training: each sample's mean over its tokens


@dataclass(kw_only=True)
class Trainer:
    algorithm: Algorithm
    generator: BatchGenerator
    compute_rewards: Callable[[Sequence[Sample], Position], Rewards]
    reference: Callable[[Rollouts], Tensor] | None  # gives the reference model's logprobs
    teacher: Callable[[Rollouts], Tensor] | None  # gives the teacher's
    updater: Updater
    settings: StepSettings
    evaluation: EvaluationSettings
    passes: Passes
    group: Group

    def step(
        self,
        examples: Sequence[Example],
        seed: int,
        position: Position,
        before_update: Callable[[], object],
    ) -> tuple[Experience, Metrics]:
        """Train on one batch. No weight changes until ``before_update`` has been called."""
        times: Metrics = {}
        with timed("generate", times):
            own_prompts, generated = self._generate(examples, seed, self.settings)
        with timed("reward", times):
            experience = self._reward(examples, own_prompts, generated, position)
        with timed("score", times), torch.no_grad():
            batch = self._batch(experience, seed)
            targets = self.algorithm.targets(batch)
        before_update()
        with timed("update", times):
            update_metrics = self._update(batch, targets)
        metrics = self._describe(experience, batch.reference, batch.teacher)
        for name in metrics.keys() & update_metrics.keys():  # a reward and the loss both log it
            update_metrics[name.replace(LOGGED, f"{LOGGED}loss/")] = update_metrics.pop(name)
        metrics |= times | update_metrics | self._describe_training(batch)
        return _with_advantages(experience, targets), metrics

    def evaluate(
        self, examples: Sequence[Example], seed: int, position: Position
    ) -> tuple[Experience, Metrics]:
        """Reward samples of each example, and change nothing."""
        times: Metrics = {}
        with timed("generate", times):
            own_prompts, generated = self._generate(examples, seed, self.evaluation)
        with timed("reward", times):
            experience = self._reward(examples, own_prompts, generated, position)
        with timed("score", times), torch.no_grad():
            reference = self._logprobs(self.reference, experience.out)
            teacher = self._logprobs(self.teacher, experience.out)
        metrics = self._describe(experience, reference, teacher)
        return experience, metrics | self._pass_rates(experience, len(examples)) | times

    def _generate(
        self, examples: Sequence[Example], seed: int, sampling: StepSettings | EvaluationSettings
    ) -> tuple[list[int], Generated]:
        """Sample this rank's part of the examples. Returns their indices and their rollouts."""
        n, temperature = sampling.n, sampling.temperature
        costs = (len(example.tokens) + n * self.settings.max_new_tokens for example in examples)
        own = split_by_cost(enumerate(costs), self.group.size)[self.group.rank]
        seeds = [seed * 2**32 + index for index in own]
        return own, self.generator([examples[i] for i in own], seeds, n=n, temperature=temperature)

    def _reward(
        self,
        examples: Sequence[Example],
        own_prompts: list[int],
        generated: Generated,
        position: Position,
    ) -> Experience:
        """Reward this rank's samples, and gather those of all ranks."""
        own_out = generated.out
        samples = samples_of([examples[i] for i in own_prompts], own_out, generated.conversations)
        kept = [row for row, error in enumerate(own_out.errors) if error is None]
        own_rewards = self.compute_rewards([samples[row] for row in kept], position)
        out, rewards = gather_rollouts(own_out[kept], own_rewards, own_prompts, self.group)
        all_errors = all_gather(own_out.errors, self.group)
        errors = [error for each in all_errors for error in each if error is not None]
        if not len(out):
            raise InputError(f"the environment failed in all {len(errors)} samples: {errors[0]}")
        return Experience(out, samples_of(examples, out), rewards, errors)

    def _batch(self, experience: Experience, seed: int) -> Batch:
        out = experience.out
        return Batch(
            out=out,
            rewards=self.settings.penalty.apply(experience.rewards.totals, out),
            reference=self._logprobs(self.reference, out),
            teacher=self._logprobs(self.teacher, out),
            epochs=[self._minibatches(out, seed, epoch) for epoch in range(self.settings.epochs)],
            passes=self.passes,
        )

    def _logprobs(self, model: Callable[[Rollouts], Tensor] | None, out: Rollouts) -> Tensor | None:
        return None if model is None else forward_in_passes(model, out, self.passes)

    def _minibatches(self, out: Rollouts, seed: int, epoch: int) -> list[Tensor]:
        """Prompts are shuffled, and their samples stay together to share the prompt's forward."""
        groups = torch.arange(len(out)).split(group_sizes(out.prompt_index))
        order = permutation(len(groups), derive_seed(seed, "minibatches", epoch))
        return list(torch.cat([groups[i] for i in order]).split(self.settings.minibatch_rows))

    def _update(self, batch: Batch, targets: Targets) -> Metrics:
        """Update the weights on each minibatch, and return the mean of the updates' metrics."""
        minibatches = [rows for epoch in batch.epochs for rows in epoch]
        updates = [self._update_once(batch.out, targets, rows) for rows in minibatches]
        metrics: Metrics = {}
        for key in dict.fromkeys(key for update in updates for key in update):
            mean = fmean(update[key] for update in updates if key in update)
            metrics[key] = mean if math.isfinite(mean) else None  # JSON has no NaN
        return metrics | {key: updates[0][key] for key in ("logprob_gap", "logprob_gap_mean", "lr")}

    def _update_once(self, out: Rollouts, targets: Targets, rows: Tensor) -> dict[str, float]:
        minibatch, largest_gap = out[rows], 0.0
        shares: dict[str, float] = defaultdict(float)
        for own_rows in self.passes.for_update(out, rows):
            # A rank without rows must still join the collectives, so it runs one at weight 0.
            part, weight = (own_rows, 1) if len(own_rows) else (rows[:1], 0)
            part_out, part_targets = out[part], {key: x[part] for key, x in targets.items()}
            loss = self.algorithm.loss(part_out, part_targets, minibatch)
            self.updater.backward(loss.value * (weight * self.group.size))  # FSDP2 takes their mean
            gaps = (loss.logprobs.detach() - part_out.logprobs).abs()
            largest_gap = max(largest_gap, gaps.max().item())
            mean_gap = gaps.sum() / minibatch.response_mask.sum()
            for key, x in {
                "loss": loss.value,
                **loss.metrics,
                "logprob_gap_mean": mean_gap,
            }.items():
                shares[key] += x.item() * weight
        all_shares, all_gaps = zip(*all_gather((shares, largest_gap), self.group), strict=True)
        keys = dict.fromkeys(key for each in all_shares for key in each)
        sums = {key: sum(each[key] for each in all_shares) for key in keys}
        return sums | {"logprob_gap": max(all_gaps)} | self.updater.update()

    def _describe(
        self, experience: Experience, reference: Tensor | None, teacher: Tensor | None
    ) -> Metrics:
        metrics = batch_metrics(experience.out, experience.rewards, reference, teacher)
        if self.generator.environment is not None:
            metrics["turns"] = mean_turns(experience.out)
            metrics["environment_errors"] = len(experience.errors)
        return metrics

    def _describe_training(self, batch: Batch) -> Metrics:
        peaks = all_gather(peak_memory(batch.rewards.device), self.group)
        metrics: Metrics = {"peak_memory_gb": max(peaks) / 1e9}
        if self.settings.n > 1:
            share = share_of_equal_groups(batch.rewards, batch.out.prompt_index)
            metrics["frac_reward_zero_std"] = share
        return metrics

    def _pass_rates(self, experience: Experience, prompts: int) -> dict[str, float]:
        settings, rewards = self.evaluation, experience.rewards
        if not rewards.names:
            return {}
        rates = PassRates(settings.n, settings.pass_threshold, settings.pass_at)
        for row, prompt in enumerate(experience.out.prompt_index.tolist()):
            parts = {name: scores[row] for name, scores in rewards.by_name.items()}
            rates.add(prompt, rewards.totals[row], parts)
        return rates.metrics(prompts)


def _with_advantages(experience: Experience, targets: Targets) -> Experience:
    means = targets["advantages"].sum(1) / experience.out.response_mask.sum(1)
    return replace(experience, advantages=means.tolist())
