"""Chats, and tokenizers with real templates."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import tiny

CONTROL_TOKEN = re.compile(r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_turn>")


VOCAB = 320


HI = {"role": "user", "content": "Hi"}


PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}}


TOOL = {
    "type": "function",
    "function": {"name": "double", "description": "Doubles.", "parameters": PARAMETERS},
}


@cache
def with_template(name):
    """One token per byte, and one for each of the template's control tokens."""
    if (trl := find_spec("trl")) is None:
        pytest.skip("the templates come with TRL")
    tokenizer = tiny.byte_tokenizer()
    path = Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(tokenizer.chat_template))), True)
    return tokenizer


def theirs(tokenizer, chat, **arguments):
    arguments = {"add_generation_prompt": "continue_final_message" not in arguments} | arguments
    return tokenizer.apply_chat_template(chat, return_dict=False, **arguments)
