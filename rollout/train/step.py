"""The training step: generate, reward, score, update. An ``Algorithm`` plugs into it.

Ranks split the work of each phase, and each then holds the whole batch's result, which is small. So
advantages, minibatches and metrics are those of one process, however many there are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.distributed.groups import Group, all_gather, split_by_cost
from rollout.errors import InputError
from rollout.result import Rollouts
from rollout.train.algorithm import Algorithm, Targets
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
from rollout.train.metrics import Metrics, batch_metrics, mean_turns, timed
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
    max_new_tokens: int
    epochs: int  # passes over a step's samples
    minibatch_rows: int  # per update
    penalty: Penalty


@dataclass(frozen=True)
class Experience:
    """The whole batch's samples and their rewards, without those whose environment failed."""

    out: Rollouts
    samples: list[Sample]
    rewards: Rewards  # before penalties and KL
    errors: list[str]  # of the samples that are left out


@dataclass(kw_only=True)
class Trainer:
    algorithm: Algorithm
    generator: BatchGenerator
    compute_rewards: Callable[[Sequence[Sample], Position], Rewards]
    reference: Callable[[Rollouts], Tensor] | None  # gives the reference model's logprobs
    updater: Updater
    settings: StepSettings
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
            own_prompts, generated = self._generate(examples, self.settings.n, seed)
        with timed("reward", times):
            experience = self._reward(examples, own_prompts, generated, position)
        with timed("score", times):
            reference = self._reference_logprobs(experience.out)
            targets = self._targets(experience, reference)
        before_update()
        with timed("update", times):
            update_metrics = self._update(experience.out, targets, seed)
        return experience, self._describe(experience, reference) | times | update_metrics

    def evaluate(
        self, examples: Sequence[Example], seed: int, position: Position
    ) -> tuple[Experience, Metrics]:
        """Reward one sample of each example, and change nothing."""
        times: Metrics = {}
        with timed("generate", times):
            own_prompts, generated = self._generate(examples, 1, seed)
        with timed("reward", times):
            experience = self._reward(examples, own_prompts, generated, position)
        with timed("score", times):
            reference = self._reference_logprobs(experience.out)
        return experience, self._describe(experience, reference) | times

    def _generate(
        self, examples: Sequence[Example], n: int, seed: int
    ) -> tuple[list[int], Generated]:
        """Sample this rank's part of the examples. Returns their indices and their rollouts."""
        costs = (len(example.tokens) + n * self.settings.max_new_tokens for example in examples)
        own = split_by_cost(enumerate(costs), self.group.size)[self.group.rank]
        seeds = [seed * 2**32 + index for index in own]
        return own, self.generator([examples[index] for index in own], n, seeds)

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

    @torch.no_grad()
    def _reference_logprobs(self, out: Rollouts) -> Tensor | None:
        if self.reference is None:
            return None
        return forward_in_passes(self.reference, out, self.passes)

    @torch.no_grad()
    def _targets(self, experience: Experience, reference: Tensor | None) -> Targets:
        rewards = self.settings.penalty.apply(experience.rewards.totals, experience.out)
        return self.algorithm.targets(experience.out, rewards, reference, self.passes)

    def _update(self, out: Rollouts, targets: Targets, seed: int) -> Metrics:
        """Update the weights on each minibatch, and return the mean of the updates' metrics."""
        updates = [self._update_once(out, targets, rows) for rows in self._minibatches(out, seed)]
        means: Metrics = {key: fmean(update[key] for update in updates) for key in updates[0]}
        return means | {key: updates[0][key] for key in ("logprob_gap", "lr")}

    def _update_once(self, out: Rollouts, targets: Targets, rows: Tensor) -> dict[str, float]:
        ranks, whole_count = self.group.size, self.algorithm.count(out[rows])
        totals: dict[str, float] = defaultdict(float)
        gap = 0.0
        for part in self.passes.for_update(out, rows):
            weight = self.algorithm.count(out[part]) / whole_count
            if not len(part):  # it must still join the collectives, so it runs a row at weight 0
                part = rows[:1]
            part_out = out[part]
            loss = self.algorithm.loss(part_out, {key: x[part] for key, x in targets.items()})
            self.updater.backward(loss.value * (weight * ranks))  # FSDP2 divides by the ranks
            for key, value in {"loss": loss.value, **loss.metrics}.items():
                totals[key] += value.item() * weight
            gap = max(gap, (loss.logprobs - part_out.logprobs).abs().max().item())
        all_totals, gaps = zip(*all_gather((totals, gap), self.group), strict=True)
        sums = {key: sum(each[key] for each in all_totals) for key in totals}
        return sums | {"logprob_gap": max(gaps)} | self.updater.update()

    def _minibatches(self, out: Rollouts, seed: int) -> Iterator[Tensor]:
        """Prompts are shuffled, and their samples stay together to share the prompt's forward."""
        groups = torch.arange(len(out)).split(group_sizes(out.prompt_index))
        for epoch in range(self.settings.epochs):
            order = permutation(len(groups), derive_seed(seed, "minibatches", epoch))
            yield from torch.cat([groups[i] for i in order]).split(self.settings.minibatch_rows)

    def _describe(self, experience: Experience, reference: Tensor | None) -> Metrics:
        metrics = batch_metrics(experience.out, experience.rewards, reference)
        if self.generator.environment is not None:
            metrics["turns"] = mean_turns(experience.out)
            metrics["environment_errors"] = len(experience.errors)
        return metrics
