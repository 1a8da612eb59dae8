"""What a transformers chat template wants its messages to look like, which is found by trying."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from rollout.models.chat import (
    ChatSettings,
    Message,
    call_message,
    has_image,
    plain_messages,
    text_part,
    with_arguments_as,
)


class MessageAdapter:
    def __init__(self, tokenizer: Any, control_token: re.Pattern[str], takes_images: bool) -> None:
        self._tokenizer, self._control_token = tokenizer, control_token
        # Some processors' templates render a content that is plain text as an empty turn.
        self._needs_parts = takes_images and not self._shows("A7", one_exchange("A7"))

    def __call__(self, messages: Sequence[Any]) -> list[Message]:
        """Plain copies of the messages, in the form that the template takes."""
        chat = plain_messages(messages)
        for message in chat:
            if has_image(message):
                message["content"] = list(self._with_names_whole(message["content"]))
            elif self._needs_parts and isinstance(message.get("content"), str):
                message["content"] = [text_part(message["content"])]
        if any("tool_calls" in message for message in chat):
            return [with_arguments_as(self._type_of_arguments, message) for message in chat]
        return chat

    def _with_names_whole(self, parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Join text parts that spell a control token between them, so that it is seen as text."""
        find = self._control_token.findall
        for is_text, group in groupby(parts, lambda part: "text" in part):
            run = list(group)
            texts = [part["text"].strip() for part in run] if is_text else []  # as templates may
            is_split = len(find("".join(texts))) > sum(len(find(text)) for text in texts)
            yield from [text_part("".join(part["text"] for part in run))] if is_split else run

    @cached_property
    def _type_of_arguments(self) -> type:
        """Most templates want a call's arguments as a dict. DeepSeek-V3's wants JSON text."""
        question, call = one_exchange("")[0], call_message("f", {"a": "A7"})
        for kind in (dict, str):
            if self._shows("A7", [question, with_arguments_as(kind, call)]):
                return kind
        return dict

    def _shows(self, text: str, chat: list[Message]) -> bool:
        with suppress(Exception):  # a template raises whatever its author chose
            return text in self._tokenizer.apply_chat_template(chat, tokenize=False)
        return False


def apply_template(tokenizer: Any, chat: Any, settings: ChatSettings, **output: Any) -> Any:
    continues = settings.continues(chat)
    ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
    return tokenizer.apply_chat_template(chat, **{**ending, **settings.template_kwargs, **output})


def one_exchange(answer: str) -> list[dict[str, str]]:
    """A stand-in chat. Encoding two with different answers shows how the template frames one."""
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
