"""Every form of prompt, and of an environment's reply, becomes a checked list of token ids here."""

import json
import math
import re
from array import array
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, islice
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rollout.engine.options import Options
from rollout.errors import (
    BadInput,
    InputError,
    InputTypeError,
    OptionError,
    OptionName,
    OptionTypeError,
    PromptError,
    PromptTooLong,
)
from rollout.models.chat import ChatSettings, is_message, plain_messages, with_images_read
from rollout.models.images import ImageToken, has_images
from rollout.models.replies import encode_chat_reply
from rollout.models.tokenizers import Tokenizer
from rollout.models.vocabulary import Vocabulary
from rollout.schema import as_python

Prompts = Tensor | Sequence[Any]
# For prompts that are queued, an array takes a ninth of a list's memory. It holds no image.
TokenIds: TypeAlias = "array[int] | list[int]"

_PIECE_CHARACTERS = 2**16
_SURROGATE = re.compile("[\ud800-\udfff]")
_USUAL_ROLES = "system, developer, user, assistant, tool"


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes prompts for one model, as the options of one request ask."""

    tokenizer: Tokenizer | None
    vocabulary: Vocabulary
    context: int
    options: Options
    model_pad_ids: Sequence[int] = ()
    _tried_roles: set[tuple[str, bool]] = field(default_factory=set)

    def encode_prompts(self, prompts: Prompts) -> list[TokenIds]:
        """The real tokens of each prompt."""
        mask = self.options.attention_mask
        listed = self._as_list(prompts, mask, "Pass attention_mask, of ones if it is real.")
        self._require_template_kwargs_fit(listed)
        return [self._encode_prompt(index, prompt) for index, prompt in enumerate(listed)]

    def encode_negatives(self, prompts: Prompts, count: int) -> list[TokenIds]:
        """The tokens of the negative prompts, of which there must be ``count``."""
        if hasattr(prompts, "__len__") and not isinstance(prompts, str | bytes | Mapping):
            require_one_per_prompt("negative_prompts", prompts, count)
        try:
            listed = self._as_list(prompts, None, "Pass them as a list.")
            return [self._encode_prompt(index, prompt) for index, prompt in enumerate(listed)]
        except BadInput as error:
            error.prefix(OptionName("negative_prompts"), ": ")
            if isinstance(error, PromptError):  # its index is not one of the real prompts'
                raise InputError(*error.parts) from error
            raise

    def _encode_prompt(self, index: int, prompt: Any) -> TokenIds:
        settings = self.options.chat_settings(index)
        if is_surely_longer(prompt, self.tokenizer, settings, self.context):
            raise self._too_long(index, f"over {self.context}")
        try:
            if is_chat(prompt):
                prompt = read_images(prompt)
            ids = encode(prompt, self.tokenizer, settings)
            if not ids:
                raise InputError("is empty")
            self.vocabulary.require_has(ids)
            if is_chat(prompt):
                self._require_roles_kept(plain_messages(prompt), settings)
        except InputError as error:
            raise PromptError(index, *error.parts) from error.__cause__
        except InputTypeError as error:
            hint = "" if isinstance(prompt, Sequence) else ". A single prompt also goes in a list."
            raise InputTypeError(f"prompt {index} {error}{hint}") from None
        if len(ids) >= self.context:
            raise self._too_long(index, str(len(ids)))
        return ids if has_images(ids) else array("i", ids)

    def _require_roles_kept(self, chat: list[dict[str, Any]], settings: ChatSettings) -> None:
        """Many templates skip a role that they do not know, or know only in the first message."""

        def with_content(place: int, content: str) -> list[int]:
            short = [x | {"content": content if i == place else "?"} for i, x in enumerate(chat)]
            return encode(short, self.tokenizer, settings)

        for place, message in enumerate(chat):
            role = message["role"]
            has_text = isinstance(message.get("content"), str) and message["content"].strip()
            if (role, place == 0) in self._tried_roles or not has_text or "tool_calls" in message:
                continue
            try:
                is_lost = with_content(place, "A") == with_content(place, "Z")
            except BadInput:  # the template took the real chat, and not this stand-in
                is_lost = False
            if is_lost:
                raise InputError(
                    f"would lose message {place}, as the chat template leaves out the role "
                    f"{role!r:.80} there. Move its text to another. The usual ones are "
                    f"{_USUAL_ROLES}."
                )
            self._tried_roles.add((role, place == 0))

    def _too_long(self, index: int, length: str) -> PromptTooLong:
        return PromptTooLong(
            index,
            f"has {length} tokens, which leaves no room in the model's context of {self.context}. "
            "Shorten it.",
        )

    def _require_template_kwargs_fit(self, prompts: Sequence[Any]) -> None:
        kwargs = self.options.chat_template_kwargs
        if isinstance(kwargs, list):
            require_one_per_prompt("chat_template_kwargs", kwargs, len(prompts))
        has_any = any(kwargs) if isinstance(kwargs, list) else bool(kwargs)
        if not has_any or len(prompts) == 0:
            return
        if self.options.environment is not None or self.options.negative_prompts is not None:
            return  # the replies or the negative prompts may be messages
        if not any(map(is_chat, prompts)):
            problem = "has no effect, because no prompt is a list of messages"
            raise OptionError("chat_template_kwargs", problem)

    def _as_list(self, prompts: Prompts, mask: Any, advice_on_padding: str) -> Sequence[Any]:
        """The prompts one by one, without any padding."""
        if isinstance(prompts, np.ndarray) and prompts.dtype.kind in "iu":
            prompts = torch.tensor(prompts)
        if not isinstance(prompts, Tensor):
            _require_list(prompts, mask)
            return prompts
        if prompts.ndim != 2:
            raise InputError(f"a tensor of prompts must be [b, s], not {list(prompts.shape)}")
        if mask is not None:
            return _unpad(prompts.cpu(), mask)
        rows = list(prompts.cpu())
        pad_ids = self.options.pad_id, self.tokenizer and self.tokenizer.pad_id, *self.model_pad_ids
        for index, row in enumerate(rows):
            for edge in (*row[:1].tolist(), *row[-1:].tolist()):
                if edge in pad_ids:
                    raise PromptError(
                        index,
                        f"starts or ends with the pad_id {edge}, which may be padding or a real "
                        f"token. {advice_on_padding}",
                    )
        return rows


def require_one_per_prompt(name: str, values: Sized, prompts: int) -> None:
    if len(values) != prompts:
        raise OptionError(name, f"has {len(values)} entries for {prompts} prompts")


def is_surely_longer(
    prompt: Any, tokenizer: Tokenizer | None, settings: ChatSettings, tokens: int
) -> bool:
    """Whether the prompt is far longer than ``tokens``, found out without encoding all of it.

    Megabytes take minutes and gigabytes to encode, so a long text is counted piece by piece. The
    pieces may have a few more tokens than the whole, so "far longer" is twice as long.
    """
    limit = 2 * tokens
    if isinstance(prompt, Tensor | np.ndarray):
        return math.prod(prompt.shape) > limit
    if isinstance(prompt, Sequence) and not (isinstance(prompt, str | bytes) or is_chat(prompt)):
        return any(True for _ in islice(prompt, limit, None))  # the len of a range can overflow
    if tokenizer is None or not isinstance(prompt, str | list | tuple):
        return False
    with suppress(Exception):  # encoding it whole will name the fault
        if len(str(prompt)) > _PIECE_CHARACTERS:
            text = prompt if isinstance(prompt, str) else tokenizer.chat_text(prompt, settings)
            starts = range(0, len(text), _PIECE_CHARACTERS)
            counts = (len(tokenizer.encode(text[i : i + _PIECE_CHARACTERS])) for i in starts)
            return any(total > limit for total in accumulate(counts))
    return False


def encode(
    prompt: Any,
    tokenizer: Tokenizer | None,
    settings: ChatSettings,
    after_turn: list[int] | None = None,
) -> list[int]:
    """Encode a prompt, or a reply to the tokens ``after_turn``.

    An error's message has no subject, so that the caller can put "prompt 3" or "the reply" first.
    """
    prompt = as_python(prompt)
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise InputTypeError(
            "must be a string, a list of token ids or a list of messages, not "
            f"{type(prompt).__name__}"
        )
    if not prompt:
        return []
    if not isinstance(prompt, str) and not is_chat(prompt):
        return _as_token_ids(prompt)
    if tokenizer is None:
        raise InputError("is text, which needs tokenizer=")
    if not isinstance(prompt, str) and not tokenizer.has_chat_template:
        raise InputError("is a list of messages, and the tokenizer has no chat template")
    try:
        if isinstance(prompt, str):
            encode_text = tokenizer.encode if after_turn is None else tokenizer.encode_continuation
            return encode_text(prompt, settings)
        if after_turn is None:
            return tokenizer.encode_chat(prompt, settings)
        return encode_chat_reply(tokenizer, prompt, after_turn, settings)
    except Exception as error:  # a chat template raises whatever its author chose
        if half := _SURROGATE.search(json.dumps(prompt, ensure_ascii=False, default=str)):
            raise InputError(
                f"cannot be encoded: it holds {half[0]!r}, which is half of a surrogate pair and "
                "no character. Was the text cut in the middle of an emoji?"
            ) from error
        parts = error.parts if isinstance(error, BadInput) else [str(error)]
        raise InputError("cannot be encoded: ", *parts) from error


def _as_token_ids(items: Sequence[Any]) -> list[int]:
    ids = [item.item() if type(item) is Tensor and item.ndim == 0 else item for item in items]
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            raise InputTypeError(
                f"holds a {kind.__name__}, and must hold only integer token ids, or only messages "
                "with a role and content"
            )
    return [x if type(x) is ImageToken else int(x) for x in ids]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and all(map(is_message, prompt))


def read_images(messages: Any) -> Any:
    try:
        return with_images_read(messages)
    except InputError as error:
        error.prefix("cannot be encoded: ")
        raise


def _require_list(prompts: Any, mask: Any) -> None:
    if mask is not None:
        problem = "goes with a [b, s] tensor; a list of prompts has no padding"
        raise OptionError("attention_mask", problem)
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__len__"):
        problem = f"must be a list of prompts or a [b, s] tensor, not {type(prompts).__name__}"
        raise OptionTypeError("prompts", problem)


def _unpad(tokens: Tensor, mask: Any) -> list[Tensor]:
    if isinstance(mask, np.ndarray):
        mask = torch.tensor(mask)
    if not isinstance(mask, Tensor):
        raise OptionTypeError("attention_mask", f"must be a tensor, not {type(mask).__name__}")
    if mask.shape != tokens.shape:
        problem = f"is {list(mask.shape)}, and the prompts are {list(tokens.shape)}"
        raise OptionError("attention_mask", problem)
    if ((mask != 0) & (mask != 1)).any():
        raise OptionError("attention_mask", "must hold only 0 and 1, or booleans")
    mask = mask.cpu().bool()
    runs_of_real_tokens = mask[:, :1].sum(1) + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    if with_holes := torch.nonzero(runs_of_real_tokens > 1).flatten().tolist():
        problem = "has a hole in its attention_mask: padding between real tokens"
        raise PromptError(with_holes[0], problem)
    return [row[is_real] for row, is_real in zip(tokens, mask, strict=True)]
