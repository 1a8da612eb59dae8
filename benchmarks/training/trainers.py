"""Each trainer on a workload's config, timed from outside by the ends of its steps."""

import importlib
import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import distribution
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
from omegaconf import OmegaConf

from benchmarks.measure import resident_peak
from benchmarks.training.workloads import ConfigTree

EXAMPLES = Path(__file__).parents[2] / "examples"


class Finished(BaseException):
    """Ends a trainer after its last step, so that saving the model is not measured."""


class Clock:
    """A metric logger that notes when each step ends."""

    steps: ClassVar[int]
    ends: ClassVar[list[float]] = []
    peak: ClassVar[int]

    def log_dict(self, *_: Any, **__: Any) -> None:
        Clock.ends.append(time.perf_counter())
        if len(Clock.ends) == Clock.steps:
            on_gpu = torch.cuda.is_initialized()
            Clock.peak = torch.cuda.max_memory_allocated() if on_gpu else resident_peak()
            raise Finished

    def log_config(self, config: Any) -> None: ...

    def close(self) -> None: ...


def measure(trainer: str, config: ConfigTree, steps: int) -> tuple[list[float], float]:
    """The seconds of each step after the first, and the process's peak memory in GB."""
    os.environ["TQDM_DISABLE"] = "1"
    Clock.steps = steps
    with suppress(Finished):
        TRAINERS[trainer](config | {"metric_logger": {"_component_": f"{__name__}.Clock"}})
    return [end - start for start, end in pairwise(Clock.ends)], Clock.peak / 1e9


def ours(config: ConfigTree) -> None:
    from rollout.config import cli

    name = "ppo" if "loss" in config else "grpo"
    recipe = importlib.import_module(f"rollout.recipes.{name}")
    OmegaConf.save(config, path := f"{config['output_dir']}.yaml")
    cli.run(getattr(recipe, name), recipe.Config, ["--config", path])


def torchtune(config: ConfigTree) -> None:
    # Its recipes are files beside the package, and cannot be imported.
    path = distribution("torchtune").locate_file("recipes/ppo_full_finetune_single_device.py")
    cfg = OmegaConf.create(config)
    recipe = runpy.run_path(str(path))["PPOFullFinetuneRecipeSingleDevice"](cfg)
    recipe.setup(cfg)
    recipe.train()


def torchtune_on_our_engine(config: ConfigTree) -> None:
    OmegaConf.save(config, path := f"{config['output_dir']}.yaml")
    sys.argv = ["recipe", "--config", path]
    runpy.run_path(str(EXAMPLES / "torchtune_ppo.py"), run_name="__main__")


def trl_on_our_engine(config: ConfigTree) -> None:
    trl(config, rollout_func=runpy.run_path(str(EXAMPLES / "trl_grpo.py"))["generate"])


def trl(config: ConfigTree, *, is_continuous: bool = False, **options: Any) -> None:
    from datasets import Dataset, Image
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from rollout.config import components

    class Timer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            Clock().log_dict()

    reward = components.build("reward", config["rewards"][0], device=config["device"])

    def same_reward(prompts: Any, completions: Any, answer: Any = None, **_: Any) -> list[float]:
        return reward(prompts=prompts, completions=completions, answer=answer)

    on_cpu = config["device"] == "cpu"
    settings = GRPOConfig(
        output_dir=config["output_dir"],
        model_init_kwargs={"dtype": "bfloat16" if config["dtype"] == "bf16" else "float32"},
        max_steps=config["max_steps"],
        per_device_train_batch_size=config["batch_size"] * config["n"],
        num_generations=config["n"],
        max_completion_length=config["max_generated_tokens"],
        temperature=config["temperature"],
        beta=config["kl_coeff"],
        learning_rate=config["optimizer"]["lr"],
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=False,  # no autocast: both sides compute in the dtype of the weights
        use_cpu=on_cpu,
        use_transformers_continuous_batching=is_continuous,
        # On a CPU it would take nearly all of the machine's memory.
        transformers_continuous_batching_config={"max_memory_percent": 0.1} if on_cpu else None,
        report_to="none",
        save_strategy="no",
        seed=config["seed"],
    )
    model = config["policy_model"]["name"]
    dataset = Dataset.from_list(json.loads(Path(config["dataset"]["source"]).read_text()))
    if "image" in dataset.column_names:  # as in ours, its tower is frozen, and no row stops early
        dataset, settings.model_init_kwargs = dataset.cast_column("image", Image()), None
        settings.generation_kwargs = {"min_new_tokens": config["min_generated_tokens"]}
        model = components.build("policy_model", config["policy_model"])
        for part in (model.model.vision_model, model.model.connector):
            part.requires_grad_(False)
        options["processing_class"] = components.build("tokenizer", config["tokenizer"])
    GRPOTrainer(
        model=model,
        reward_funcs=same_reward,
        args=settings,
        train_dataset=dataset,
        callbacks=[Timer()],
        **options,
    ).train()


TRAINERS: dict[str, Callable[[ConfigTree], None]] = {
    "rollout": ours,
    "rollout-invariant": lambda config: ours(config | {"engine": {"batch_invariant": True}}),
    "torchtune": torchtune,
    "torchtune+rollout": torchtune_on_our_engine,
    "trl": trl,
    "trl-continuous": partial(trl, is_continuous=True),
    "trl+rollout": trl_on_our_engine,
}
