"""A tool, and turns that call it."""

import json
from importlib.util import find_spec
from pathlib import Path

from tests import tiny

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


QWEN = "<|im_end|> <|im_start|> <tool_call> </tool_call> <tool_response> </tool_response>"


LLAMA = "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>"


# The first of each is the end token. All are special, so the decoded text lacks them.
MARKERS = {
    "qwen2_5": QWEN,
    "qwen3_instruct_2507": QWEN,
    "qwen3_coder": QWEN,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "gptoss": "<|return|> <|start|> <|end|> <|message|> <|channel|> <|call|> <|constrain|>",
}


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def tokenizer_for(template):
    tokenizer, markers = tiny.byte_tokenizer(), MARKERS[template].split()
    tokenizer.add_special_tokens({"eos_token": markers[0], "extra_special_tokens": markers[1:]})
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


def call(name, /, **arguments):
    function = {"name": name, "arguments": arguments}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": function}],
    }


def qwen_turn(*calls):
    texts = [json.dumps(each["tool_calls"][0]["function"]) for each in calls]
    return "".join(f"<tool_call>{text}</tool_call>" for text in texts) + "<|im_end|>"
