"""Rewards, as components for configs. Each builds an ``f(*, prompts, completions, **columns)``."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from rollout import hub, masks
from rollout.models import adapt
from rollout.rewards.calling import Conversation
from rollout.train.scoring import final_values

__all__ = ["classifier", "exact_answer", "reward_model"]

Text = str | list[dict[str, Any]]  # or chat messages

# A minus sign after a word or a digit is a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?\$?"
    r"(?P<top>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<bottom>0*[1-9]\d*))?"
)
_MARKED = re.compile(r"####(?P<line>.*)|\\boxed\{(?P<box>(?:[^{}]|\{[^{}]*\})*)\}")
_NUMBER_WITH_UNIT = re.compile(_NUMBER.pattern + r"[%$]?(?: +[^\W\d]+)*")
_SPELLINGS = {
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"\\text(?:bf)?\{([^{}]*)\}": r"\1",
    r"\\([$%])": r"\1",
    r"\{,\}": ",",
    r"\\[,!]": "",
    "\N{MINUS SIGN}": "-",
}


class classifier:
    """A transformers sequence classifier, which reads text with its own tokenizer.

    Args:
        model: A name on huggingface.co, or a folder.
        label: The class whose probability is the reward. A model with one output needs none, and
            gives that output as it is.
        with_prompt: Whether it reads the prompt before the completion.
        chat: Whether it reads them in its chat template. By default, if it has one.
        batch_size: Texts in one forward.
    """

    def __init__(
        self,
        model: str,
        label: str | int | None = None,
        with_prompt: bool = True,
        chat: bool | None = None,
        batch_size: int = 32,
        device: torch.device | str = "cpu",
    ) -> None:
        self.tokenizer = hub.tokenizer(model)
        self.tokenizer.truncation_side = "left"  # the completion is what is judged
        self.model = hub.whole_model(AutoModelForSequenceClassification, model, "classifier")
        self.model.to(device).eval()
        config = self.model.config
        self.index = _label_index(config.id2label, label)
        self.with_prompt = with_prompt
        self.chat = bool(self.tokenizer.chat_template) and with_prompt if chat is None else chat
        context = getattr(config, "max_position_embeddings", None) or 2**31
        self.context = min(self.tokenizer.model_max_length, context)
        # A decoder finds a row's end by its config's pad id, which may not be the tokenizer's.
        self.pad_id = config.pad_token_id
        self.batch_size = 1 if self.pad_id is None else batch_size

    @torch.no_grad()
    def __call__(
        self, *, prompts: Sequence[Text], completions: Sequence[Text], **_: Any
    ) -> list[float]:
        texts = [self._text(*sample) for sample in zip(prompts, completions, strict=True)]
        rows = self.tokenizer(
            texts, add_special_tokens=not self.chat, truncation=True, max_length=self.context
        )["input_ids"]
        rewards, lengths = torch.zeros(len(rows)), torch.tensor(list(map(len, rows)))
        for batch in lengths.argsort(stable=True).split(self.batch_size):
            width, device = int(lengths[batch].max()), self.model.device
            tokens = masks.pad([rows[i] for i in batch], width, self.pad_id or 0)
            mask = masks.length_mask(lengths[batch].tolist(), width).long()
            logits = self.model(tokens.to(device), attention_mask=mask.to(device)).logits.float()
            rewards[batch] = self._read(logits).cpu()
        return rewards.tolist()

    def _read(self, logits: torch.Tensor) -> torch.Tensor:
        if self.index is None:
            return logits[:, 0]
        several = self.model.config.problem_type == "multi_label_classification"
        independent = several or logits.shape[1] == 1
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self.index]

    def _text(self, prompt: Text, completion: Text) -> str:
        if self.chat:
            chat = _messages(prompt, "user") * self.with_prompt + _messages(completion, "assistant")
            return self.tokenizer.apply_chat_template(chat, tokenize=False)
        if not self.with_prompt:
            return _plain(completion)
        return _plain(prompt) + "\n" * (not isinstance(prompt, str)) + _plain(completion)


class reward_model:
    """A model with one output and the policy's vocabulary, read at each sample's last token.

    It gets the very ids that were sampled. ``model`` is any that ``rollout.values`` takes.
    """

    def __init__(self, model: nn.Module, batch_size: int | None = None) -> None:
        if not any(weight.any() for weight in adapt(model, scalar=True).head.parameters()):
            raise ValueError("the model's head is untrained, so every reward would be 0")
        self.model, self.batch_size = model.requires_grad_(False), batch_size

    def __call__(
        self, *, prompt_ids: Sequence[list[int]], completion_ids: Sequence[list[int]]
    ) -> list[float]:
        rows = [a + b for a, b in zip(prompt_ids, completion_ids, strict=True)]
        size = self.batch_size or 32
        batches = (rows[i : i + size] for i in range(0, len(rows), size))
        return [x for batch in batches for x in final_values(self.model, batch).tolist()]


class exact_answer:
    """1 if the completion's answer equals that in the dataset's ``column``, and else 0.

    An answer is what follows ``####`` or stands in ``\\boxed{}``. Without either it is the whole
    cell, and the completion's last number. Numbers compare by value, and text ignores case.
    """

    def __init__(self, column: str = "answer") -> None:
        self.column, self.columns = column, [column]

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Run on each of the dataset's rows before training starts."""
        if row[self.column] is None or _expected(row[self.column]) == "":
            raise ValueError(f"the {self.column!r} cell holds no answer")
        if re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", cell := str(row[self.column]).strip()):
            raise ValueError(f"the answer {cell} may have a decimal comma. Write it with a point.")

    def __call__(self, *, completions: Sequence[Text], **columns: Any) -> list[float]:
        if isinstance(next(iter(columns.get("conversations", ())), None), Conversation):
            completions = [x[-1:] for x in columns["conversations"]]  # a tool's words earn nothing
        pairs = zip(completions, columns[self.column], strict=True)
        return [float(_is_right(_plain(text), _expected(cell))) for text, cell in pairs]


