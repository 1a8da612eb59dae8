"""The config keys that the training recipes share."""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

from rollout.config import components
from rollout.config.components import Node
from rollout.config.keys import defaults_of, inline
from rollout.config.loader import ModelSource
from rollout.config.parts import Part, read_mix
from rollout.config.rewards import EXAMPLE_REWARD
from rollout.config.run_config import GenerationConfig
from rollout.config.torchtune_keys import IGNORED_KEYS, TorchtuneKeys
from rollout.errors import InputError
from rollout.schema import option
from rollout.trainer.lora import LoraOptions
from rollout.trainer.options import CollectOptions, TrainOptions


@dataclass(kw_only=True)
class TrainConfig(GenerationConfig):
    trains = True
    model_keys: ClassVar[dict[str, str]] = {"policy_model": "checkpointer"}

    policy_model: Node = option(help="The component that builds the policy.")
    checkpointer: Node | None = option(None, help="It loads the policy's weights.")
    reference_model: Node | None = option(
        None, help="The component of the KL's reference. By default, the policy as it starts."
    )
    ref_policy_checkpointer: Node | None = option(
        None, help="It loads the reference's weights, if they are not the policy's first ones."
    )
    lora: LoraOptions
    datasets: Any = option(
        None,
        help="In place of dataset: parts by name. Each has its keys, and a weight, rewards, and "
        "tools, an environment or an agent of its own.",
    )
    environment_factory: Node | None = option(
        None, help="A class with reset, of which each sample gets an object. Or several, by name."
    )
    optimizer: Node = option(help="The optimizer's component.")
    lr_scheduler: Node | None = option(None, help="A component, stepped at each update.")
    collecting: CollectOptions = inline()
    training: TrainOptions = inline()
    torchtune: TorchtuneKeys = inline()

    def check(self) -> None:
        self.torchtune.translate(self)
        if self.reference_model or self.ref_policy_checkpointer:
            key = "reference_model" if self.reference_model else "policy_model"
            self.models["reference"] = ModelSource(
                key, getattr(self, key), self.ref_policy_checkpointer, "ref_policy_checkpointer"
            )
        super().check()
        training = self.training
        self.engine.max_batch_size = self.engine.max_batch_size or training.forward_batch_size
        has_rewards = any(part.has_rewards for part in self.parts + self.sets)
        if training.keep_best == "reward" and not has_rewards:
            training.keep_best = "teacher_kl"
        self.saved_form["keep_best"] = training.keep_best  # ``rollout export`` reads it there
        self._check_combinations()
        for key, node in self.dataset_nodes.items():
            components.check(key, node, supplied=["tokenizer"])
        components.check("optimizer", self.optimizer, supplied=["params"])
        components.require_numbers("optimizer", self.optimizer)
        if self.lr_scheduler is not None:
            supplied = ["optimizer", "num_training_steps"]
            components.check("lr_scheduler", self.lr_scheduler, supplied=supplied)

    @property
    def algorithm_options(self) -> Any:
        raise NotImplementedError

    @property
    def has_reference(self) -> bool:
        return self.algorithm_options.kl_coeff > 0

    @property
    def other_reference(self) -> ModelSource | None:
        """The reference, if it is not the policy as the run gets it."""
        source, policy = self.models.get("reference"), self.models["policy_model"]
        is_policy = source is None or (
            source.key == policy.key and source.has_same_files_as(policy)
        )
        return None if is_policy else source

    def read_parts(self, plain: Part) -> tuple[list[Part], list[Part]]:
        return read_mix(plain, self.datasets, self.training.eval)

    @property
    def rows_at_once(self) -> int | None:
        if self.collecting.partial_rollouts and self.engine.max_batch_size is None:
            # Rows that run ahead of those in the queue would sample tokens that are taken back.
            return self.collecting.groups_at_once * self.sampling.n
        return self.engine.max_batch_size

    def keys_without_effect(self) -> list[str]:
        """Those that this run does not read, whether or not the config sets them."""
        collecting, is_mix = self.collecting, bool(self.parts[0].key)
        is_used = {
            "dynamic_sampling_tries": collecting.dynamic_sampling,
            "groups_in_flight": collecting.partial_rollouts,
            "max_staleness": collecting.partial_rollouts,
            "max_environments": any(x.players.may_give_rewards for x in self.parts + self.sets),
            "dataset": not (is_mix and (self.dataset_nodes or self.dataset.source)),
            "reference_model": self.has_reference,
        }
        unused = [*IGNORED_KEYS, *(key for key in is_used if not is_used[key])]
        is_reweighed = self.sampling.reweighs
        return unused + self.algorithm_options.keys_without_effect(is_reweighed=is_reweighed)

    def notices(self) -> list[str]:
        """What a run says about its config when it starts."""
        values = self.saved_form
        defaults = defaults_of(type(self)) | self.defaults_for(values)
        ignored = [key for key in self.keys_without_effect() if values[key] != defaults.get(key)]
        return [f"These keys have no effect here: {', '.join(ignored)}"] if ignored else []

    def _check_combinations(self) -> None:
        sampling, collecting, training = self.sampling, self.collecting, self.training
        if sampling.temperature == 0:
            raise InputError("temperature must be above 0 in training, or all samples are alike")
        if self.dtype == "fp16":
            raise InputError("dtype: fp16 gradients underflow, so train in bf16 or fp32")
        if training.max_kl is not None and not self.has_reference:
            raise InputError(
                "max_kl needs a reference, which is loaded only if kl_coeff is above 0"
            )
        if (collecting.min_response_length or 0) > self.max_new_tokens:
            raise InputError(
                f"min_response_length ({collecting.min_response_length}) is above "
                f"max_generated_tokens ({self.max_new_tokens}), so every sample would be penalised"
            )
        if training.max_steps is None:
            raise InputError(
                "set max_steps, which counts steps, or num_steps, which counts samples"
            )
        if training.max_steps == 0 and self.resume_from_checkpoint is True:
            raise InputError(
                "max_steps=0 only evaluates, so it does not go on with a run. Give it a new "
                f"output_dir, and resume_from_checkpoint={self.folder}"
            )
        for part in (*self.parts, *self.sets):
            if not (part.has_rewards or "teacher_model" in self.models):
                key = f"{part.key}.rewards".lstrip(".")
                raise InputError(f"{key} is empty. Give one, as in {key}=[{EXAMPLE_REWARD}]")
        if collecting.partial_rollouts and len({bool(x.players.agent) for x in self.parts}) > 1:
            raise InputError(
                "partial_rollouts needs an agent in every part of datasets, or in none"
            )
        are_rewarded = all(part.has_rewards for part in self.parts)
        if collecting.dynamic_sampling and not (sampling.n > 1 and are_rewarded):
            raise InputError(
                "dynamic_sampling compares a prompt's samples, so it needs rewards, and n above 1"
            )
        groups = collecting.groups_at_once if collecting.partial_rollouts else 1
        needed = max(sampling.n * groups, training.eval.n, *(x.sampling.n for x in self.sets))
        if (collecting.max_environments or needed) < needed:
            raise InputError(
                f"max_environments must be at least {needed}: a prompt's samples are open "
                "together, and with partial_rollouts all the groups in flight are"
            )

    @property
    def max_new_tokens(self) -> int:
        return cast(int, self.sampling.max_new_tokens)
