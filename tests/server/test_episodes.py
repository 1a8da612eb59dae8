"""From calls to rows: episodes that grow, fork, compact, stream, retry and disconnect."""

import copy
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import openai
import pytest
import torch

import rollout
from rollout.server import http
from tests import marks, oracle, templates, tiny
from tests.models import every_type
from tests.server.serving import (
    CALL,
    QUESTION,
    THOUGHT,
    TOOLS,
    assert_exact,
    chat,
    client,
    serving,
    turns_of,
    wait_until,
)

ENDLESS = "Go on for ever."
# What the policy writes. At each ~ it chooses among a, b and the token ab.
TURNS = {
    "qwen2_5": ["~~~~<|im_end|>", f"~~\n{CALL}<|im_end|>"],
    "qwen3": ["<think>\n~~\n</think>\n\n~~~<|im_end|>", f"{THOUGHT}{CALL}<|im_end|>"],
    "qwen3_5_think": ["~~\n</think>\n\n~~~<|im_end|>"],
    "llama3_1": [
        "~~~~<|eot_id|>",
        " ~~ <|eot_id|>",
        '{"name": "add", "parameters": {"a": 1}}<|eot_id|>',
    ],
    "gptoss": [
        "<|channel|>final<|message|>~~~<|return|>",
        "<|channel|>analysis<|message|>~~<|end|><|start|>assistant to=functions.add<|channel|>"
        'commentary json<|message|>{"a": 1}<|call|>',
    ],
}


@cache
def tokenizer_for(name):
    """Encoding a text again joins each a and b that the policy wrote apart."""
    tokenizer = copy.deepcopy(templates.tokenizer_for(name))
    tokenizer.add_tokens(["ab"])
    return tokenizer


def choosing(tokenizer, turns):
    (free,), letters = (
        templates.encode(tokenizer, "~"),
        [templates.encode(tokenizer, x)[0] for x in ("a", "b", "ab")],
    )
    turns = [templates.encode(tokenizer, turn) for turn in turns]
    (endless,) = templates.encode(tokenizer, "z")

    def force(rows, logits):
        for line, row in zip(logits, rows, strict=True):
            turn = turns[sum(row.prompt) % len(turns)]
            if ENDLESS in tokenizer.decode(row.prompt[-80:]):
                line[endless] += 1e4
            else:
                token = turn[len(row.completion)]
                line[letters if token == free else token] = (
                    line[letters].tanh() + 1e4 if token == free else 1e4
                )
        return logits

    return force


def play(episode, seed):
    """Returns the messages and the usage of each answer that it has received."""
    rng, api, received = random.Random(seed), client(episode).chat.completions, []
    histories = [[{"role": "user", "content": f"Task {seed % 2}"}]]
    for _ in range(7):
        move = rng.choice(["grow"] * 4 + ["fork", "compact", "retry", "disconnect", "cut"])
        history = rng.choice(histories) if move == "fork" else histories[-1]
        if move == "compact":
            last_answer = [
                x for x in history if x["role"] == "assistant" and "tool_calls" not in x
            ][-1:]
            history = [
                {"role": "user", "content": "In short"},
                *last_answer,
                *QUESTION * len(last_answer),
            ]
        fields = {"model": "policy", "messages": history, "tools": TOOLS}
        if move == "disconnect":
            fields["messages"] = [{"role": "user", "content": ENDLESS}]
            if rng.random() < 0.5:
                with api.create(**fields, stream=True) as stream:
                    next(stream)
            else:
                with suppress(openai.APITimeoutError):
                    client(episode, max_retries=0, timeout=0.2).chat.completions.create(**fields)
            continue
        fields |= rng.choice([{"max_tokens": 3}, {"stop": "b"}]) if move == "cut" else {}
        if move == "retry":  # this answer is lost on its way
            api.create(**fields)
            fields["extra_headers"] = {"x-stainless-retry-count": "1"}
        if rng.random() < 0.5:
            with api.stream(**fields, stream_options={"include_usage": True}) as stream:
                try:
                    reply = stream.get_final_completion()
                except openai.LengthFinishReasonError as error:
                    reply = error.completion
        else:
            reply = api.create(**fields)
        received.append((history, reply.usage))
        message = reply.choices[0].message.model_dump(exclude_none=True)
        results = [
            {"role": "tool", "tool_call_id": x["id"], "content": "5"}
            for x in message.get("tool_calls", ())
        ]
        histories.append([*history, message, *(results or QUESTION)])
    return received


def as_shown(tokenizer, history):
    """The text that any server would show the policy."""
    history = copy.deepcopy(history)
    for message in history:
        message.setdefault("content", "")
        if "gptoss" in tokenizer.name_or_path and "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return tokenizer.apply_chat_template(
        history, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("seed", marks.seeds(2, 25))
