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

from rollout.config import cli, output_dir, saved
from rollout.config.building import Builder
from rollout.config.components import Node
from rollout.config.run_config import RunConfig
from rollout.config.torchtune_keys import NO_EFFECT
from rollout.data.chats import as_chat
from rollout.distributed.ranks import Ranks
from rollout.distributed.watchdog import process_count
from rollout.engine.options import Options
from rollout.errors import InputError
from rollout.files import local_path, write_text
from rollout.models.tokenizers import wrap_tokenizer
from rollout.schema import option
from rollout.terminal import say

VERSION = 1
_SAVED_RESULTS = ("results", "n-shot", "n-samples", "versions", "samples")


@dataclass(kw_only=True)
class Config(RunConfig):
    recipe = "eleuther_eval"

    model: Node = option(help="The component that builds the model.")
    checkpointer: Node | None = option(None, help="It loads the model's weights.")
    tasks: Any = option(help="A list of the names of tasks, groups or tags.")
    stop_token_ids: Any = option(None, help="Ids that end a generation. By default, the end ids.")
    guidance_scale: float = option(1.0, help="Classifier-free guidance, in tasks that generate.")
    include_path: str | None = option(None, help="A folder of your own tasks.")
    limit: int | None = option(None, at_least=1, help="The most documents per task.")
    num_fewshot: int | None = option(None, at_least=0, help="Solved examples per prompt.")
    apply_chat_template: bool = option(False, help="Put each prompt in the chat template.")
    system_instruction: str | None = option(None, help="Text that goes before each prompt.")
    gen_kwargs: Any = option(None, help="Generation arguments that override each task's own.")
    confirm_run_unsafe_code: bool = option(False, help="Allow tasks that run the model's code.")
    batch_size: int | None = option(None, at_least=1, help="The most rows generated at once.")
    max_seq_length: int | None = option(None, at_least=2, help="By default, the model's context.")
    enable_kv_cache: bool | None = option(None, help=NO_EFFECT)
    quantizer: Any = option(None, help="A key of torchtune's, which must be null here.")

    def check(self) -> None:
        if find_spec("lm_eval") is None:
            raise InputError("this recipe needs lm-evaluation-harness: pip install 'rollout[eval]'")
        if process_count() > 1:
            raise InputError("this recipe runs in one process, so leave out --nproc_per_node")
        super().check()
        Options(
            max_new_tokens=1, stop_tokens=self.stop_token_ids, guidance_scale=self.guidance_scale
        )
        self.engine.max_batch_size = self.engine.max_batch_size or self.batch_size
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

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale != 1


def eleuther_eval(cfg: Config, ranks: Ranks) -> None:
    """Evaluate a model on tasks of lm-evaluation-harness."""
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    from rollout.offline.eleuther import find_tasks

    path = cfg.folder / "results.json"
    output_dir.require_usable(path, resume=False, can_resume=False)
    manager = find_tasks(
        cfg.tasks,
        cfg.include_path,
        cfg.gen_kwargs or {},
        allow_unsafe_code=cfg.confirm_run_unsafe_code,
        is_guided=cfg.is_guided,
    )
    model = _load(cfg)
    with (
        output_dir.locked(cfg.folder),
        closing(output_dir.open_logger(cfg)) as logger,
        _naming_num_fewshot(),
    ):
        output_dir.require_usable(path, resume=False, can_resume=False)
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
        write_text(path, json.dumps(results, indent=1, default=handle_non_serializable))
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


def _load(cfg: Config) -> Any:
    """The config's model, as the harness takes it."""
    from rollout.offline.eleuther import RolloutLM

    build, negative = Builder(cfg), cfg.negative_prompts
    if cfg.apply_chat_template and not getattr(build.tokenizer, "chat_template", None):
        raise InputError("apply_chat_template needs a transformers tokenizer with a chat template")
    model = build.loader.load(cfg.models["model"])
    return RolloutLM(
        model,
        build.tokenizer,
        build.fitted_options(model),
        max_length=cfg.max_seq_length,
        seed=int(cfg.seed or 0),
        stop_tokens=cfg.stop_token_ids,
        guidance_scale=cfg.guidance_scale,
        negative_prompt=as_chat(negative, wrap_tokenizer(build.tokenizer), cfg.apply_chat_template),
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
