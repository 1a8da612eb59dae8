"""OpenAI's and Anthropic's own clients, against a scripted policy on Qwen3's template."""

import json

import anthropic
import openai
import pytest
import torch
from pydantic import BaseModel

import rollout
from tests import templates, tiny
from tests.server.serving import (
    ADD,
    ANSWER,
    CALL,
    PARAMETERS,
    QUESTION,
    THOUGHT,
    TOOLS,
    assert_exact,
    chat,
    claude,
    client,
    post,
    serving,
    turns_of,
)

REASONING = THOUGHT.split("\n")[1]
SYSTEM = "Be brief."


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def by_chat(episode, streams):
    messages = [{"role": "system", "content": SYSTEM}, *QUESTION]
    api = client(episode).chat.completions
    while True:
        fields = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0.1}
        if streams:
            with api.stream(**fields, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = api.create(**fields)
        message = reply.choices[0].message
        assert message.reasoning_content == REASONING
        assert reply.usage.completion_tokens_details.reasoning_tokens == len(REASONING)
        if reply.choices[0].finish_reason == "stop":
            return message.content, reply.usage.total_tokens
        (call,) = message.tool_calls
        total = sum(json.loads(call.function.arguments).values())
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": str(total)}]


def by_responses(episode, streams):
    items, api = list(QUESTION), client(episode).responses
    while True:
        tools = [{"type": "function", **ADD, "strict": True}]
        fields = {"model": "any", "instructions": SYSTEM, "input": items, "tools": tools}
        if streams:
            with api.stream(**fields) as stream:
                deltas = [x.delta for x in stream if x.type == "response.output_text.delta"]
                reply = stream.get_final_response()
            assert "".join(deltas) == reply.output_text
        else:
            reply = api.create(**fields)
            type(reply).model_validate(reply.to_dict())
        thinking, last = reply.output
        assert thinking.content[0].text == REASONING
        if last.type == "message":
            return reply.output_text, reply.usage.total_tokens
        total = str(sum(json.loads(last.arguments).values()))
        items += [x.to_dict() for x in reply.output]
        items.append({"type": "function_call_output", "call_id": last.call_id, "output": total})


def by_messages(episode, streams):
    messages, api = list(QUESTION), claude(episode).messages
    while True:
        tools = [{"name": "add", "description": "Adds.", "input_schema": PARAMETERS}]
        fields = {"model": "any", "system": SYSTEM, "messages": messages, "tools": tools}
        if streams:
            with api.stream(**fields, max_tokens=10**6) as stream:
                reply = stream.get_final_message()
        else:
            reply = api.create(**fields, max_tokens=1000)
            type(reply).model_validate(reply.to_dict())
        thinking, last = reply.content
        assert thinking.thinking == REASONING
        if reply.stop_reason == "end_turn":
            return last.text, reply.usage.input_tokens + reply.usage.output_tokens
        result = {
            "type": "tool_result",
            "tool_use_id": last.id,
            "content": str(sum(last.input.values())),
        }
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("play", [by_chat, by_responses, by_messages])
def test_a_client_finishes_a_task_with_a_tool_in_one_row(server, play, streams):
    episode = server.episode()
    text, tokens = play(episode, streams)
    out = server.take([episode])
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    said = {"role": "assistant", "content": "", "reasoning_content": REASONING}
    whole = [{"role": "system", "content": SYSTEM}, *QUESTION, said | {"tool_calls": [call]}]
    whole += [{"role": "tool", "content": "5"}, said | {"content": ANSWER}]
    expected = server.tokenizer.apply_chat_template(whole, tools=TOOLS, return_dict=False)[:-1]
    assert (text, tokens) == (ANSWER, len(expected))
    assert out.tokens.tolist() == [expected]
    written = [server.tokenizer.decode(ids) for _, ids in turns_of(out)]
    assert written == [f"{THOUGHT}{x}<|im_end|>" for x in (CALL, ANSWER)]
    assert_exact(server.model, out)


def test_a_long_answer_streams_in_pieces_before_it_ends():
    with serving(turn_after=lambda _: "word " * 700, max_new_tokens=3000) as server:
        api = client(server.episode()).chat.completions
        with api.create(model="policy", messages=QUESTION, stream=True) as stream:
            next(x for x in stream if x.choices[0].delta.content)
            assert server.take([]).stats.generated < 3000


@pytest.mark.parametrize(
    "turn",
    [
        " a" * 60 + CALL,
        "a " * 60 + "<tool_call>{oops" + "!" * 60,
        "é" * 70,
        CALL.replace("2", '"\\ud83d"'),
    ],
)
def test_a_stream_adds_up_to_the_answer(turn):
    with serving(turn_after=lambda _: turn + "<|im_end|>") as server:
        episode = server.episode()
        whole = chat(episode, tools=TOOLS).choices[0].message
        api = client(episode).chat.completions
        chunks = api.create(model="policy", messages=QUESTION, tools=TOOLS, stream=True)
        assert "".join(x.choices[0].delta.content or "" for x in chunks) == whole.content
        assert whole.content == turn.removesuffix(CALL).strip()


def test_the_random_numbers_follow_the_seed_the_prompt_and_its_count_in_any_protocol():
    with serving(turn_after=None, max_new_tokens=8, stop_tokens=[]) as server:
        first, second, third = server.episode(1), server.episode(1), server.episode(2)
        for episode in (first, first, third):
            chat(episode, seed=7, temperature=0)
        chat(second, [{"role": "user", "content": "Another prompt"}])
        claude(second).messages.create(model="x", max_tokens=99, messages=QUESTION)
        client(second).responses.create(model="x", input=QUESTION[0]["content"])
        out = server.take([first, second, third])
    assert out.episode_index.tolist() == [0, 0, 1, 1, 1, 2]
    assert out.completions[:2] == out.completions[3:5]
    assert len(set(map(tuple, out.completions))) == 4


def test_n_max_tokens_and_stop(server):
    episode = server.episode()
    cut = chat(episode, n=2, max_completion_tokens=12, tools=TOOLS)
    assert [(x.index, x.finish_reason) for x in cut.choices] == [(0, "length"), (1, "length")]
    assert cut.usage.completion_tokens == 24
    stopped = chat(episode, stop=['"add"']).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ('<tool_call>\n{"name":', "stop")
    reply = claude(episode).messages.create(
        model="x", max_tokens=99, messages=QUESTION, stop_sequences=["two"]
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "two")
    assert (
        client(episode).responses.create(model="x", input="Hi", max_output_tokens=3).status
        == "incomplete"
    )
    assert server.take([episode]).finish_reasons == ["length", "length", "stop", "stop", "length"]


def test_without_parallel_calls_the_client_gets_the_first_and_all_that_was_sampled_is_kept():
    turn = f"{CALL}\n{CALL.replace('2', '1')}<|im_end|>"
    with serving(turn_after=lambda _: turn) as server:
        for is_parallel, firsts in ((True, [2, 1]), (False, [2])):
            reply = chat(episode := server.episode(), tools=TOOLS, parallel_tool_calls=is_parallel)
            calls = reply.choices[0].message.tool_calls
            assert [json.loads(x.function.arguments)["a"] for x in calls] == firsts
            assert server.tokenizer.decode(server.take([episode]).completions[0]) == turn


def test_a_call_is_text_without_tools_or_with_the_choice_none(server):
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        message = chat(server.episode(), **fields).choices[0].message
        assert (message.content, message.tool_calls) == (CALL, None)


def test_thinking_can_be_turned_off_and_anthropics_last_message_is_continued(server):
    episode = server.episode()
    chat(episode, reasoning_effort="none")
    started = [*QUESTION, {"role": "assistant", "content": "It is"}]
    claude(episode).messages.create(model="x", max_tokens=2, messages=started)
    chat(episode, started, max_tokens=2)
    prompts = [server.tokenizer.decode(ids) for ids, _ in turns_of(server.take([episode]))]
    ends = [
        "assistant\n<think>\n\n</think>\n\n",
        "It is",
        "It is<|im_end|>\n<|im_start|>assistant\n",
    ]
    assert all(map(str.endswith, prompts, ends))


class Sum(BaseModel):
    is_even: bool


def ends_thinking(tokenizer):
    """A random policy would think for ever."""
    marks = [
        x for name, x in tokenizer.get_added_vocab().items() if name in ("</think>", "<|end|>")
    ]
    return [
        lambda rows, logits: logits.index_add(
            1, torch.tensor(marks).long(), torch.full((len(rows), len(marks)), 6.0)
        )
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1", "gptoss", "qwen3_thinking_2507"])
def test_a_random_policy_can_be_made_to_call_a_tool_or_to_follow_a_schema(name):
    processors = ends_thinking(templates.tokenizer_for(name))
    with serving(name, None, logits_processors=processors, keep_sampling_mask=True) as server:
        episode, other = server.episode(0), {"type": "function", "function": ADD | {"name": "sub"}}
        named = {"type": "function", "function": {"name": "sub"}}
        for choice, names in (("required", {"add", "sub"}), (named, {"sub"})):
            reply = chat(
                episode, tools=[*TOOLS, other], tool_choice=choice, n=6, parallel_tool_calls=False
            )
            for (call,) in (x.message.tool_calls for x in reply.choices):
                assert call.function.name in names
                assert json.loads(call.function.arguments) in ({"a": 1, "b": 3}, {"a": 2, "b": 3})
        own = client(episode)
        first = own.chat.completions.parse(model="x", messages=QUESTION, response_format=Sum)
        assert isinstance(first.choices[0].message.parsed, Sum)
        history = [
            *QUESTION,
            {"role": "assistant", "content": first.choices[0].message.content},
            *QUESTION,
        ]
        chat(episode, history, max_tokens=3)
        assert isinstance(
            own.responses.parse(model="x", input="Hi", text_format=Sum).output_parsed, Sum
        )
        reply = claude(episode).messages.parse(
            model="x", max_tokens=400, messages=QUESTION, output_format=Sum
        )
        assert isinstance(reply.parsed_output, Sum)
        out = server.take([episode])
    is_forced = out.response_mask & (out.sampling_logprobs == 0)
    assert is_forced.sum() > 200
    assert not rollout.score(server.model, out, replay=True)[is_forced].any()


def test_the_replay_of_a_joined_row_has_each_calls_own_sets():
    with serving("qwen2_5", None, keep_sampling_mask=True, max_new_tokens=30) as server:
        episode = server.episode(0)
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": PARAMETERS}}
        messages = list(QUESTION)
        for fields in ({"response_format": form}, {"response_format": form}, {}):
            messages += [chat(episode, messages, **fields).choices[0].message, *QUESTION]
        out = server.take([episode])
    assert len(out) == 1
    assert (out.sampling_logprobs - out.logprobs).max() > 1
    torch.testing.assert_close(
        rollout.score(server.model, out, replay=True), out.sampling_logprobs, atol=2e-4, rtol=0
    )


def test_both_clients_list_the_model(server):
    episode = server.episode()
    assert [x.id for x in client(episode).models.list()] == ["policy"]
    assert claude(episode).models.retrieve("policy").display_name == "policy"
    on_openais_url = anthropic.Anthropic(base_url=episode.base_url, api_key=episode.api_key)
    assert (
        on_openais_url.messages.create(model="x", max_tokens=1, messages=QUESTION).stop_reason
        == "max_tokens"
    )


IMAGE = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("chat/completions", {"logit_bias": {"1": 5}}, "logit_bias"),
        ("chat/completions", {"frequency_penalty": 0.5}, "frequency_penalty"),
        ("chat/completions", {"logprobs": True}, "logprobs"),
        ("chat/completions", {"best_of": 2}, "best_of"),
        ("chat/completions", {"n": 0}, "n"),
        ("chat/completions", {"max_tokens": "9"}, "max_tokens"),
        ("chat/completions", {"stop": [""]}, "stop"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "bot"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": "\ud83d"}]}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages[0].content[0]",
        ),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "tools[0].type"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        (
            "chat/completions",
            {"chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs.chat_template",
        ),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        (
            "messages",
            {
                "messages": [*QUESTION, {"role": "assistant", "content": "{"}],
                "output_config": {"format": {"schema": {}}},
            },
            "messages",
        ),
        ("messages", {"container": "c"}, "container"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_refused_by_name(server, path, fields, name):
    episode = server.episode()
    reply = post(episode, path, {"input" if path == "responses" else "messages": QUESTION} | fields)
    body = reply.json()
    assert (reply.status_code, body["error"]["type"]) == (400, "invalid_request_error")
    assert body["error"]["message"].startswith(f"{name} ")
    assert body.get("type") == "error" if path == "messages" else body["error"]["param"] == name
    assert not server.take([episode])


def test_fields_that_change_nothing_are_accepted(server):
    neutral = {
        "frequency_penalty": 0,
        "logprobs": False,
        "user": "u",
        "store": False,
        "audio": None,
    }
    assert chat(server.episode(), max_tokens=1, extra_body=neutral).usage.completion_tokens == 1


def test_a_schema_or_tools_that_cannot_work_are_refused():
    with serving("smollm2", None) as server:
        with pytest.raises(openai.BadRequestError, match="tools needs a chat template"):
            chat(server.episode(), tools=TOOLS)
        form = {"type": "json_schema", "json_schema": {"schema": {"$ref": "file:///schema.json"}}}
        with pytest.raises(openai.BadRequestError, match="the schema of the response"):
            chat(server.episode(), response_format=form)


@pytest.mark.parametrize("length", [300, 10**6])
def test_a_prompt_that_is_too_long_has_the_error_that_clients_know(length):
    model = tiny.llama(vocab=len(templates.tokenizer_for("qwen3")))
    with serving(model=model) as server:
        episode, messages = server.episode(), [{"role": "user", "content": "a" * length}]
        with pytest.raises(openai.BadRequestError) as error:
            chat(episode, messages)
        assert error.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            claude(episode).messages.create(model="x", max_tokens=9, messages=messages)
        assert chat(episode).usage.total_tokens == tiny.CONTEXT
