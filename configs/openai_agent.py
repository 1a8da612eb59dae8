"""The agent of the config smollm2/grpo_openai. It knows nothing of rollout but a URL and a key."""

import json
import re
from typing import Any

import openai

FUNCTIONS = {"add": lambda a, b: int(a) + int(b), "multiply": lambda a, b: int(a) * int(b)}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS: Any = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": NUMBERS}}
    for name, text in (
        ("add", "The sum of two numbers."),
        ("multiply", "The product of two numbers."),
    )
]


def solve(episode: Any, prompt: str, answer: int) -> float:
    """Let the model use a tool, and return 1 if it then says the right number."""
    messages: Any = [{"role": "user", "content": prompt}]
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        for _ in range(2):
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            messages.append(message := reply.choices[0].message)
            for call in message.tool_calls or ():
                messages.append({"role": "tool", "tool_call_id": call.id, "content": run(call)})
            if not message.tool_calls:
                break
    return float(re.findall(r"\d+", message.content or "")[-1:] == [str(answer)])


def run(call: Any) -> str:
    try:
        return str(FUNCTIONS[call.function.name](**json.loads(call.function.arguments)))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        return f"Error: {error!r}"
