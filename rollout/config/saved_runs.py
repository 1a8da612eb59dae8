"""The commands that read what a run has saved: ``rollout export``, ``serve`` and ``report``."""

import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from rollout.api import Engine
from rollout.config import reading, saved
from rollout.config.components import COMPONENT, Node
from rollout.config.devices import DTYPES
from rollout.config.keys import instantiate
from rollout.config.loader import Loader, ModelSource, load_tokenizer, seed_new_weights
from rollout.config.overrides import apply_override
from rollout.config.secrets import secrets_in, without_secrets
from rollout.config.trees import read_tree
from rollout.distributed.ranks import ALONE
from rollout.engine.options import Options
from rollout.engine.stopping import resolve_stop_tokens
from rollout.errors import InputError
from rollout.files import write_text
from rollout.models.copying import named_weights
from rollout.models.tokenizers import wrap_tokenizer
from rollout.schema import Checked, option
from rollout.terminal import say
from rollout.trainer import checkpoint, first_weights, folder
from rollout.trainer.export import Exporter
from rollout.trainer.lora import LoraOptions, with_adapters
from rollout.trainer.report import report as report_page

KEY_VARIABLE = "ROLLOUT_API_KEY"
_SAMPLE_TEXT = "The export is compared with the trained policy on this sentence, 1 token at a time."


@dataclass(kw_only=True)
class _Keys(Checked):
    """Those of a run's keys that an export needs."""

    policy_model: Node
    checkpointer: Node | None = None
    lora: LoraOptions
    train_vision_tower: bool = False
    tokenizer: Node
    chat_template: str | None = None
    dtype: str = option(choices=tuple(DTYPES), help="")
    seed: int
    keep_best: Any = None
    stop_token_ids: Any = None
    output_dir: str | None = None  # to which another may refer


def export(args: Namespace) -> None:
    """The policy of any checkpoint, without the run's data or rewards."""
    output, overrides = args.output, args.overrides
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists already. Give a new folder to export to.")
    run = checkpoint.run_folder(path := checkpoint.find(args.checkpoint, "cannot export"))
    cfg = _read_keys(run, overrides)
    path = _best_of(run, cfg.keep_best) if args.best else path
    checkpoint.verify(path)
    source = ModelSource("policy_model", cfg.policy_model, cfg.checkpointer)
    source.check()
    tokenizer = load_tokenizer(cfg.tokenizer, cfg.chat_template)
    output, progress = output.resolve(), checkpoint.read_progress(path)

    def load(dtype: str) -> tuple[nn.Module, Loader]:
        seed_new_weights(cfg.seed)
        loader = Loader("cpu", dtype, output.parent)
        return with_adapters(loader.load(source), cfg.lora, cfg.train_vision_tower), loader

    # The checksum is of the weights in the dtype that they were trained in.
    trained_in = _read_keys(run, [x for x in overrides if not x.startswith("dtype=")]).dtype
    policy, loader = load(trained_in)
    checksum = first_weights.checksum(named_weights(policy, trained=False), ALONE)
    progress.require_first_weights({first_weights.frozen_part_of("policy"): checksum}, path)
    if cfg.dtype != trained_in:
        del policy, loader
        policy, loader = load(cfg.dtype)
    checkpoint.load_policy(path, policy)
    wrapped, stop_tokens = wrap_tokenizer(tokenizer), progress.stop_tokens
    if stop_tokens is None:  # the checkpoint is from before version 3
        options = Options(max_new_tokens=1, stop_tokens=cfg.stop_token_ids)
        stop_tokens = sorted(resolve_stop_tokens(options, wrapped, [], sys.maxsize))
    checkpointer = loader.checkpointers.get("checkpointer")
    exporter = Exporter(tokenizer, checkpointer, False, source.is_whole_checkpoint)
    exporter.export(policy, output, wrapped.encode(_SAMPLE_TEXT), stop_tokens)
    say(f"The policy of {path} is in {output}")


def _read_keys(run: Path, overrides: Sequence[str]) -> _Keys:
    file, names = run / saved.FILE_NAME, [field.name for field in fields(_Keys)]
    if not file.is_file():
        raise InputError(f"cannot export: {file} is missing, so nothing says what the policy is")
    for key in (override.lstrip("~").partition("=")[0] for override in overrides):
        if key.partition(".")[0] not in names[:-1]:
            raise InputError(f"an export reads only {', '.join(names[:-1])}, and not {key}")
    tree = {key: value for key, value in read_tree(file).items() if key in names}
    for override in overrides:
        apply_override(tree, override, _Keys)
    with reading.naming_the_key(str(file)):
        return instantiate(_Keys, reading.resolved(reading.with_defaults(_Keys, tree)))


def _best_of(run: Path, metric: Any) -> Path:
    if not metric:
        raise InputError(f"--best needs a run with keep_best, and {run} had none")
    rows = folder.read_rows(run / folder.EVALUATIONS)
    found = folder.best_checkpoint(rows, metric, checkpoint.Checkpoints(run / folder.CHECKPOINTS))
    if found is None:
        raise InputError(f"--best: no checkpoint in {run} has been evaluated")
    return found


def serve(args: Namespace) -> None:
    name = os.path.expanduser(args.model)
    node = {COMPONENT: "rollout.hub.tokenizer", "name": name}
    tokenizer = load_tokenizer(node, args.chat_template, "MODEL")
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template. Give one with --chat-template.")
    if (kwargs := args.chat_template_kwargs) is None:
        kwargs = _template_kwargs_of_run(Path(name).resolve())
    options = {"max_new_tokens": args.max_new_tokens, "chat_template_kwargs": kwargs}
    Options(**options)  # so that a bad one is named before the model loads
    source = ModelSource("MODEL", {COMPONENT: "rollout.hub.transformers_model", "name": name})
    engine = Engine(Loader(args.device, args.dtype, Path()).load(source), tokenizer=tokenizer)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with (
        suppress(KeyboardInterrupt),
        engine.serve(host=args.host, port=args.port, **options) as server,
        NamedTemporaryFile("w", prefix="rollout-", suffix=".env") as file,  # for its owner alone
    ):
        episode = server.open_to_all(os.environ.get(KEY_VARIABLE))
        file.writelines(f"export {key}={shlex.quote(x)}\n" for key, x in episode.env.items())
        file.flush()
        say(f"Serving {name} at {episode.base_url}")
        say(f"For its URL and its key in another shell: . {shlex.quote(file.name)}")
        server.wait()


def _template_kwargs_of_run(policy: Path) -> Any:
    """A tokenizer cannot save them, and without them the policy gets prompts that it never saw."""
    if policy.name != "policy" or not (file := policy.with_name(saved.FILE_NAME)).is_file():
        return None
    tree = {key: x for key, x in read_tree(file).items() if key == "chat_template_kwargs"}
    with reading.naming_the_key(str(file)):
        return reading.resolved(OmegaConf.create(tree)).get("chat_template_kwargs")


def report(args: Namespace) -> None:
    run, output = args.run, args.output or args.run / "report.html"
    if not any(folder.count_rows(run / name) for name in (folder.METRICS, folder.EVALUATIONS)):
        problem = f"has no steps in {folder.METRICS}. Give a training run's output_dir."
        raise InputError(f"{run} {problem}")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's name must end in .html, and is {output}")
    tree = read_tree(path) if (path := run / saved.FILE_NAME).exists() else {}
    config = OmegaConf.to_yaml(without_secrets(tree, secrets_in(tree))) if tree else ""
    write_text(output, report_page(run, config))
    say(f"The report is in {output}")
