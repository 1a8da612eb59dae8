"""A training run's prompts: those that it learns from, and those held out."""

from dataclasses import replace
from typing import Any

from rollout import components
from rollout.app.config.training import TrainConfig
from rollout.app.data.prompts import DatasetConfig, PromptSet, read_prompts
from rollout.models.tokenizers import TransformersTokenizer, adapt_tokenizer


def read(cfg: TrainConfig, tokenizer: Any) -> tuple[PromptSet, PromptSet]:
    dataset, held = _read(cfg.dataset, tokenizer), cfg.eval
    if not dataset.prompts:
        raise ValueError(f"dataset: {dataset.source} holds no prompts")
    if changes := {key: value for key in ("source", "split") if (value := getattr(held, key))}:
        other = _read(_changed(cfg.dataset, changes), tokenizer)
        if not other.prompts or other.prompts == dataset.prompts:  # a file has no splits
            raise ValueError(f"eval: {changes} gives no prompts, or the very ones to train on")
        return dataset, other[: held.limit]
    total = len(dataset.prompts)
    share = min(int(held.holdout * total), held.limit or total)
    count = share if held.holdout < 1 else int(held.holdout)
    if count >= total:
        raise ValueError(f"eval.holdout leaves none of the {total} prompts to train on")
    return dataset[: total - count], dataset[total - count :][: held.limit]


def _changed(config: Any, changes: dict[str, str]) -> Any:
    if isinstance(config, DatasetConfig):
        return replace(config, **changes, limit=None)
    return [node | changes for node in config] if isinstance(config, list) else config | changes


def _read(config: Any, tokenizer: Any) -> PromptSet:
    if isinstance(config, DatasetConfig):
        dataset = read_prompts(config, with_columns=True)
        for index, prompt in enumerate(dataset.prompts):
            if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
                raise ValueError(
                    f"{dataset.where(index)}: the chat ends with the assistant's answer, which the "
                    "policy would see. Move it to another column."
                )
        return dataset
    adapted, result = adapt_tokenizer(tokenizer), PromptSet("dataset", [], [])
    if isinstance(adapted, TransformersTokenizer):
        tokenizer = _AsTorchtune(adapted)
    for key, node in components.listed("dataset", config).items():
        # Some read their rows only when asked, so one message covers both.
        with components.blamed(key, node):
            rows = components.resolve(key, node)(tokenizer=tokenizer, **components.arguments(node))
            for number, row in enumerate(rows[i] for i in range(len(rows))):
                result.tokens.append([int(token) for token in row["tokens"]])
                result.prompts.append(adapted.decode(result.tokens[-1]))
                result.columns.append(
                    {k: row[k] for k in row if k not in ("tokens", "labels", "mask")}
                )
                result.places.append(f"row {number + 1}" + f" of {key}" * (key != "dataset"))
    return result


class _AsTorchtune:
    """What torchtune's text datasets ask of a tokenizer."""

    max_seq_len = None

    def __init__(self, tokenizer: TransformersTokenizer) -> None:
        self.tokenizer, self.eos_id = tokenizer, tokenizer.inner.eos_token_id

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids = self.tokenizer.encode(text)
        return (ids if add_bos else ids[len(self.tokenizer.start) :]) + [self.eos_id] * add_eos
