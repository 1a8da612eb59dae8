"""From a config to the objects that train, with every check that needs them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from rollout import components
from rollout.app.config.generation import in_config_terms
from rollout.app.config.training import TrainConfig
from rollout.app.data import splits as examples
from rollout.app.data.prompts import DatasetConfig, PromptSet, as_chat
from rollout.app.loading import Loader, without_output_dir
from rollout.app.training import policy
from rollout.distributed import groups as ranks
from rollout.distributed.fsdp import is_shard
from rollout.engine.api import Engine
from rollout.engine.loop import Call
from rollout.engine.options import Options
from rollout.environments import building as environments
from rollout.environments.transcript import Transcript
from rollout.models import adapt
from rollout.models.tokenizers import adapt_tokenizer
from rollout.rewards import building as rewarding
from rollout.train.data import Example
from rollout.train.step import Algorithm, Generated, Trainer
from rollout.train.updater import Updater

Config = TypeVar("Config", bound=TrainConfig)
MakeAlgorithm = Callable[[Config, nn.Module, Loader], Algorithm]


class Assembly:
    """Making one reads the prompts, which is quick. ``load`` does the rest."""

    def __init__(self, cfg: TrainConfig) -> None:
        self.cfg, self.loader = cfg, Loader(cfg.device, cfg.dtype, cfg.folder)
        _try_optimizer(cfg, self.loader.device)
        self.tokenizer = components.build("tokenizer", cfg.tokenizer)
        self._codec = adapt_tokenizer(self.tokenizer)
        self._datasets = examples.read(cfg, self.tokenizer)

    def load(self, make_algorithm: MakeAlgorithm[Any]) -> Trainer:
        cfg, loader = self.cfg, self.loader
        environment = environments.build(cfg.environment)
        rewards = rewarding.build(
            cfg.reward_nodes(),
            loader.load_scalar,
            has_turns=bool(environment),
            device=loader.device,
        )
        for dataset in self._datasets:
            dataset.fit_to([*rewards, environment] if environment else rewards)

        model = loader.load(
            "policy_model", cfg.policy_model, without_output_dir(cfg.checkpointer), to_shard=True
        )
        self.policy = policy.with_adapters(model, cfg.lora)
        self._engine = cfg.load_engine_options(loader)
        if ranks.count() == 1:  # before the other models load. A sharded one has no device yet
            self.examples, self.held_out = map(self._encode, self._datasets)
        reference = policy.reference_of(self.policy, cfg, loader)
        algorithm = make_algorithm(cfg, self.policy, loader)
        for each in algorithm.models.values():
            if cfg.enable_activation_checkpointing:
                policy.checkpoint_activations(each)
            policy.shard(each, loader.device)
        if ranks.count() > 1:
            self.examples, self.held_out = map(self._encode, self._datasets)
        loader.require_scalars_read(*self._needs())

        engine = Engine(self.policy, tokenizer=self.tokenizer, **vars(self._engine))

        def generate(batch: Sequence[Example], n: int, seeds: list[int]) -> Generated:
            rows = [example.prompt for example in batch], [example.columns for example in batch]
            transcript = Transcript(environment.for_rows(*rows)) if environment else None
            options = self._options(len(batch), n=n, seed=seeds, environment=transcript)
            out = engine.generate([example.tokens for example in batch], **vars(options))
            return out, transcript.conversations(out, self._codec.decode) if transcript else None

        return Trainer(
            algorithm=algorithm,
            generate=generate,
            rewards=rewards,
            reference=reference,
            updater=_updater(cfg, algorithm.models),
            settings=cfg.settings(),
        )

    def _options(self, prompts: int, **changes: Any) -> Options:
        chat = getattr(self.cfg.dataset, "chat", False)
        negatives = self.cfg.negatives(prompts, self._codec, chat)
        return self.cfg.options(negative_prompts=negatives, **changes)

    def _encode(self, dataset: PromptSet) -> list[Example]:
        """A call that is made and never run checks each prompt against the model."""
        cfg, tokenizer = self.cfg, self._codec
        prompts: Any = dataset.tokens
        if isinstance(cfg.dataset, DatasetConfig):
            prompts = as_chat(dataset.prompts, tokenizer, cfg.dataset.chat)
        with in_config_terms(dataset):
            call = Call(
                self.policy, tokenizer, self._engine, prompts, None, self._options(len(prompts))
            )
            advice = "Lower batch_size, n or max_new_tokens."
            call.memory.require_result(cfg.batch_size * cfg.n, advice)
        return [
            Example(dataset.prompts[i], ids.tolist(), dataset.columns[i], dataset.where(i))
            for i, ids in enumerate(call.request.prompts)
        ]

    def _needs(self) -> tuple[int, int]:
        """The vocabulary and the context that hold any sample."""
        shadow = adapt(self.policy)
        ids = min(max(self._codec.ids()) + 1, shadow.vocab_size)
        longest = max(len(example.tokens) for example in self.examples + self.held_out)
        return ids, min(longest + self.cfg.max_generated_tokens, shadow.context)


def _try_optimizer(cfg: TrainConfig, device: torch.device) -> None:
    """On one small layer, so that a bad value does not wait for the models to load."""
    layer = nn.Linear(64, 64 * ranks.count(), bias=False, device=device)
    updater = _updater(cfg, {"policy": policy.shard(layer, device)})
    if ranks.count() == 1:
        return
    problem = f"optimizer: {cfg.optimizer[components.COMPONENT]} does not work on sharded weights"
    layer.weight.grad = torch.ones_like(layer.weight)
    try:
        updater.optimizer.step()
    except Exception as error:  # it is any code at all
        raise ValueError(f"{problem}: {error}") from error
    for state in updater.optimizer.state[layer.weight].values():
        if is_shard(state) and type(state.to_local()) is not torch.Tensor:
            raise ValueError(f"{problem}: its quantised state would depend on the number of ranks")


def _updater(cfg: TrainConfig, models: dict[str, nn.Module]) -> Updater:
    # The fused step is several times as fast, on a CPU too.
    is_adam = cfg.optimizer[components.COMPONENT] in ("torch.optim.Adam", "torch.optim.AdamW")
    fused = {"fused": True} if is_adam and not cfg.optimizer.get("foreach") else {}

    def make_schedule(optimizer: Any) -> Any:
        supplied = {"optimizer": optimizer, "num_training_steps": cfg.updates}
        return cfg.lr_scheduler and components.build("lr_scheduler", cfg.lr_scheduler, **supplied)

    return Updater(
        models,
        lambda groups: components.build("optimizer", cfg.optimizer, params=groups, **fused),
        group_options=cfg.group_options(),
        make_schedule=make_schedule,
        max_norm=cfg.clip_grad_norm,
        fp32_copies=cfg.fp32_master_weights,
    )
