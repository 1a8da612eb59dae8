"""A step's samples and rewards, gathered from all ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from rollout.distributed.groups import all_gather
from rollout.errors import InputError
from rollout.result import Rollouts, Stats
from rollout.train.data import Example, Rewards, Sample, with_failures_lowest
from rollout.train.data_parallel import gather_rollouts
from rollout.train.generation import Generator, GeneratorSettings, LiveGroup
from rollout.train.metrics import Metrics


@dataclass(frozen=True)
class Experience:
    """The whole batch's samples and their rewards, without those whose ``reset`` failed."""

    out: Rollouts
    samples: list[Sample]
    rewards: Rewards  # before penalties and KL
    errors: list[str]  # of environments and of rewards, one for each sample that failed
    metrics: Metrics  # of the collecting itself
    advantages: list[float] | None = None  # in training: each sample's mean over its tokens

    @cached_property
    def totals(self) -> list[float | None]:
        """Each sample's reward before penalties and KL, or ``None`` if it has none."""
        rewards = self.rewards
        return with_failures_lowest(
            rewards.totals, rewards.failures, self.out.prompt_index.tolist()
        )


class _Summary(NamedTuple):
    """What the ranks tell each other of a group, beside its rollouts and rewards."""

    # The prompt, text and reasoning of its kept samples. A reset may have changed each prompt.
    samples: list[tuple[Any, str, str | None]]
    errors: list[str]  # of its environments
    tool_calls: int
    tool_errors: int


def gather_experience(
    examples: Sequence[Example],
    own_groups: Mapping[int, LiveGroup],
    own_rewards: Rewards,
    generator: Generator,
    settings: GeneratorSettings,
) -> Experience:
    """``own_groups`` are this rank's, each under the index of its entry in ``examples``."""
    own_out = generator.rollouts([row for x in own_groups.values() for row in x.kept_rows])
    indices = [index for index, group in own_groups.items() for _ in group.kept_rows]
    own_out.prompt_index = own_out.lengths.new_tensor(indices)
    own_out.stats = generator.stats if generator.is_last_stage else Stats()
    out, rewards = gather_rollouts(own_out, own_rewards, settings.group)

    by_index: dict[int, _Summary] = {}
    own_summaries = {index: _summary(group) for index, group in own_groups.items()}
    for of_one_rank in all_gather(own_summaries, settings.group):
        by_index |= of_one_rank
    summaries = [by_index[index] for index in range(len(examples))]
    errors = [error for summary in summaries for error in summary.errors]
    timeouts = [x for x, error in zip(rewards.failures, out.errors, strict=True) if x and not error]
    if all(rewards.failures):
        cause = "a reward" if timeouts else "the environment"
        count = len(errors + timeouts)
        raise InputError(f"{cause} failed in all {count} samples: {(timeouts or errors)[0]}")

    completions = iter(out.completions)
    samples = [
        Sample(replace(example, prompt=prompt), text, next(completions), reasoning=reasoning)
        for example, summary in zip(examples, summaries, strict=True)
        for prompt, text, reasoning in summary.samples
    ]
    metrics = Metrics()
    if settings.interaction.has_turns:
        starts_later_turn = out.response_mask[:, 1:] & ~out.response_mask[:, :-1]
        metrics["turns"] = 1 + int(starts_later_turn.sum()) / len(out)
        metrics["environment_errors"] = len(errors)
    if settings.interaction.has_tools:
        calls = sum(summary.tool_calls for summary in summaries)
        metrics["tool_calls"] = calls / len(out)
        metrics["tool_error_rate"] = sum(x.tool_errors for x in summaries) / max(calls, 1)
    return Experience(out, samples, rewards, errors + timeouts, metrics)


def _summary(group: LiveGroup) -> _Summary:
    return _Summary(
        samples=[(x.example.prompt, x.text, x.reasoning) for x in group.kept_samples],
        errors=[row.error for row in group.rows if row.error is not None],
        tool_calls=sum(row.tool_calls for row in group.rows),
        tool_errors=sum(row.tool_errors for row in group.rows),
    )
