"""The config keys that the training recipes share."""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

from rollout.config import components
from rollout.config.components import COMPONENT, Node
from rollout.config.keys import inline
from rollout.config.loader import ModelSource
from rollout.config.run_config import GenerationConfig
from rollout.config.torchtune_keys import TorchtuneKeys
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
    ref_policy_checkpointer: Node | None = option(
        None, help="It loads the reference's weights, if they are not the policy's first ones."
    )
    lora: LoraOptions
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
        if checkpointer := self.ref_policy_checkpointer:
            self.models["reference"] = ModelSource(
                "policy_model", self.policy_model, checkpointer, "ref_policy_checkpointer"
            )
        super().check()
        training = self.training
        self.engine.max_batch_size = self.engine.max_batch_size or training.forward_batch_size
        has_rewards = bool(self.rewards or self.environment_factory or self.agent)
        if training.keep_best == "reward" and not has_rewards:
            training.keep_best = "teacher_kl"
        self.saved_form["keep_best"] = training.keep_best  # ``rollout export`` reads it there
        self._check_combinations(has_rewards)
        for key, node in self.dataset_nodes.items():
            components.check(key, node, supplied=["tokenizer"])
        components.check("optimizer", self.optimizer, supplied=["params"])
        components.require_numbers("optimizer", self.optimizer)
        if self.lr_scheduler is not None:
            supplied = ["optimizer", "num_training_steps"]
            components.check("lr_scheduler", self.lr_scheduler, supplied=supplied)

    @property
    def has_reference(self) -> bool:
        raise NotImplementedError

    def environment_factories(self) -> dict[Any, Any]:
        key, node = "environment_factory", self.environment_factory
        if not isinstance(node, dict) or COMPONENT in node:
            return {None: components.function(key, node)} if node else {}
        return {name: components.function(f"{key}.{name}", each) for name, each in node.items()}

    def keys_without_effect(self) -> list[str]:
        collecting = self.collecting
        is_used = {
            "dynamic_sampling_tries": collecting.dynamic_sampling,
            "groups_in_flight": collecting.partial_rollouts,
            "max_staleness": collecting.partial_rollouts,
            "max_environments": self.environment_factory or self.agent,
        }
        unused = [key for key in is_used if not is_used[key]]
        chosen = [key for key in unused if getattr(collecting, key) != getattr(CollectOptions, key)]
        return self.torchtune.without_effect() + chosen

    def notices(self) -> list[str]:
        """What a run says about its config when it starts."""
        ignored = self.keys_without_effect()
        return [f"These keys have no effect here: {', '.join(ignored)}"] if ignored else []

    def _check_combinations(self, has_rewards: bool) -> None:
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
        if not (has_rewards or "teacher_model" in self.models):
            raise InputError(
                "rewards is empty. Give one, as in rewards=[{_component_: my.function}]"
            )
        if self.environment and self.environment_factory:
            raise InputError("set environment or environment_factory, and not both")
        if collecting.dynamic_sampling and not (sampling.n > 1 and has_rewards):
            raise InputError(
                "dynamic_sampling compares a prompt's samples, so it needs rewards, and n above 1"
            )
        groups = collecting.groups_at_once if collecting.partial_rollouts else 1
        needed = max(sampling.n * groups, training.eval.n)
        if (collecting.max_environments or needed) < needed:
            raise InputError(
                f"max_environments must be at least {needed}: a prompt's samples are open "
                "together, and with partial_rollouts all the groups in flight are"
            )

    @property
    def max_new_tokens(self) -> int:
        return cast(int, self.sampling.max_new_tokens)