def test_each_received_token_is_in_one_row_after_its_own_prompt(seed):
    name = list(TURNS)[seed % len(TURNS)]
    tokenizer, seeds = tokenizer_for(name), range(seed * 4, seed * 4 + 4)
    model = tiny.llama(vocab=len(tokenizer), context=2**15)
    options = {"logits_processors": [choosing(tokenizer, TURNS[name])], "max_new_tokens": 10_000}
    engine = {"max_cache_tokens": 12_500} if seed % 2 else {}
    with serving(tokenizer, None, model, engine, **options) as server:
        episodes = list(map(server.episode, seeds))
        with ThreadPoolExecutor(4) as pool:
            received = list(pool.map(play, episodes, seeds))
        out = server.take(episodes)
        play(alone := server.episode(seeds[0]), seeds[0])
        assert server.take([alone]).completions == out[out.episode_index == 0].completions
    for index, calls in enumerate(received):
        turns = turns_of(out[out.episode_index == index])
        found = Counter((tokenizer.decode(before), len(before), len(ids)) for before, ids in turns)
        assert found == Counter(
            (as_shown(tokenizer, history), usage.prompt_tokens, usage.completion_tokens)
            for history, usage in calls
        )
    assert_exact(model, out)


def spelling(tokenizer, turn):
    """The ids of a turn in which a and b stand apart."""
    return [x for part in turn.partition("b") for x in templates.encode(tokenizer, part)]


def test_a_turn_keeps_its_sampled_ids_in_its_row_and_after_compaction():
    tokenizer = tokenizer_for("qwen2_5")
    turn = spelling(tokenizer, "ab<|im_end|>")
    assert turn != templates.encode(tokenizer, "ab<|im_end|>")
    with serving(tokenizer, lambda _: turn) as server:
        episode, answer = server.episode(), {"role": "assistant", "content": "ab"}
        summary, other = [{"role": "user", "content": "In short"}], answer | {"content": "abab"}
        for messages in (
            QUESTION,
            [*QUESTION, answer, *QUESTION],
            [*summary, answer, *QUESTION, other, *QUESTION],
        ):
            chat(episode, messages)
        chat(episode, [*QUESTION, answer, *summary])  # a fork
        out = server.take([episode])
    assert out.response_mask.sum(1).tolist() == [6, 3, 3]
    apart = [sum(ids[i : i + 3] == turn for i in range(len(ids))) for ids in out.tokens.tolist()]
    assert apart == [2, 2, 2]
    assert (out.tokens[1] == templates.encode(tokenizer, "ab")[0]).sum() == 2


def test_thinking_that_the_template_drops_starts_a_new_row():
    with serving(turn_after=lambda _: THOUGHT + "Five.<|im_end|>") as server:
        episode = server.episode()
        chat(episode, [*QUESTION, chat(episode).choices[0].message, *QUESTION])
        out = server.take([episode])
    assert [THOUGHT in server.tokenizer.decode(before) for before, _ in turns_of(out)] == [
        False
    ] * 2
    assert out.episode_index.tolist() == out.prompt_index.tolist() == [0, 0]
    assert rollout.Rollouts.cat([out, out[:1]]).episode_index.tolist() == [0, 0, 1]


def converse(episode, turns=3):
    messages, usages = list(QUESTION), []
    for _ in range(turns):
        reply = chat(episode, messages)
        messages += [reply.choices[0].message, *QUESTION]
        usages.append(reply.usage)
    return usages


def short_turns(vocab_model, **options):
    tokenizer = tokenizer_for("qwen2_5")
    options["logits_processors"] = [choosing(tokenizer, ["~~~~~~<|im_end|>"])]
    return serving(tokenizer, None, vocab_model(len(tokenizer)), **options)


def with_vocabulary(model, size):
    model.resize_token_embeddings(size, mean_resizing=False)
    model.config.max_position_embeddings = 999
    return tiny.randomize(model)


MODELS = {
    "llama": lambda vocab: tiny.llama(vocab=vocab, context=999),
    "torchtune": lambda vocab: tiny.llama("torchtune", vocab=vocab, context=999),
    "hybrid": lambda vocab: with_vocabulary(every_type.build("qwen3_5_text"), vocab),
    "experts": lambda vocab: tiny.hf("mixtral", vocab_size=vocab, max_position_embeddings=999),
}


