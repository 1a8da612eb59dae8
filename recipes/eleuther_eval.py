"""Tasks of lm-evaluation-harness, on our engine. It needs ``pip install 'rollout[eval]'``.

tune run rollout/recipes/eleuther_eval --config smollm2/eleuther_eval tasks=[gsm8k] limit=100
"""

import json
from contextlib import closing
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Real
from typing import Any

from omegaconf import MISSING

from rollout import components
from rollout.app import cli
from rollout.app.config.generation import EngineRunConfig, in_config_terms
from rollout.app.data.prompts import local_path
from rollout.app.loading import Loader, check_model
from rollout.app.output import folder
from rollout.app.output.logger import Logger
from rollout.app.output.terminal import say
from rollout.distributed.watchdog import process_count
from rollout.engine.options import EngineOptions, Options, integer
from rollout.models.tokenizers import adapt_tokenizer
from rollout.train import atomic

VERSION = 1
_LOWEST = {"limit": 1, "num_fewshot": 0, "batch_size": 1, "max_seq_length": 2}


@dataclass(kw_only=True)
class Config(EngineRunConfig):
    recipe = "eleuther_eval"

    model: dict[str, Any] = MISSING
    checkpointer: dict[str, Any] | None = None
    tasks: Any = MISSING
    include_path: str | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    system_instruction: str | None = None
    gen_kwargs: Any = None
    confirm_run_unsafe_code: bool = False
    batch_size: int | None = None
    max_seq_length: int | None = None
    # torchtune's, with no effect here.
    enable_kv_cache: bool | None = None
    quantizer: Any = None

    def check(self) -> None:
        if find_spec("lm_eval") is None:
            raise ValueError("this recipe needs lm-evaluation-harness: pip install 'rollout[eval]'")
        if process_count() > 1:
            raise ValueError("this recipe runs in one process, so leave out --nproc_per_node")
        for key, lowest in _LOWEST.items():
            if getattr(self, key) is not None:
                integer(key, getattr(self, key), lowest)
        super().check()
        with in_config_terms():
            Options(1, stop_tokens=self.stop_token_ids, guidance_scale=self.guidance_scale)
        check_model("model", self.model, self.checkpointer)
        if isinstance(self.tasks, str):
            self.tasks = [name.strip() for name in self.tasks.split(",")]
        if not (isinstance(self.tasks, list) and self.tasks):
            raise ValueError("tasks must be a list of names, as in tasks=[gsm8k]")
        if self.include_path is not None and not local_path(self.include_path).is_dir():
            raise ValueError(f"include_path: there is no folder {self.include_path}")
        if not isinstance(self.gen_kwargs, dict | None):
            raise ValueError("gen_kwargs holds other keys, as in gen_kwargs.max_gen_toks=64")
        if isinstance(self.negative_prompts, list):
            raise ValueError("negative_prompts must be one text here, which serves every prompt")
        if self.quantizer is not None or self.resume_from_checkpoint:
            raise ValueError("an evaluation supports no quantizer and no resume_from_checkpoint")

    def engine_options(self) -> EngineOptions:
        options = super().engine_options()
        return replace(options, max_batch_size=options.max_batch_size or self.batch_size)


def eleuther_eval(cfg: Config) -> None:
    """Evaluate a model on tasks of lm-evaluation-harness."""
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    from rollout.app.eleuther import RolloutLM

    path = cfg.folder / "results.json"
    folder.require_usable(path, resume=False, can_resume=False)
    manager = find_tasks(cfg)
    tokenizer = components.build("tokenizer", cfg.tokenizer)
    if cfg.apply_chat_template and not getattr(tokenizer, "chat_template", None):
        raise ValueError("apply_chat_template needs a transformers tokenizer with a chat template")
    loader, seed = Loader(cfg.device, cfg.dtype, cfg.folder), int(cfg.seed or 0)
    model = loader.load("model", cfg.model, cfg.checkpointer)

    def shared(count: int) -> dict[str, Any]:
        negatives = cfg.negatives(count, adapt_tokenizer(tokenizer), cfg.apply_chat_template)
        guidance = {"guidance_scale": cfg.guidance_scale, "negative_prompts": negatives}
        return {"stop_tokens": cfg.stop_token_ids, **guidance}

    options = cfg.load_engine_options(loader)
    with folder.locked(cfg.folder), closing(Logger(cfg.metric_logger, cfg)) as logger:
        folder.require_usable(path, resume=False, can_resume=False)
        with in_config_terms():
            found = simple_evaluate(
                RolloutLM(
                    model, tokenizer, options, shared, max_length=cfg.max_seq_length, seed=seed
                ),
                tasks=cfg.tasks,
                task_manager=manager,
                limit=cfg.limit,
                num_fewshot=cfg.num_fewshot,
                apply_chat_template=cfg.apply_chat_template,
                system_instruction=cfg.system_instruction,
                gen_kwargs=cfg.gen_kwargs,
                fewshot_random_seed=seed,
                confirm_run_unsafe_code=cfg.confirm_run_unsafe_code,
            )
        kept = {
            key: found[key] for key in ("results", "n-shot", "n-samples", "versions", "samples")
        }
        text = json.dumps({"version": VERSION, **kept}, indent=1, default=handle_non_serializable)
        atomic.write_text(path, text)
        cfg.save()
        logger.log(scores := numbers(found["results"]), step=0)
    width = max(map(len, scores), default=0)
    lines = [f"{name:{width}}  {value:.4g}" for name, value in scores.items()]
    say("\n".join(["", *lines, "", f"The results and every sample are in {path}"]))


def find_tasks(cfg: Config) -> Any:
    """Their manager. Each is tried with its data, so a bad one does not wait for the model."""
    from lm_eval.tasks import TaskManager

    from rollout.app.eleuther import engine_arguments

    paths = [str(local_path(each)) for each in ("rollout://tasks", cfg.include_path) if each]
    manager = TaskManager(include_path=paths, include_defaults=False)
    if not set(cfg.tasks) <= set(manager.all_tasks):  # the harness's own take seconds to index
        manager = TaskManager(include_path=paths)
    generates = False
    for name in cfg.tasks:
        if name not in manager.all_tasks:
            near = get_close_matches(str(name), manager.all_tasks, 1)
            raise ValueError(
                f"tasks: there is no task {name}." + "".join(f" Did you mean {x}?" for x in near)
            )
        try:
            for task in manager.load([name])["tasks"].values():
                if task.get_config("unsafe_code") and not cfg.confirm_run_unsafe_code:
                    raise ValueError(
                        "it runs the model's code, so set confirm_run_unsafe_code=true"
                    )
                if task.get_config("output_type") == "generate_until":
                    generates = True
                    engine_arguments(task.get_config("generation_kwargs") | (cfg.gen_kwargs or {}))
        except Exception as error:  # from the task's own code, its data or the network
            raise ValueError(f"tasks: {name}: {error}") from error
    if cfg.guidance_scale != 1 and not generates:
        raise ValueError("guidance_scale applies to generation, and none of the tasks generates")
    return manager


def numbers(results: dict[str, dict[str, Any]]) -> dict[str, float]:
    return {
        f"{task}/{key.removesuffix(',none')}": float(value)
        for task, metrics in results.items()
        for key, value in metrics.items()
        if isinstance(value, Real)
    }


if __name__ == "__main__":
    cli.run(eleuther_eval, Config)
