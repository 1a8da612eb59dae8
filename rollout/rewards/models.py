"""Rewards that a model gives."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import cached_file

from rollout import hub, masks
from rollout.distributed.ranks import ALONE, Ranks, all_gather
from rollout.errors import InputError, OptionError
from rollout.models import make_shadow
from rollout.models.chat import (
    ChatSettings,
    Text,
    as_messages,
    as_plain_text,
    ends_in_answer,
    has_image,
    joined,
    text_of,
)
from rollout.models.copying import unwrap
from rollout.models.parsing import THINK
from rollout.models.tokenizers import TransformersTokenizer
from rollout.scoring.score import final_values

# What TRL's reward trainer leaves in a model's folder. The first is only searched, never unpickled.
_TRACES_OF_TRL = {"training_args.bin": b"RewardConfig", "README.md": b"- reward-trainer"}


class classifier:
    """A transformers sequence classifier, which reads text with its own tokenizer.

    Args:
        model: A name on huggingface.co, a folder, or a model that was loaded from one.
        label: The class whose probability is the reward. A model with one output needs none, and
            gives that output as it is.
        with_prompt: Whether it reads the prompt before the completion.
        chat: Whether it reads them in its chat template. By default, if it has one.
        batch_size: Texts in one forward.
        device: Where to load it. A model that is loaded already stays where it is.
        eos: Whether plain text ends with the EOS. By default, if TRL's reward trainer made it.
    """

    def __init__(
        self,
        model: str | nn.Module,
        label: str | int | None = None,
        with_prompt: bool = True,
        chat: bool | None = None,
        batch_size: int = 32,
        device: torch.device | str = "cpu",
        eos: bool | None = None,
    ) -> None:
        self.model: Any = model
        if not isinstance(model, nn.Module):
            self.model = hub.sequence_classifier(model).to(device)
        self.model.eval()
        if not getattr(self.model, "name_or_path", None):
            raise OptionError("model", "must come from a name or a folder, which has its tokenizer")
        self.tokenizer = hub.tokenizer(self.model.name_or_path)
        self.tokenizer.truncation_side = "left"  # the completion is what is judged
        self._wrapped = TransformersTokenizer(self.tokenizer)
        # No text in a sample can then forge a turn. The marks of thinking are part of an answer.
        self.tokenizer.chat_control_tokens = [*set(self._wrapped.control_tokens()) - set(THINK)]
        config = self.model.config
        self.index = _label_index(config.id2label, label)
        self.with_prompt, self.sharded_over = with_prompt, ALONE
        if chat is None:
            chat = with_prompt and bool(self.tokenizer.chat_template)
        if eos and (chat or self.tokenizer.eos_token_id is None):
            raise OptionError("eos", "needs chat=false, and a tokenizer that has an EOS")
        self.chat = chat
        self.eos = not chat and _is_from_trl(self.model.name_or_path) if eos is None else eos
        context = getattr(config, "max_position_embeddings", None) or 2**31
        self.context = min(self.tokenizer.model_max_length, context)
        # A decoder finds a row's end by its config's pad id, which may not be the tokenizer's.
        self.pad_id = config.pad_token_id
        self.batch_size = 1 if self.pad_id is None else batch_size

    @torch.no_grad()
    def __call__(
        self, *, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[float]:
        rows = [self._ids(*sample) for sample in zip(prompts, completions, strict=True)]
        for _batch in range(_missing_batches(len(rows), self.batch_size, self.sharded_over)):
            self.model(torch.tensor([self.tokenizer.encode("a")], device=self.model.device))
        if not rows:
            return []
        rewards, lengths = torch.zeros(len(rows)), torch.tensor(list(map(len, rows)))
        for batch in lengths.argsort(stable=True).split(self.batch_size):
            width, device = int(lengths[batch].max()), self.model.device
            tokens = masks.pad([rows[i] for i in batch], width, self.pad_id or 0)
            mask = masks.length_mask(lengths[batch].tolist(), width).long()
            logits = self.model(tokens.to(device), attention_mask=mask.to(device)).logits.float()
            rewards[batch] = self._rewards_from(logits).cpu()
        return rewards.tolist()

    def input_text(self, prompt: Text, completion: Text) -> str:
        """A sample as the model gets it."""
        return self.tokenizer.decode(self._ids(prompt, completion))

    def _rewards_from(self, logits: torch.Tensor) -> torch.Tensor:
        if self.index is None:
            return logits[:, 0]
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        if is_multi_label or logits.shape[1] == 1:
            return logits.sigmoid()[:, self.index]
        return logits.softmax(-1)[:, self.index]

    def _ids(self, prompt: Text, completion: Text) -> list[int]:
        if self.chat:
            chat = as_messages(completion, "assistant")
            if self.with_prompt:
                chat = joined(as_messages(prompt, "user"), chat)
            chat = [x | {"content": text_of(x)} if has_image(x) else x for x in chat]
            closed = {"add_generation_prompt": False, "continue_final_message": False}
            settings = ChatSettings(closed, special_tokens_as_text=True)
            return self._wrapped.encode_chat(chat, settings)[-self.context :]
        text = as_plain_text(completion)
        # A raw prompt is its own framing, unless the completion would add to that.
        as_text = not isinstance(prompt, str) or self._wrapped.control_token_in(text) is not None
        if self.with_prompt:
            separator = "" if isinstance(prompt, str) or ends_in_answer(prompt) else "\n"
            text = as_plain_text(prompt) + separator + text
        limits = {"truncation": True, "max_length": self.context - self.eos}
        ids = self.tokenizer.encode(text, split_special_tokens=as_text, **limits)
        end = [self.tokenizer.eos_token_id]
        return ids + end if self.eos and ids[-1:] != end else ids


class reward_model:
    """A model with one output and the policy's vocabulary, read at each sample's last token.

    It gets the very ids that were sampled. ``model`` is any that ``rollout.values`` takes.
    """

    reads_images = True  # so the ids that it gets carry theirs

    def __init__(self, model: nn.Module, batch_size: int | None = None) -> None:
        if not any(weight.any() for weight in make_shadow(model, scalar=True).head.parameters()):
            raise InputError("the model's head is untrained, so every reward would be 0")
        self.model, self.batch_size = model.requires_grad_(False), batch_size
        self.sharded_over = ALONE
        # Such a model was trained at its last token that is no pad. Its EOS may be that id too.
        skips_pads = any("ForSequenceClassification" in type(x).__name__ for x in model.modules())
        config: Any = unwrap(model).config if skips_pads else None
        self._pad_id = config and config.get_text_config().pad_token_id

    def __call__(
        self, *, prompt_ids: Sequence[list[int]], completion_ids: Sequence[list[int]]
    ) -> list[float]:
        rows = [a + b for a, b in zip(prompt_ids, completion_ids, strict=True)]
        for row in rows:
            while len(row) > 1 and row[-1] == self._pad_id:
                row.pop()
        size = self.batch_size or 32
        for _ in range(_missing_batches(len(rows), size, self.sharded_over)):
            final_values(self.model, [])
        batches = (rows[i : i + size] for i in range(0, len(rows), size))
        return [x for batch in batches for x in final_values(self.model, batch).tolist()]


def is_sharded(reward: Any) -> bool:
    """Whether every rank must call it, if only with no samples."""
    return type(reward) in (classifier, reward_model) and reward.sharded_over.size > 1


def _is_from_trl(name: str) -> bool:
    """Its trainer puts the EOS after plain text, and the model is read there."""
    for file, trace in _TRACES_OF_TRL.items():
        with suppress(OSError):  # there is no such file
            if trace in Path(cached_file(name, file)).read_bytes():
                return True
    return False


def _missing_batches(rows: int, batch_size: int, ranks: Ranks) -> int:
    """A sharded model needs as many forwards on each rank."""
    counts = all_gather(math.ceil(rows / batch_size), ranks)
    return max(counts) - counts[ranks.rank]


def _label_index(labels: Mapping[int, str], label: str | int | None) -> int | None:
    if label is None and len(labels) == 1:
        return None
    for index, name in labels.items():
        if label == index or str(label).casefold() == name.casefold():
            return index
    raise OptionError("label", f"must be one of {', '.join(labels.values())}, not {label!r}")
