"""Tasks of lm-evaluation-harness, on our engine. It needs the ``eval`` extra.

rollout run eleuther_eval --config smollm2/eleuther_eval tasks=[gsm8k] limit=100
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from typing import Any

from omegaconf import MISSING

from rollout import components
from rollout.app import cli
from rollout.app.config import saved
from rollout.app.config.budgets import fix_budgets
from rollout.app.config.generation import EngineRunConfig
from rollout.app.data.chats import negative_prompts
from rollout.app.data.prompts import local_path
from rollout.app.loading import Loader
from rollout.app.output import folder
from rollout.app.output.logger import Logger
from rollout.app.output.terminal import say
from rollout.components.models import ModelSource
from rollout.distributed.groups import Group
from rollout.distributed.watchdog import process_count
from rollout.engine.live_model import LiveModel
from rollout.errors import InputError
from rollout.models.tokenizers import wrap_tokenizer
from rollout.schema import option
from rollout.train import atomic

VERSION = 1
_SAVED_RESULTS = ("results", "n-shot", "n-samples", "versions", "samples")


@dataclass(kw_only=True)
class Config(EngineRunConfig):
    recipe = "eleuther_eval"

    model: dict[str, Any] = option(MISSING, help="The component that builds the model.")
    checkpointer: dict[str, Any] | None = option(None, help="It loads the model's weights.")
    tasks: Any = option(MISSING, help="A list of the names of tasks, groups or tags.")
    include_path: str | None = option(None, help="A folder of your own tasks.")
    limit: int | None = option(None, at_least=1, help="The most documents per task.")
    num_fewshot: int | None = option(None, at_least=0, help="Solved examples per prompt.")
    apply_chat_template: bool = option(False, help="Put each prompt in the chat template.")
    system_instruction: str | None = option(None, help="Text that goes before each prompt.")
    gen_kwargs: Any = option(None, help="Generation arguments that override each task's own.")
    confirm_run_unsafe_code: bool = option(False, help="Allow tasks that run the model's code.")
    batch_size: int | None = option(None, at_least=1, help="The most rows generated at once.")
    max_seq_length: int | None = option(None, at_least=2, help="By default, the model's context.")
    enable_kv_cache: bool | None = option(None, help="A key of torchtune's, with no effect here.")
    quantizer: Any = option(None, help="A key of torchtune's, which must be null here.")

    def check(self) -> None:
        if find_spec("lm_eval") is None:
            raise InputError("this recipe needs lm-evaluation-harness: pip install 'rollout[eval]'")
        if process_count() > 1:
            raise InputError("this recipe runs in one process, so leave out --nproc_per_node")
        super().check()
        self.require_one_negative_prompt()
        self.model_source().check()
        if isinstance(self.tasks, str):
            self.tasks = [name.strip() for name in self.tasks.split(",")]
        are_names = isinstance(self.tasks, list) and all(isinstance(x, str) for x in self.tasks)
        if not (are_names and self.tasks):
            raise InputError("tasks must be a list of names, as in tasks=[gsm8k]")
        if self.include_path is not None and not local_path(self.include_path).is_dir():
            raise InputError(f"include_path: there is no folder {self.include_path}")
        if not isinstance(self.gen_kwargs, dict | None):
            raise InputError("gen_kwargs holds other keys, as in gen_kwargs.max_gen_toks=64")
        if self.quantizer is not None or self.resume_from_checkpoint:
            raise InputError("an evaluation supports no quantizer and no resume_from_checkpoint")

    def model_source(self) -> ModelSource:
        return ModelSource("model", self.model, self.checkpointer)


def eleuther_eval(cfg: Config, group: Group) -> None:
    """Evaluate a model on tasks of lm-evaluation-harness."""
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    from rollout.app.eleuther import find_tasks

    path = cfg.folder / "results.json"
    folder.require_usable(path, resume=False, can_resume=False)
    manager = find_tasks(
        cfg.tasks,
        cfg.include_path,
        cfg.gen_kwargs or {},
        allow_unsafe_code=cfg.confirm_run_unsafe_code,
        is_guided=cfg.options().is_guided,
    )
    model = _load(cfg, group)
    with (
        folder.locked(cfg.folder),
        closing(Logger(cfg.metric_logger, cfg.folder, cfg.saved_form)) as logger,
        _naming_num_fewshot(),
    ):
        folder.require_usable(path, resume=False, can_resume=False)
        found = simple_evaluate(
            model,
            tasks=cfg.tasks,
            task_manager=manager,
            limit=cfg.limit,
            num_fewshot=cfg.num_fewshot,
            apply_chat_template=cfg.apply_chat_template,
            system_instruction=cfg.system_instruction,
            gen_kwargs=cfg.gen_kwargs,
            fewshot_random_seed=cfg.seed,
            confirm_run_unsafe_code=cfg.confirm_run_unsafe_code,
        )
        results = {"version": VERSION} | {key: found[key] for key in _SAVED_RESULTS}
        atomic.write_text(path, json.dumps(results, indent=1, default=handle_non_serializable))
        saved.save(cfg.saved_form, cfg.folder)
        scores = _scores(found["results"])
        logger.log(scores, step=0)
    width = max(map(len, scores), default=0)
    lines = [f"{name:{width}}  {value:.4g}" for name, value in scores.items()]
    say("\n".join(["", *lines, "", f"The results and every sample are in {path}"]))


@contextmanager
def _naming_num_fewshot() -> Iterator[None]:
    """The harness leaves it to ``random.sample`` to notice that a task has too few examples."""
    try:
        yield
    except ValueError as error:
        if "Sample larger than population" not in str(error):
            raise
        raise InputError("num_fewshot is more than the examples that a task has") from error


def _load(cfg: Config, group: Group) -> Any:
    """The config's model, as the harness takes it."""
    from rollout.app.eleuther import RolloutLM

    tokenizer = components.build("tokenizer", cfg.tokenizer)
    if cfg.apply_chat_template and not getattr(tokenizer, "chat_template", None):
        raise InputError("apply_chat_template needs a transformers tokenizer with a chat template")
    loader, options = Loader(cfg.device, cfg.dtype, cfg.folder, group), cfg.options()
    model = loader.load(cfg.model_source())
    engine_options = cfg.engine.options(default_batch_size=cfg.batch_size)
    engine_options = loader.with_draft(engine_options, cfg.engine.draft_source())
    live_model = LiveModel(model, engine_options)
    cfg.keep_budgets(fix_budgets(cfg.budgets, live_model, group, is_guided=options.is_guided))
    chat = cfg.apply_chat_template
    negatives = negative_prompts(cfg.negative_prompts, 1, wrap_tokenizer(tokenizer), chat)
    return RolloutLM(
        model,
        tokenizer,
        cfg.budgets.as_defaults_of(engine_options),
        max_length=cfg.max_seq_length,
        seed=int(cfg.seed or 0),
        stop_tokens=options.stop_tokens,
        guidance_scale=options.guidance_scale,
        negative_prompt=negatives[0] if negatives else None,
    )


def _scores(results: dict[str, dict[str, Any]]) -> dict[str, float]:
    """The harness's numbers, as ``TASK/METRIC``."""
    return {
        f"{task}/{key.removesuffix(',none')}": float(value)
        for task, metrics in results.items()
        for key, value in metrics.items()
        if isinstance(value, Real)
    }


if __name__ == "__main__":
    cli.run(eleuther_eval, Config)
