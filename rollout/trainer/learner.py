"""From a batch's episodes to new weights: score, and then update on each minibatch.

Ranks split the work of each phase, and each then holds the whole batch's result, which is small. So
advantages, minibatches and metrics are those of one process, however many there are.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.algorithms.algorithm import Algorithm, Batch, Targets, rows_to_run
from rollout.algorithms.balancing import BalancedLoss, balancing_weight
from rollout.data.examples import derive_seed, permutation
from rollout.distributed.ranks import Ranks, all_gather, sum_over_ranks
from rollout.evaluation import Metrics
from rollout.kernels.device import peak_memory
from rollout.models import make_shadow
from rollout.result import Rollouts
from rollout.rewards.episodes import Episode, rewards_by_name
from rollout.scoring.passes import Passes, key_copy_cost
from rollout.trainer.experience import Experience, divergences, shares_of_flat_groups, timed
from rollout.trainer.options import TrainOptions
from rollout.trainer.updater import Updater


class Learner:
    def __init__(
        self, algorithm: Algorithm, updater: Updater, options: TrainOptions, ranks: Ranks
    ) -> None:
        self._algorithm, self._updater = algorithm, updater
        self._options, self._ranks = options, ranks
        policy, is_checkpointed = algorithm.policy, options.enable_activation_checkpointing
        shadow = make_shadow(policy)
        self._passes = Passes(
            ranks,
            tokens=options.max_tokens_per_pass or sys.maxsize,
            forward_rows=options.forward_batch_size,
            accumulation=options.gradient_accumulation_steps,
            key_copy_cost=key_copy_cost(policy, shadow.device, is_checkpointed=is_checkpointed),
            pads_rows=shadow.scores_padded_rows,
        )
        is_balanced = balancing_weight(policy)
        self._loss = BalancedLoss(algorithm, self._passes) if is_balanced else algorithm.loss

    def learn(
        self,
        experience: Experience,
        rewards: Sequence[float | None],
        seed: int,
        before_update: Callable[[], object],
        step: int = 0,
    ) -> Metrics:
        """After ``step`` steps, train on the episodes with a reward, and set their ``advantage``.

        No weight changes until ``before_update`` has been called.
        """
        metrics: Metrics = {"score_seconds": 0.0, "update_seconds": 0.0}
        for episode in experience.episodes:
            episode.advantage = 0.0
        pairs = zip(experience.episodes, rewards, strict=True)
        rewarded = {episode: reward for episode, reward in pairs if reward is not None}
        if not (kept := list(rewarded)):
            before_update()
            return metrics
        with timed("score", metrics), torch.no_grad():
            batch = self._batch(experience, rewarded, seed, step)
            targets = self._algorithm.targets(batch)
        before_update()
        with timed("update", metrics):
            metrics |= self._update(batch, targets, experience.version)
        totals = targets["advantages"].sum(1).tolist()
        for index, total in zip(batch.out.episode_index.tolist(), totals, strict=True):
            kept[index].advantage = (kept[index].advantage or 0) + total / kept[index].sampled_count
        peaks = all_gather(peak_memory(batch.rewards.device), self._ranks)
        if len(experience.episodes) > len({episode.group for episode in experience.episodes}):
            metrics |= shares_of_flat_groups(kept, batch.rewards.tolist())
        metrics["frac_advantage_zero"] = fmean(not episode.advantage for episode in kept)
        metrics |= self._algorithm.describe(batch, targets)
        return metrics | {"peak_memory_gb": max(peaks) / 1e9}

    @torch.no_grad()
    def divergences(self, out: Rollouts) -> Metrics:
        """For an evaluation: the KL from any reference and any teacher."""
        algorithm, run = self._algorithm, partial(self._passes.run, out=out)
        reference = run(algorithm.reference) if algorithm.reference else None
        teacher = run(algorithm.teacher) if algorithm.teacher else None
        if reference is None and teacher is None:
            return {}
        return divergences(out, run(algorithm.score), reference, teacher)

    def _batch(
        self, experience: Experience, rewards: dict[Episode, float], seed: int, step: int
    ) -> Batch:
        algorithm, kept = self._algorithm, list(rewards)
        is_kept = experience.out.lengths.new_tensor([x in rewards for x in experience.episodes])
        out = experience.out[is_kept[experience.out.episode_index].bool()]
        out.episode_index = is_kept.cumsum(0)[out.episode_index] - 1
        epochs = [self._minibatches(out, seed, epoch) for epoch in range(self._options.ppo_epochs)]
        run = partial(self._passes.run_as_in_updates, out=out, updates=epochs[0])
        return Batch(
            out=out,
            rewards=out.logprobs.new_tensor(list(rewards.values())),
            groups=out.lengths.new_tensor([episode.group for episode in kept]),
            reference=run(algorithm.reference) if algorithm.reference else None,
            teacher=run(algorithm.teacher) if algorithm.teacher else None,
            epochs=epochs,
            passes=self._passes,
            step=step,
            is_reweighed=experience.is_reweighed,
            examples=[episode.example for episode in kept],
            rewards_by_name={
                name: out.logprobs.new_tensor([math.nan if x is None else x for x in scores])
                for name, scores in rewards_by_name(kept).items()
            },
        )

    def _minibatches(self, out: Rollouts, seed: int, epoch: int) -> list[Tensor]:
        """Prompts are shuffled, and their samples stay together to share the prompt's forward."""
        groups = torch.arange(len(out)).split(group_sizes(out.prompt_index))
        order = permutation(len(groups), derive_seed(seed, "minibatches", epoch))
        rows = torch.cat([groups[index] for index in order])
        sizes = group_sizes(out.episode_index.cpu()[rows])
        count = self._options.ppo_batch_size or len(out)
        # An update takes so many episodes, each with all its rows.
        return list(rows.split([sum(sizes[i : i + count]) for i in range(0, len(sizes), count)]))

    def _update(self, batch: Batch, targets: Targets, version: int) -> Metrics:
        """Update the weights on each minibatch, and return the mean of the updates' metrics."""
        minibatches = [rows for epoch in batch.epochs for rows in epoch]
        out, metrics = batch.out, Metrics()
        seen = torch.zeros_like(out.logprobs)  # the logprobs in this rank's own forwards
        updates = [self._update_once(out, targets, rows, version, seen) for rows in minibatches]
        if (logprobs := targets.get("logprobs")) is None:
            logprobs = sum_over_ranks(seen, self._ranks)
        for key in dict.fromkeys(key for update in updates for key in update):
            mean = fmean(update[key] for update in updates if key in update)
            metrics[key] = mean if math.isfinite(mean) else None  # JSON has no NaN
        has_new_tokens = _new_tokens(out, version)[rows_to_run(out, targets, minibatches[0])].any()
        for key in ("logprob_gap", "logprob_gap_mean"):  # later updates have other weights
            metrics[key] = updates[0][key] if has_new_tokens else None
        metrics |= divergences(out, logprobs, batch.reference, batch.teacher)
        return metrics | {"lr": updates[0]["lr"]}

    def _update_once(
        self, out: Rollouts, targets: Targets, rows: Tensor, version: int, seen: Tensor
    ) -> dict[str, float]:
        minibatch, largest_gap = out[rows], 0.0
        is_new, rows = _new_tokens(out, version), rows_to_run(out, targets, rows)
        shares: dict[str, float] = defaultdict(float)
        for own_rows in self._passes.for_update(out, rows):
            # A rank without rows must still join the collectives, so it runs one at weight 0.
            part, weight = (own_rows, 1) if len(own_rows) else (rows[:1], 0)
            part_out, part_targets = out[part], {key: x[part] for key, x in targets.items()}
            loss = self._loss(part_out, part_targets, minibatch)
            self._updater.backward(loss.value * (weight * self._ranks.size))  # FSDP2 averages
            seen[own_rows] = loss.scores.logprobs.detach()[: len(own_rows)]
            gaps = (loss.scores.whole_logprobs - part_out.logprobs).abs().where(is_new[part], 0)
            largest_gap = max(largest_gap, gaps.max().item())
            mean_gap = gaps.sum() / is_new[rows].sum().clamp(min=1)
            metrics = {"loss": loss.value, **loss.metrics, "logprob_gap_mean": mean_gap}
            if (rerouted := loss.scores.rerouted) is not None:
                metrics["routing_mismatch"] = rerouted.sum() / out.response_mask[rows].sum()
            for key, x in metrics.items():
                shares[key] += x.item() * weight
        all_shares, all_gaps = zip(*all_gather((shares, largest_gap), self._ranks), strict=True)
        keys = dict.fromkeys(key for each in all_shares for key in each)
        sums = {key: sum(each[key] for each in all_shares) for key in keys}
        return sums | {"logprob_gap": max(all_gaps)} | self._updater.update()


def _new_tokens(out: Rollouts, version: int) -> Tensor:
    """``[b, r]``, the tokens that the gap counts. An older policy's logprob is meant to differ."""
    return out.response_mask & (out.policy_version == version)
