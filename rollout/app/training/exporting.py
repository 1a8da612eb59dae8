"""``rollout export``: the policy of any checkpoint, without the run's data or rewards."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from rollout import components, hub
from rollout.app.config import saved
from rollout.app.config.devices import DTYPES
from rollout.app.config.keys import schema_fields
from rollout.app.config.loading import naming_the_key
from rollout.app.config.overrides import apply_override
from rollout.app.config.training import TrainConfig
from rollout.app.config.trees import read_tree
from rollout.app.data.chats import with_template
from rollout.app.loading import Loader, seed_new_weights
from rollout.app.output import history
from rollout.app.output.export import Exporter
from rollout.app.output.terminal import say
from rollout.app.output.training_folder import EVALUATIONS
from rollout.app.training.best import best_checkpoint
from rollout.app.training.policy import LoraConfig, with_adapters
from rollout.components.models import ModelSource
from rollout.distributed.groups import ALONE
from rollout.engine.options import Options
from rollout.engine.stopping import resolve_stop_tokens
from rollout.errors import InputError
from rollout.models.tokenizers import wrap_tokenizer
from rollout.schema import checked
from rollout.train import checkpoint, first_weights
from rollout.train.checkpoint import Checkpoints

_KEYS = (
    "policy_model",
    "checkpointer",
    "lora",
    "tokenizer",
    "chat_template",
    "dtype",
    "seed",
    "keep_best",
    "stop_token_ids",
)
_SAMPLE_TEXT = "The export is compared with the trained policy on this sentence, 1 token at a time."


def export_checkpoint(path: Path, output: Path, overrides: Sequence[str], *, best: bool) -> None:
    """``path`` is a checkpoint or a run's folder. ``overrides`` change the run's saved config."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} exists already. Give a new folder to export to.")
    path = checkpoint.find(path, "cannot export")
    run = checkpoint.run_folder(path)
    cfg = _read_keys(run, overrides)
    if best:
        path = _best_of(run, cfg["keep_best"])
    checkpoint.verify(path)

    source = ModelSource("policy_model", cfg["policy_model"], cfg["checkpointer"])
    source.check()
    tokenizer = with_template(components.build("tokenizer", cfg["tokenizer"]), cfg["chat_template"])
    output, progress = output.resolve(), checkpoint.read_progress(path)
    dtype = checked("dtype", cfg["dtype"], str, choices=tuple(DTYPES))
    lora = LoraConfig(**cfg["lora"])
    lora.check()

    def load(dtype: str) -> tuple[nn.Module, Loader]:
        seed_new_weights(cfg["seed"])
        loader = Loader("cpu", dtype, output.parent)
        return with_adapters(loader.load(source.without_output_dir()), lora), loader

    # The checksum is of the weights in the dtype that they were trained in.
    trained_in = _read_keys(run, [x for x in overrides if not x.startswith("dtype=")])["dtype"]
    policy, loader = load(trained_in)
    checksum = first_weights.checksum(first_weights.frozen_weights(policy), ALONE)
    progress.require_first_weights({first_weights.frozen_part_of("policy"): checksum}, path)
    if dtype != trained_in:
        del policy, loader
        policy, loader = load(dtype)
    checkpoint.load_policy(path, policy)

    wrapped, stop_tokens = wrap_tokenizer(tokenizer), progress.stop_tokens
    if stop_tokens is None:  # the checkpoint is from before version 3
        options = Options(max_new_tokens=1, stop_tokens=cfg["stop_token_ids"])
        stop_tokens = sorted(resolve_stop_tokens(options, wrapped, [], sys.maxsize))
    exporter = Exporter(
        tokenizer,
        loader.checkpointers.get("checkpointer"),
        wrapped.encode(_SAMPLE_TEXT),
        stop_tokens,
        is_as_loaded=components.resolve("policy_model", source.node) in hub.STAGE_LOADERS,
    )
    exporter.export(policy, output, ALONE)
    say(f"The policy of {path} is in {output}")


def _read_keys(run: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Only those keys are resolved that an export needs."""
    file = run / saved.FILE_NAME
    if not file.is_file():
        raise InputError(f"cannot export: {file} is missing, so nothing says what the policy is")
    with naming_the_key(str(file)):
        config = OmegaConf.create(
            dict.fromkeys(("keep_best", "chat_template", "stop_token_ids")) | read_tree(file)
        )
        for override in overrides:
            key = override.lstrip("~").partition("=")[0]
            if key.startswith("lora.") and key not in schema_fields(TrainConfig):
                raise InputError(components.unknown_key(key, list(schema_fields(TrainConfig))))
            if key.partition(".")[0] not in _KEYS:
                raise InputError(f"an export reads only {', '.join(_KEYS)}, and not {key}")
            apply_override(config, override, TrainConfig)
        wanted = {key: config[key] for key in _KEYS}
        return {
            key: OmegaConf.to_container(x, resolve=True) if OmegaConf.is_config(x) else x
            for key, x in wanted.items()
        }


def _best_of(run: Path, metric: Any) -> Path:
    if not metric:
        raise InputError(f"--best needs a run with keep_best, and {run} had none")
    rows = history.read_rows(run / EVALUATIONS)
    found = best_checkpoint(rows, metric, Checkpoints(run / "checkpoints"))
    if found is None:
        raise InputError(f"--best: no checkpoint in {run} has been evaluated")
    return found
