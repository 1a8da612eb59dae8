"""A tiny policy behind a server, and the clients that call it."""

import json
import time
from contextlib import contextmanager

import anthropic
import httpx
import openai
import torch

import rollout
from tests import oracle, templates, tiny

PARAMETERS = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}, "b": {"enum": [3]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ADD = {"name": "add", "description": "Adds.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": ADD}]
QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
THOUGHT = "<think>\nI should add the two, with the tool that is there for it.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
ANSWER = "It is 5, as the tool has told me, and I see no reason to doubt it."


def adding(prompt):
    """Qwen3's turn after this prompt."""
    return THOUGHT + (ANSWER if "<tool_response>" in prompt else CALL) + "<|im_end|>"


def writing(tokenizer, turn_after):
    """A processor under which the policy writes ``turn_after(the prompt's text)``, and then any."""

    def force(rows, logits):
        for line, row in zip(logits, rows, strict=True):
            turn = turn_after(tokenizer.decode(row.prompt))
            turn = templates.encode(tokenizer, turn) if isinstance(turn, str) else turn
            if len(row.completion) < len(turn):
                line[turn[len(row.completion)]] += 1e4
        return logits

    return force


@contextmanager
def serving(template="qwen3", turn_after=adding, model=None, engine=None, **options):
    tokenizer = templates.tokenizer_for(template) if isinstance(template, str) else template
    model = model or tiny.llama(vocab=len(tokenizer), context=4096)
    if turn_after:
        options["logits_processors"] = [writing(tokenizer, turn_after)]
    engine = rollout.Engine(model, tokenizer=tokenizer, **engine or {})
    with engine.serve(**{"max_new_tokens": 400} | options) as server:
        server.model, server.tokenizer = model, tokenizer
        yield server


def client(episode, **options):
    return openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, **options)


def claude(episode):
    env = episode.env
    return anthropic.Anthropic(base_url=env["ANTHROPIC_BASE_URL"], api_key=env["ANTHROPIC_API_KEY"])


def chat(episode, messages=QUESTION, **fields):
    with client(episode) as own:
        return own.chat.completions.create(model="policy", messages=messages, **fields)


def post(episode, path, body, **headers):
    headers = {"authorization": f"Bearer {episode.api_key}"} | headers
    content = json.dumps(body) if isinstance(body, dict | list) else body
    return httpx.post(f"{episode.base_url}/{path}", content=content, headers=headers, timeout=60)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def turns_of(out):
    """Each run of sampled ids, after all the ids before it."""
    for row, mask in enumerate(out.response_mask.tolist()):
        ids = out.tokens[row][out.attention_mask[row]].tolist()
        first = len(ids) - len(out.completions[row])
        edges = [i for i, (a, b) in enumerate(zip([0, *mask], [*mask, 0], strict=True)) if a != b]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield ids[: first + start], ids[first + start : first + end]


@torch.no_grad()
def assert_exact(model, out):
    """The model's own forward on each turn's prompt gives its logprobs, and so does ``score``."""
    expected = torch.cat([oracle.logprobs(model, *turn) for turn in turns_of(out)])
    close = {"atol": oracle.TOLERANCE, "rtol": 0}
    torch.testing.assert_close(out.logprobs[out.response_mask], expected, **close)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, **close)
