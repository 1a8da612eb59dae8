"""What a config's key ``tokenizer`` builds."""

from contextlib import suppress
from typing import Any

from rollout import hub
from rollout.config import components
from rollout.config.components import Node
from rollout.data.chats import with_template
from rollout.models.tokenizers import one_exchange, wrap_tokenizer


def build_tokenizer(node: Node, template: str | None, key: str = "tokenizer") -> Any:
    """``rollout.hub.tokenizer`` gives a checkpoint's processor, if that changes no text's ids."""
    tokenizer = with_template(components.build(key, node), template)
    if components.resolve(key, node) is not hub.tokenizer:
        return tokenizer
    with components.blamed(key, node):
        processor = hub.processor_if_any(**components.arguments(node))
    if processor is None:
        return tokenizer
    processor, chat = with_template(processor, template), one_exchange("A")
    with suppress(Exception):  # a template raises whatever its author chose
        first, second = (wrap_tokenizer(x).encode_chat(chat) for x in (tokenizer, processor))
        if first == second and tokenizer.chat_template == processor.chat_template:
            return processor
    return tokenizer
