"""A training run's prompts: those that it learns from, and those held out."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rollout import components
from rollout.app.data.chats import PromptFormat
from rollout.app.data.prompts import (
    DatasetConfig,
    PromptSet,
    check_source,
    has_splits,
    read_prompts,
    sources_of,
)
from rollout.components import Node
from rollout.environments.building import Interaction
from rollout.errors import InputError
from rollout.models.chat import without_nulls
from rollout.models.tokenizers import TransformersTokenizer, wrap_tokenizer
from rollout.schema import option
from rollout.train.pass_at_k import PASS_AT_HELP, PASS_THRESHOLD_HELP, checked_pass_at

Dataset = DatasetConfig | Node | list[Node]  # our own keys, or torchtune's components


@dataclass
class EvalConfig:
    """The section ``eval``."""

    holdout: float = option(
        0,
        at_least=0,
        help="How many of the dataset's last prompts to hold out. A value below 1 is a fraction.",
    )
    source: Any = option(
        None, check=check_source, help="Read the held-out prompts from this source instead."
    )
    split: str | None = option(None, help="Read them from this split instead.")
    limit: int | None = option(None, at_least=1, help="The most prompts to evaluate on.")
    on_training_prompts: bool = option(
        False, help="Also train on those prompts of the dataset that are evaluated on."
    )
    every_n_steps: int | None = option(
        None, at_least=1, help="Steps between evaluations, beside those at the start and the end."
    )
    n: int = option(1, at_least=1, help="Samples per prompt.")
    temperature: float | None = option(
        None, at_least=0, help="0 is greedy. By default, that of training."
    )
    pass_threshold: float = option(1.0, help=PASS_THRESHOLD_HELP)
    pass_at: Any = option(None, help=PASS_AT_HELP)

    def check(self) -> None:
        if self.holdout > 1 and self.holdout % 1:
            raise InputError("eval.holdout must be a whole number, or a fraction below 1")
        if self.temperature == 0 and self.n > 1:
            raise InputError("eval.temperature is 0, so all of the eval.n samples would be alike")
        self.pass_at = checked_pass_at("eval.", self.pass_at, self.n)


def read_splits(
    dataset: Dataset, evaluation: EvalConfig, tokenizer: Any, prompt_format: PromptFormat
) -> tuple[PromptSet, PromptSet]:
    """The prompts to train on, and those to evaluate on."""
    if isinstance(dataset, DatasetConfig):
        _require_split_exists(dataset, evaluation)
    may_lack_prompts = prompt_format.interaction.factories is not None
    read = partial(_read, tokenizer=tokenizer, may_lack_prompts=may_lack_prompts)
    prompts = prompt_format.apply(read(dataset))
    elsewhere = {"source": evaluation.source, "split": evaluation.split}
    if changes := {key: value for key, value in elsewhere.items() if value}:
        held_out = prompt_format.apply(read(_changed(dataset, changes)))
        return prompts, held_out[: evaluation.limit]
    total, count = len(prompts.prompts), int(evaluation.holdout)
    if evaluation.holdout < 1:
        count = min(int(evaluation.holdout * total), evaluation.limit or total)
    if count >= total:
        raise InputError(f"eval.holdout leaves none of the {total} prompts to train on")
    return prompts[: total - count], prompts[total - count :][: evaluation.limit]


def rows_also_held_out(
    training: PromptSet, held_out: PromptSet, evaluation: EvalConfig, interaction: Interaction
) -> set[int]:
    """The training rows that give the policy and its environment all that a held-out one does."""

    def seen(rows: PromptSet, index: int) -> str:
        cells = interaction.cells_read(rows.columns[index], rows.where(index))
        given = rows.inputs[index], rows.template_kwargs[index], without_nulls(cells)
        return json.dumps(_sorted(given), default=repr)

    if evaluation.on_training_prompts or not held_out.prompts:
        return set()
    if interaction.environment is not None:
        for rows in (training, held_out):
            rows.spell_columns_as(interaction.environment.paths())
    evaluated = {seen(held_out, index) for index in range(len(held_out.prompts))}
    return {index for index in range(len(training.prompts)) if seen(training, index) in evaluated}


def _sorted(value: Any) -> Any:
    """Two files may have their keys in another order."""
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return list(map(_sorted, value)) if isinstance(value, list | tuple) else value


def _require_split_exists(dataset: DatasetConfig, evaluation: EvalConfig) -> None:
    sources = sources_of(replace(dataset, source=evaluation.source or dataset.source))
    if evaluation.split and not all(map(has_splits, sources)):
        raise InputError(
            f"eval.split: {'eval' if evaluation.source else 'dataset'}.source is a file, and a "
            "file has no splits. Give another file as eval.source, or hold out some rows with "
            "eval.holdout."
        )


def _changed(dataset: Dataset, changes: dict[str, Any]) -> Dataset:
    if isinstance(dataset, DatasetConfig):
        changed = replace(dataset, **changes, limit=None)
        if any(map(has_splits, sources_of(changed))):
            return changed
        return replace(changed, name=DatasetConfig.name, split=DatasetConfig.split)
    return [node | changes for node in dataset] if isinstance(dataset, list) else dataset | changes


def _read(dataset: Dataset, tokenizer: Any, may_lack_prompts: bool) -> PromptSet:
    if not isinstance(dataset, DatasetConfig):
        if may_lack_prompts:
            raise InputError("environment_factory needs dataset.source, and no torchtune dataset")
        return _read_torchtune_datasets(components.by_key("dataset", dataset), tokenizer)
    prompts = read_prompts(dataset, with_columns=True, may_lack_prompts=may_lack_prompts)
    for index, prompt in enumerate(prompts.prompts):
        ends_with_answer = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
        if ends_with_answer and not dataset.prefill:
            raise InputError(
                f"{prompts.where(index)}: the chat ends with the assistant's answer, which the "
                "policy would see. Move it to another column. If the policy is to continue it, set "
                "dataset.prefill=true."
            )
    return prompts


def _read_torchtune_datasets(nodes: dict[str, Node], tokenizer: Any) -> PromptSet:
    """Their ``tokens`` are the prompts."""
    wrapped, result = wrap_tokenizer(tokenizer), PromptSet("dataset")
    if isinstance(wrapped, TransformersTokenizer):
        tokenizer = _AsTorchtuneTokenizer(wrapped)
    for key, node in nodes.items():
        suffix = "" if key == "dataset" else f" of {key}"
        with components.blamed(key, node):  # some read their rows only when asked
            rows = components.resolve(key, node)(tokenizer=tokenizer, **components.arguments(node))
            for index in range(len(rows)):
                row = dict(rows[index])
                tokens = [int(token) for token in row.pop("tokens")]
                result.inputs.append(tokens)
                result.template_kwargs.append({})
                result.prompts.append(wrapped.decode(tokens))
                result.columns.append({k: x for k, x in row.items() if k not in ("labels", "mask")})
                result.places.append(f"dataset, row {index + 1}{suffix}")
    if not result.prompts:
        raise InputError("dataset holds no prompts")
    return result


class _AsTorchtuneTokenizer:
    """What torchtune's text datasets ask of a tokenizer."""

    max_seq_len = None

    def __init__(self, tokenizer: TransformersTokenizer) -> None:
        self.tokenizer, self.eos_id = tokenizer, tokenizer.inner.eos_token_id

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids = self.tokenizer.encode(text)
        if not add_bos:
            ids = ids[len(self.tokenizer.start_ids) :]
        return [*ids, self.eos_id] if add_eos else ids
