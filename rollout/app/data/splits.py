"""A training run's prompts: those that it learns from, and those held out."""

from dataclasses import dataclass, replace
from typing import Any

from rollout import components
from rollout.app.data.prompts import DatasetConfig, PromptSet, read_prompts
from rollout.components import Node
from rollout.errors import InputError
from rollout.models.tokenizers import TransformersTokenizer, wrap_tokenizer
from rollout.schema import option

Dataset = DatasetConfig | Node | list[Node]  # our own keys, or torchtune's components


@dataclass
class EvalConfig:
    """The section ``eval``."""

    holdout: float = option(
        0,
        at_least=0,
        help="How many of the dataset's last prompts to hold out. A value below 1 is a fraction.",
    )
    source: str | None = option(None, help="Read the held-out prompts from this source instead.")
    split: str | None = option(None, help="Read them from this split instead.")
    limit: int | None = option(None, at_least=1, help="The most prompts to evaluate on.")
    every_n_steps: int | None = option(
        None, at_least=1, help="Steps between evaluations, beside those at the start and the end."
    )

    def check(self) -> None:
        if self.holdout > 1 and self.holdout % 1:
            raise InputError("eval.holdout must be a whole number, or a fraction below 1")


def read_splits(
    dataset: Dataset, evaluation: EvalConfig, tokenizer: Any
) -> tuple[PromptSet, PromptSet]:
    """The prompts to train on, and those to evaluate on."""
    prompts = _read(dataset, tokenizer)
    if not prompts.prompts:
        raise InputError(f"dataset: {prompts.source} holds no prompts")
    elsewhere = {"source": evaluation.source, "split": evaluation.split}
    if changes := {key: value for key, value in elsewhere.items() if value}:
        held_out = _read(_changed(dataset, changes), tokenizer)
        if not held_out.prompts or held_out.prompts == prompts.prompts:  # a file has no splits
            raise InputError(f"eval: {changes} gives no prompts, or the very ones to train on")
        return prompts, held_out[: evaluation.limit]
    total, count = len(prompts.prompts), int(evaluation.holdout)
    if evaluation.holdout < 1:
        count = min(int(evaluation.holdout * total), evaluation.limit or total)
    if count >= total:
        raise InputError(f"eval.holdout leaves none of the {total} prompts to train on")
    return prompts[: total - count], prompts[total - count :][: evaluation.limit]


def _changed(dataset: Dataset, changes: dict[str, Any]) -> Dataset:
    if isinstance(dataset, DatasetConfig):
        return replace(dataset, **changes, limit=None)
    return [node | changes for node in dataset] if isinstance(dataset, list) else dataset | changes


def _read(dataset: Dataset, tokenizer: Any) -> PromptSet:
    if not isinstance(dataset, DatasetConfig):
        return _read_torchtune_datasets(components.by_key("dataset", dataset), tokenizer)
    prompts = read_prompts(dataset, with_columns=True)
    for index, prompt in enumerate(prompts.prompts):
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            raise InputError(
                f"{prompts.where(index)}: the chat ends with the assistant's answer, which the "
                "policy would see. Move it to another column."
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
                result.tokens.append(tokens)
                result.prompts.append(wrapped.decode(tokens))
                result.columns.append({k: x for k, x in row.items() if k not in ("labels", "mask")})
                result.places.append(f"row {index + 1}{suffix}")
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
