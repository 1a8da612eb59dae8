"""The grammar for a call that demands a tool or JSON.

The chat template writes such an answer, with and without thinking. Its text becomes the grammar,
with a rule in place of each thing that the policy is to choose.
"""

import json
import re

from rollout.engine.grammar import JSON_STYLE, Lark
from rollout.errors import OptionError
from rollout.models.chat import ChatSettings, call_message
from rollout.models.parsing import TurnParser
from rollout.models.tokenizers import any_of
from rollout.server.call import Call, Json

_ARGUMENTS = {"text": "A7"}


def grammar_for(call: Call, parser: TurnParser, settings: ChatSettings) -> Lark | None:
    tools = [x["function"] for x in call.tools if call.tool_name in (None, x["function"]["name"])]
    is_forced, tools = call.tool_choice == "required", tools * (call.tool_choice != "none")
    if is_forced and not tools:
        raise OptionError("tool_choice", "requires a tool that tools does not have")
    if not is_forced and call.json_schema is None:
        return None
    answers = [(x["name"], x["parameters"]) for x in tools]
    if not is_forced:
        answers.append((None, call.json_schema))
    rules, marks = [], set[str]()
    for name, schema in answers:
        message = call_message("N7", _ARGUMENTS) if name else {"role": "assistant", "content": "A7"}
        for thought in ({}, {"reasoning_content": "R7", "thinking": "R7"}):
            text = parser.written(message | thought, settings) or "A7"
            rules.append(_rule(text, name, schema, parser.tokenizer.mark_ids, marks))
    # Thinking is any text up to the mark that closes it.
    closing = "|".join(re.escape(mark).replace("/", "\\/") for mark in sorted(marks)) or "\\x00"
    thinking = f"THOUGHT: /(?s:.*)/ & ~/(?s:.*)({closing})(?s:.*)/"
    return Lark(f"start: {' | '.join(dict.fromkeys(rules))}\n{thinking}")


def _rule(
    text: str, name: str | None, schema: Json, ids: dict[str, int], closings: set[str]
) -> str:
    """For answers such as ``text``. It adds the mark that ends any thinking to ``closings``."""
    marks, value = any_of(ids).pattern, json.dumps(_ARGUMENTS) if name else "A7"
    rules = {mark: f"<[{index}]>" for mark, index in ids.items() if mark in text}
    rules |= {"R7": "THOUGHT", value: f"%json {json.dumps({**schema, 'x-guidance': JSON_STYLE})}"}
    if value not in text:  # the arguments are no JSON, so only the name is forced
        if (start := re.match(f"(?s).*?N7(?:{marks}|.)", text)) is None:
            raise OptionError("tool_choice", "needs a chat template that writes tool calls")
        text, rules[value] = start[0] + value, "<[*]>*"
    if thought := re.search(rf"\s*R7\s*({marks})?", text):
        # With no mark to end it, there can be no thinking.
        text = text.replace(
            thought[0], f"R7{thought[1]}" if thought[1] else thought[0].replace("R7", "")
        )
        closings.update(filter(None, [thought[1]]))
    parts = filter(None, re.split(f"({any_of(rules).pattern})", text))
    return " ".join(rules.get(x) or json.dumps(x.replace("N7", name or "")) for x in parts)
