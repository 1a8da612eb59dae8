"""After a reply, the policy sees its turn as it wrote it."""

import pytest

from rollout.models.chat import ChatSettings, joined, with_arguments_as
from rollout.models.history import Chat, ChatEncoder
from rollout.models.tokenizers import wrap_tokenizer
from tests.templates import encode, tokenizer_for

QUESTION = {"role": "user", "content": "Which city?"}
RESULT = {"role": "tool", "name": "find", "content": "Oslo"}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]


def call(arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call><|im_end|>'


def after_a_result(name, messages, turn, **kwargs):
    """The text up to the end of ``turn``, and that of the next prompt."""
    tokenizer, settings = tokenizer_for(name), ChatSettings({"tools": TOOLS, **kwargs})
    encoder, ids = ChatEncoder(wrap_tokenizer(tokenizer)), encode(tokenizer, turn)
    prompt = encoder.tokenizer.encode_chat(messages, settings)
    parsed = encoder.parser.read(ids, prompt, TOOLS)
    chat = encoder.after_turn(Chat(messages), ids, parsed, [RESULT], settings)
    return tokenizer.decode(prompt + ids), tokenizer.decode(chat.prompt.ids)


def test_a_null_in_the_policys_own_call_stays():
    turn = call('{"city": null, "near": {"river": null}}')
    so_far, prompt = after_a_result("qwen2_5", [QUESTION], turn)
    assert prompt.startswith(so_far)


@pytest.mark.parametrize("arguments", ['{"city": null}', {"city": None}])
def test_so_does_one_in_a_call_that_an_agent_sends_back(arguments):
    calls = [{"type": "function", "function": {"name": "find", "arguments": arguments}}]
    message = with_arguments_as(dict, {"role": "assistant", "content": "", "tool_calls": calls})
    text = wrap_tokenizer(tokenizer_for("qwen2_5")).chat_text([QUESTION, message, RESULT])
    assert call('{"city": null}') in text


@pytest.mark.parametrize(
    ("name", "start", "rest"),
    [
        ("qwen2_5", "Let me", " look.\n"),
        ("qwen3", "Let me", " look.\n"),
        ("qwen3", "<think>\nLet me", " look.\n</think>\n\n"),
    ],
)
def test_a_turn_that_continues_the_prompts_answer_stays_whole(name, start, rest):
    messages = [QUESTION, {"role": "assistant", "content": start}]
    _, prompt = after_a_result(name, messages, rest + call())
    assert f"<|im_start|>assistant\n{start}{rest}{call()}" in prompt


def test_an_answer_that_the_prompt_closes_stays_a_message_of_its_own():
    messages = [QUESTION, {"role": "assistant", "content": "Let me look."}]
    so_far, prompt = after_a_result("qwen2_5", messages, call(), add_generation_prompt=True)
    assert prompt.startswith(so_far)


def test_an_answer_that_is_joined_to_its_start_keeps_its_calls():
    start = {"role": "assistant", "content": "Let me"}
    rest = {"role": "assistant", "content": " look.", "tool_calls": [{"name": "find"}]}
    whole = rest | {"content": "Let me look."}
    assert joined([QUESTION, start], [rest, RESULT]) == [QUESTION, whole, RESULT]
