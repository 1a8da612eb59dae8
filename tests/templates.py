"""The real chat templates that come with TRL, each on a tokenizer of one token a byte."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPECIAL = re.compile(
    rf'<\|[\w"]+\|?>|<\w+\|>|<{_BAR}[^{_BAR}<>]+{_BAR}>|<(?:start|end)_of_\w+>|\[/?[A-Z][A-Z_]+\]'
)
# As in Qwen's tokenizer, these have a token each, which is not special.
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|assistant)>")
_ENDS = ("<|return|>", "<|im_end|>", "<|eot_id|>", f"<{_BAR}end\u2581of\u2581sentence{_BAR}>")


@cache
def tokenizer_for(name):
    """It is shared, so copy it before you change it."""
    tokenizer, template = tiny.byte_tokenizer(), (FOLDER / f"{name}.jinja").read_text("utf-8")
    tokenizer.chat_template, tokenizer.name_or_path = template, name
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_ADDED.findall(template))))
    if name.startswith("gptoss"):
        tokenizer.add_tokens(["<|constrain|>"], special_tokens=True)
    tokenizer.eos_token = next((end for end in _ENDS if end in template), "</s>")
    return tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def spelled(text):
    """In ordinary tokens, whatever tokens a tokenizer has for it."""
    return [token for character in text for token in encode(_bytes(), character)]


def scripted(tokenizer, *turns):
    """A logits processor under which each row writes these turns, each a text or ids."""
    turns = [encode(tokenizer, x) if isinstance(x, str) else x for x in turns]

    def force(rows, logits):
        for line, row in zip(logits, rows, strict=True):
            line[turns[row.turn_number][len(row.completion) - row.turn_start]] = 1e4
        return logits

    return force


_bytes = cache(tiny.byte_tokenizer)