def _expected(cell: Any) -> Decimal | str:
    text = format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)
    answer = _tidy(text.rpartition("####")[2] if "####" in text else (_marked(text) or [text])[-1])
    return _value(number) if (number := _NUMBER.fullmatch(answer.removesuffix("%"))) else answer


def _is_right(text: str, expected: Decimal | str) -> bool:
    if isinstance(expected, str):
        return _tidy((_marked(text) or [text])[-1]) == expected
    for mark in reversed([*_MARKED.finditer(text)]):
        answer = _tidy((mark["line"] or mark["box"] or "").rpartition("=")[2])
        if number := _NUMBER_WITH_UNIT.fullmatch(answer):
            return _value(number) == expected
        if mark["box"] is not None:  # any other "####" line is a Markdown heading
            return False
    numbers = [*_NUMBER.finditer(_tidy(text))]
    return bool(numbers) and _value(numbers[-1]) == expected


def _marked(text: str) -> list[str]:
    return [found["line"] or found["box"] or "" for found in _MARKED.finditer(text)]


def _tidy(text: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text.strip().strip("*").removesuffix(".").casefold()


def _value(number: re.Match[str]) -> Decimal:
    top = Decimal((number["sign"] or "") + number["top"].replace(",", ""))
    return top / Decimal(number["bottom"]) if number["bottom"] else top


def _label_index(labels: Mapping[int, str], label: str | int | None) -> int | None:
    if label is None and len(labels) == 1:
        return None
    for index, name in labels.items():
        if label == index or str(label).casefold() == name.casefold():
            return index
    raise ValueError(f"label must be one of {', '.join(labels.values())}, not {label!r}")


def _messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _plain(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(m.get("content", "") for m in text)
