"""The options of a collector and of a trainer. Each is also a config key of that name."""

import math
from dataclasses import dataclass, field
from typing import Any

from rollout.data.task import EvalOptions
from rollout.errors import InputError, OptionError
from rollout.schema import Checked, option


@dataclass(kw_only=True)
class CollectOptions(Checked):
    batch_size: int = option(at_least=1, help="Prompts per step.")
    shuffle: bool = option(True, help="Give each epoch an order of its own.")
    penalise_no_eos: bool = option(False, help="A sample that never stops gets reward_penalty.")
    min_response_length: int | None = option(
        None, at_least=0, help="A sample with fewer tokens gets reward_penalty."
    )
    reward_penalty: float = option(-1.0, help="It replaces the reward of a penalised sample.")
    max_failed_share: float = option(
        1.0, above=0, at_most=1, help="The run stops if this share of a step's samples fails."
    )
    max_environments: int | None = option(
        None,
        at_least=1,
        help="The most environments or agents open in a process. By default, the rows that run.",
    )

    sampling_replay: bool = option(
        True, help="Train on logprobs over the tokens that filters, a grammar and bans left."
    )
    routing_replay: bool = option(
        True, help="In training, send each token to the experts that it went to in sampling."
    )

    dynamic_sampling: bool = option(
        False, help="Replace each group whose rewards are all equal with a new prompt."
    )
    dynamic_sampling_tries: int = option(
        10, at_least=1, help="A step gives up after so many times batch_size prompts."
    )
    partial_rollouts: bool = option(
        False, help="Update as soon as enough groups have ended. The others go on afterwards."
    )
    groups_in_flight: int | None = option(
        None, at_least=2, help="How many groups then decode at once. By default, 2 * batch_size."
    )
    max_staleness: int = option(
        4, at_least=1, help="The most steps between sampling a token and training on it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        most = (self.max_staleness + 1) * self.batch_size
        if self.partial_rollouts and not self.batch_size < self.groups_at_once <= most:
            raise InputError(
                f"groups_in_flight must be above batch_size ({self.batch_size}), and at most the "
                f"{most} groups that can be trained on within max_staleness ({self.max_staleness})"
            )

    @property
    def groups_at_once(self) -> int:
        if not self.partial_rollouts:
            return self.batch_size
        return self.groups_in_flight or 2 * self.batch_size


def _check_best_metric(name: str, value: Any) -> str | None:
    if isinstance(value, bool):
        return "reward" if value else None
    if not isinstance(value, str):
        raise OptionError(name, f"must be a metric's name, such as reward, not {value!r}")
    return value


@dataclass(kw_only=True)
class TrainOptions(Checked):
    max_steps: int | None = option(
        None, at_least=0, help="The run's length in steps. 0 only evaluates."
    )
    max_kl: float | None = option(None, above=0, help="The run ends after a step with more KL.")
    ppo_epochs: int = option(1, at_least=1, help="Passes over a step's samples.")
    ppo_batch_size: int | None = option(
        None, at_least=1, help="Samples per update. By default, all."
    )
    max_tokens_per_pass: int | None = option(
        None,
        at_least=1,
        help="The most tokens in one forward of scoring or of an update. By default, what fits.",
    )
    gradient_accumulation_steps: int = option(
        1, at_least=1, help="The fewest backward passes per update."
    )
    forward_batch_size: int | None = option(
        None, at_least=1, help="Samples at once in generation, and in an evaluation's forwards."
    )
    clip_grad_norm: float | None = option(
        None, above=0, also=(math.inf,), help="The largest norm of all the gradients together."
    )
    fp32_master_weights: bool = option(
        True, help="In bf16, add the updates up in fp32 copies, or most are rounded away."
    )
    enable_activation_checkpointing: bool = option(False, help="Save memory in the backward pass.")
    train_vision_tower: bool = option(
        False, help="Also train what reads images: its weights, or with lora its adapters."
    )
    eval: EvalOptions = field(default_factory=EvalOptions)
    save_every_n_steps: int | None = option(100, at_least=1, help="Steps between checkpoints.")
    keep_checkpoints: int = option(2, at_least=1, help="How many of the newest to keep.")
    keep_best: Any = option(
        None,
        check=_check_best_metric,
        help="Also keep the checkpoint whose evaluation is best by this metric. true is reward.",
    )
    log_every_n_steps: int = option(1, at_least=1, help="Steps between the logger's metrics.")
    log_samples_every_n_steps: int = option(10, at_least=1, help="Steps between tables of samples.")
    log_peak_memory_stats: bool = option(False, help="Also log the peaks of a GPU's memory.")

    def updates_per_step(self, samples: int) -> int:
        return self.ppo_epochs * math.ceil(samples / (self.ppo_batch_size or samples))
