"""Every form of prompt becomes a checked list of token ids here."""

import math
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rollout.models.tokenizers import Tokenizer

Prompts = Tensor | Sequence[Any]
Ids: TypeAlias = "array[int]"  # a ninth of a list's memory, for prompts that wait their turn

_PIECE = 2**16  # characters


class PromptError(ValueError):
    """A fault in one prompt. A caller that knows where the prompts came from can use ``index``."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"prompt {self.index} {self.problem}"


@dataclass(frozen=True)
class Encoder:
    """For one model. ``pad_id`` only serves to spot a forgotten mask."""

    tokenizer: Tokenizer | None
    vocab_size: int
    context: int
    pad_id: int | None

    def prompts(self, prompts: Prompts, attention_mask: Tensor | None) -> list[Ids]:
        """The real tokens of each."""
        encoded = []
        for index, prompt in enumerate(_listed(prompts, attention_mask, self.pad_id)):
            if is_surely_longer(prompt, self.tokenizer, self.context):
                raise _too_long(index, f"over {self.context} tokens", self.context)
            if not (ids := _encode(index, prompt, self.tokenizer)):
                raise PromptError(index, "is empty")
            if len(ids) >= self.context:
                raise _too_long(index, f"{len(ids)} tokens", self.context)
            encoded.append(array("i", _in_vocabulary(index, ids, self.vocab_size)))
        return encoded

    def negatives(self, prompts: Prompts | None) -> list[Ids] | None:
        try:
            return None if prompts is None else self.prompts(prompts, None)
        except (ValueError, TypeError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            problem = str(error).replace("Pass attention_mask to say which", "Pass them as a list")
            raise kind(f"negative_prompts: {problem}") from error


def is_surely_longer(prompt: Any, tokenizer: Tokenizer | None, tokens: int) -> bool:
    """Megabytes take minutes and gigabytes to encode, so a long text is counted piece by piece.

    Pieces may have a few more tokens than the whole, so it asks for twice as many.
    """
    if isinstance(prompt, Tensor | np.ndarray):
        return math.prod(prompt.shape) > 2 * tokens
    if isinstance(prompt, list | tuple) and not all(map(_is_message, prompt)):
        return len(prompt) > 2 * tokens
    if tokenizer is None or not isinstance(prompt, str | list | tuple):
        return False
    with suppress(Exception):  # encoding it whole names the fault
        if len(text := str(prompt)) > _PIECE:
            text = text if isinstance(prompt, str) else tokenizer.chat_text(prompt)
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            totals = accumulate(len(tokenizer.encode(piece)) for piece in pieces)
            return any(total > 2 * tokens for total in totals)
    return False


def _too_long(index: int, size: str, context: int) -> PromptError:
    return PromptError(
        index, f"has {size}, which leaves no room in the model's context of {context}. Shorten it."
    )


def encode_reply(
    reply: Any, turn: list[int], tokenizer: Tokenizer | None, vocab_size: int
) -> list[int]:
    """An environment's reply to the tokens of a ``turn``. It may be empty."""
    try:
        return _in_vocabulary(0, _encode(0, reply, tokenizer, turn), vocab_size)
    except (PromptError, TypeError) as error:
        problem = str(error).removeprefix("prompt 0 ").partition(". A single prompt")[0]
        raise ValueError(f"the reply {problem}") from error


def _listed(prompts: Prompts, attention_mask: Tensor | None, pad_id: int | None) -> Sequence[Any]:
    if isinstance(prompts, np.ndarray) and prompts.dtype.kind in "iu":
        prompts = torch.tensor(prompts)
    if isinstance(attention_mask, np.ndarray):
        attention_mask = torch.tensor(attention_mask)
    if isinstance(prompts, Tensor):
        return _unpad(prompts, attention_mask, pad_id)
    if attention_mask is not None:
        raise ValueError(
            "attention_mask goes with a [b, s] tensor; a list of prompts has no padding"
        )
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__len__"):
        raise TypeError(
            f"prompts must be a list of prompts or a [b, s] tensor, not {type(prompts).__name__}"
        )
    return prompts


def _in_vocabulary(index: int, ids: list[int], vocab_size: int) -> list[int]:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        outside = next(token for token in ids if not 0 <= token < vocab_size)
        raise PromptError(
            index, f"holds the id {outside}, outside the vocabulary of {vocab_size} tokens"
        )
    return ids


def _encode(
    index: int, prompt: Any, tokenizer: Tokenizer | None, after: list[int] | None = None
) -> list[int]:
    """A prompt, or a reply that comes ``after`` those tokens."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise TypeError(
            f"prompt {index} must be a string, a list of token ids or a list of messages, not "
            f"{type(prompt).__name__}. A single prompt also goes in a list."
        )
    if not prompt:
        return []
    is_text = isinstance(prompt, str)
    if not is_text and not all(map(_is_message, prompt)):
        ids = [token.item() if _is_scalar_tensor(token) else token for token in prompt]
        for kind in set(map(type, ids)):
            if kind is bool or not issubclass(kind, Integral):
                raise TypeError(
                    f"prompt {index} holds a {kind.__name__}, and must hold only integer token "
                    "ids, or only messages with a role and content"
                )
        return list(map(int, ids))
    if tokenizer is None:
        raise PromptError(index, "is text, which needs tokenizer=")
    if not is_text and not tokenizer.has_chat_template:
        raise PromptError(index, "is a list of messages, and the tokenizer has no chat template")
    try:
        if isinstance(prompt, str):
            return tokenizer.encode(prompt) if after is None else tokenizer.encode_more(prompt)
        if after is None:
            return tokenizer.encode_chat(prompt)
        return tokenizer.encode_more_chat(prompt, after)
    except Exception as error:  # a chat template raises whatever its author chose
        raise PromptError(index, f"cannot be encoded: {error}") from error


def _is_message(item: Any) -> bool:
    if isinstance(item, Mapping):
        return "role" in item and (item.get("content") is not None or "tool_calls" in item)
    return hasattr(item, "role")


def _is_scalar_tensor(item: Any) -> bool:
    return type(item) is Tensor and item.ndim == 0


def _unpad(tokens: Tensor, mask: Tensor | None, pad_id: int | None) -> list[Tensor]:
    if tokens.ndim != 2:
        raise ValueError(f"a tensor of prompts must be [b, s], not {list(tokens.shape)}")
    tokens = tokens.cpu()
    if mask is None:
        for index, row in enumerate(tokens):
            if len(row) and pad_id in (row[0].item(), row[-1].item()):
                raise PromptError(
                    index,
                    f"starts or ends with pad_id ({pad_id}), which may be padding or a real "
                    "token. Pass attention_mask to say which.",
                )
        return list(tokens)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    if mask.shape != tokens.shape:
        raise ValueError(
            f"attention_mask is {list(mask.shape)}, and the prompts are {list(tokens.shape)}"
        )
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold only 0 and 1, or booleans")
    mask = mask.cpu().bool()
    runs = mask[:, :1].sum(1) + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    for index in torch.nonzero(runs > 1).flatten().tolist():
        raise PromptError(index, "has a hole in its attention_mask: padding between real tokens")
    return [row[real] for row, real in zip(tokens, mask, strict=True)]