@pytest.mark.parametrize("kind", [*MODELS, "ahead", "draft"])
def test_no_history_is_computed_twice(kind, request):
    if kind == "ahead":
        request.getfixturevalue("run_ahead")
    options = {
        "keep_routing": kind == "experts",
        "engine": {"draft": "lookup"} if kind == "draft" else {},
    }
    with short_turns(MODELS.get(kind, MODELS["llama"]), **options) as server:
        episodes = [server.episode(seed) for seed in range(3)]
        with ThreadPoolExecutor(3) as pool:
            every = list(pool.map(converse, episodes))
        out = server.take(episodes)
        for usages in every:
            cached = [usage.prompt_tokens_details.cached_tokens for usage in usages[1:]]
            assert all(
                x >= usage.total_tokens - 1 for x, usage in zip(cached, usages, strict=False)
            )
        later = chat(server.episode(0)).usage.prompt_tokens_details.cached_tokens
    assert (len(out), out.stats.recomputed) == (3, 0)
    assert later == 0 or kind == "hybrid", "an episode that has ended leaves nothing in the cache"
    assert_exact(server.model, out)
    torch.testing.assert_close(
        rollout.score(server.model, out, replay=True), out.logprobs, atol=2e-4, rtol=0
    )


def test_in_the_padded_layout_a_history_is_computed_again():
    with short_turns(MODELS["llama"], engine={"layout": "padded"}) as server:
        converse(episode := server.episode())
        assert_exact(server.model, server.take([episode]))


def test_calls_wait_in_a_pause_of_any_length_and_go_on_under_the_new_weights(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.05)
    with short_turns(MODELS["llama"]) as server, ThreadPoolExecutor(1) as pool:
        episode, before = server.episode(), copy.deepcopy(server.model)
        history = [*QUESTION, chat(episode).choices[0].message, *QUESTION]
        impatient = client(episode, timeout=1, max_retries=0).chat.completions
        with server.paused():
            second = pool.submit(impatient.create, model="policy", messages=history)
            with pytest.raises(TimeoutError):
                second.result(1.5)
            tiny.randomize(server.model)
        assert second.result().usage.prompt_tokens_details.cached_tokens == 0
        out = server.take([episode])
    assert out.policy_version[out.response_mask].tolist() == [0] * 7 + [1] * 7
    expected = [
        oracle.logprobs(model, *turn)
        for model, turn in zip((before, server.model), turns_of(out), strict=True)
    ]
    torch.testing.assert_close(
        out.logprobs[out.response_mask], torch.cat(expected), atol=2e-4, rtol=0
    )


def test_a_clients_own_retry_after_a_timeout_is_trained_on_once():
    with short_turns(MODELS["llama"]) as server, ThreadPoolExecutor(1) as pool:
        episode, twin = server.episode(0), server.episode(0)
        api = client(episode, timeout=0.3, max_retries=9).chat.completions
        with server.paused():
            reply = pool.submit(api.with_raw_response.create, model="policy", messages=QUESTION)
            threading.Event().wait(0.5)
        assert reply.result().retries_taken > 0
        chat(twin)
        out = server.take([episode, twin])
    assert out.completions == [out.completions[0]] * 2


def test_taking_an_episode_ends_its_open_call_and_its_key():
    with (
        serving(turn_after=lambda _: "z" * 3000, max_new_tokens=3000) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        episode, other = server.episode(), server.episode()
        reply = pool.submit(chat, episode)
        wait_until(lambda: server.take([]).stats.generated)
        with pytest.raises(ValueError, match=r"episodes \(entry 1\) .* stands twice"):
            server.take([other, other])
        assert not server.take([episode])
        for call in (reply.result, lambda: chat(episode)):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert chat(other, max_tokens=2).usage.completion_tokens == 2
    assert len(server.take([other])) == 1


def test_max_turns_limits_the_calls():
    with short_turns(MODELS["llama"], max_turns=2) as server:
        with pytest.raises(openai.BadRequestError, match="2 calls") as error:
            converse(episode := server.episode())
        assert error.value.code == "context_length_exceeded"
        assert len(list(turns_of(server.take([episode])))) == 2


def test_weights_that_change_outside_a_pause_stop_the_server():
    def run():
        with short_turns(MODELS["llama"]) as server:
            chat(episode := server.episode())
            tiny.randomize(server.model)
            with pytest.raises(openai.InternalServerError, match="weights have changed"):
                chat(episode)

    with pytest.raises(
        RuntimeError, match=r"the server has stopped, after .* weights have changed"
    ):
        run()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n": 2}, "n is no option"), ({"seed": [1]}, "seed must be one"), ({}, "tokenizer must")],
)
def test_bad_options_are_refused(llama, options, message):
    engine = rollout.Engine(llama)
    with pytest.raises(ValueError, match=message), engine.serve(max_new_tokens=1, **options):
        pass
