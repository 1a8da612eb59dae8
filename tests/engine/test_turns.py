"""Environments inside the loop."""

import asyncio
import random
import threading
import time
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from tokenizers import decoders

import rollout
from rollout.engine.options import Options
from rollout.models.shadow import Shadow
from tests import marks, oracle, templates, tiny
from tests.engine.calls import call, qwen_turn
from tests.engine.cases import random_case
from tests.engine.replies import OFTEN, PATIENCE, reply_of

PROMPTS, STOP = tiny.prompts(9, 2, 5), 100


def scripted(model, environment, *completions, **options):
    """Row ``i`` samples ``completions[i]``, whose places for replies hold anything."""
    options = {"max_new_tokens": 12, "stop_tokens": [STOP], **options}
    return rollout.generate(
        model,
        PROMPTS[: len(completions)],
        environment=environment,
        logits_processors=[tiny.script(*completions)],
        **options,
    )


@torch.no_grad()
def turn_by_turn(model, prompt, index, most):
    """Greedy, on the oracle alone: the completion, its mask and its finish reason."""
    ids, mask, start, number = [], [], 0, 0
    while len(ids) < most:
        ids += oracle.greedy(model, prompt + ids, 1)
        mask.append(True)
        if ids[-1] in OFTEN:
            if (reply := reply_of(rollout.Turn(index, index, number, ids[start:], None))) is None:
                return ids, mask, "stop"
            if len(ids) + len(reply) >= most:
                break
            ids, mask, number = ids + reply, mask + [False] * len(reply), number + 1
            start = len(ids)
    return ids, mask, "length"


@pytest.mark.parametrize("budget", [None, 50, 100])
def test_conversations_are_those_of_a_loop_over_the_oracle(model, layout, budget):
    prompts = tiny.prompts(9, 2, 5, 1, 7, 4, 11, 3)
    out = rollout.generate(
        model,
        prompts,
        layout=layout,
        max_cache_tokens=budget,
        max_new_tokens=40,
        temperature=0,
        stop_tokens=OFTEN,
        environment=reply_of,
        return_logits=True,
    )
    oracle.assert_matches(model, prompts, out)
    for index, prompt in enumerate(prompts):
        ids, mask, reason = turn_by_turn(model, prompt, index, 40)
        assert (out.completions[index], out.finish_reasons[index]) == (ids, reason)
        assert out.response_mask[index].tolist() == mask + [False] * (out.lengths.max() - len(ids))
        assert out.responses[index, : out.lengths[index]].tolist() == ids
    replies = int(out.lengths.sum() - out.response_mask.sum())
    assert replies > 20
    assert out.stats.generated == out.response_mask.sum()
    assert out.stats.prefilled + out.stats.reused == sum(map(len, prompts)) + replies
    assert torch.equal(out.logits.any(-1), out.response_mask)
    assert torch.equal(out.logits.argmax(-1)[out.response_mask], out.responses[out.response_mask])
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", marks.seeds(20, 60))
def test_neither_delays_nor_any_mode_change_a_conversation(seed, tokenizer, small_prefill):
    rng = random.Random(seed)
    model, prompts, options, engine = random_case(rng, tokenizer)
    options |= {"stop_tokens": [64, *range(60)], "max_turns": rng.choice([None, 3])}

    def slow(turn):
        time.sleep(random.Random(turn.index + seed).choice([0, 0, 0.003, 0.02]))
        return reply_of(turn, seed)

    plain = {"tokenizer": tokenizer, "layout": "packed", "max_batch_size": 1}
    expected = rollout.generate(
        model, prompts, **plain, **options, environment=lambda turn: reply_of(turn, seed)
    )
    small_prefill(rng.choice([3, 512]))
    out = rollout.generate(model, prompts, **engine, **options, environment=slow)
    oracle.assert_matches(model, prompts, out)
    assert (out.completions, out.texts) == (expected.completions, expected.texts)
    assert out.finish_reasons == expected.finish_reasons

    events = defaultdict(list)
    for event in rollout.Engine(model, **engine).stream(prompts, **options, environment=slow):
        events[event.index].append(event)
    for row, own in events.items():
        assert [x.token for x in own] == out.responses[row][out.response_mask[row]].tolist()
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [out.finish_reasons[row]]
        assert "".join(x.text for x in own) == out.texts[row]


def test_nothing_is_computed_twice(llama, monkeypatch):
    fed, real = [], Shadow.logits
    monkeypatch.setattr(
        Shadow, "logits", lambda *x, **k: fed.append(x[1].positions) or real(*x, **k)
    )
    out = scripted(llama, lambda turn: [7, 8, 9], [1, STOP, 0, 0, 0, STOP, 0, 0, 0, 2, 3, 4])
    assert out.completions == [[1, STOP, 7, 8, 9, STOP, 7, 8, 9, 2, 3, 4]]
    assert torch.cat(fed).tolist() == list(range(len(PROMPTS[0]) + 11))


@pytest.mark.parametrize(
    ("reply", "options", "expected", "reason"),
    [
        (None, {}, [1, STOP], "stop"),
        (None, {"max_new_tokens": 2}, [1, STOP], "stop"),
        (None, {"max_turns": 1}, [1, STOP], "stop"),
        ([5], {"max_turns": 1}, [1, STOP], "length"),
        ([5], {"max_turns": 2}, [1, STOP, 5, STOP], "length"),
        ([5], {"max_new_tokens": 3}, [1, STOP], "length"),
        (torch.tensor([5]), {"max_new_tokens": 4}, [1, STOP, 5, STOP], "length"),
        ([], {"max_turns": 2}, [1, STOP, 2, STOP], "length"),
    ],
)
def test_how_a_row_ends(llama, layout, reply, options, expected, reason):
    out = scripted(llama, lambda turn: reply, [1, STOP, 2, STOP], layout=layout, **options)
    assert (out.completions, out.finish_reasons, out.errors) == ([expected], [reason], [None])


def test_a_turn_holds_its_own_text_and_stop_strings_match_in_it_alone(tokenizer):
    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def environment(turn):
        turns.append(turn)
        return [" é]]x]", [{"role": "user", "content": "u"}], None][turn.number]

    turns, model = [], tiny.llama(vocab=tiny.BYTE_VOCAB)
    whole = "ab]] é]]x]]c</s>user: u</s>assistant: d]]"
    options = {"tokenizer": tokenizer, "stop_strings": ["]]"], "stop_tokens": None}
    out = scripted(model, environment, ids(whole), **options, max_new_tokens=60)
    assert turns == [
        rollout.Turn(0, 0, 0, ids("ab]]"), "ab"),
        rollout.Turn(0, 0, 1, ids("]c</s>"), "]c"),
        rollout.Turn(0, 0, 2, ids("d]]"), "d"),
    ]
    assert out.completions == [ids(whole)]
    assert out.texts == ["ab]] é]]x]]cuser: uassistant: d"]


@pytest.mark.parametrize("is_async", [False, True])
def test_other_rows_decode_and_are_answered_while_one_waits(llama, layout, is_async):
    others_done = threading.Event()

    def environment(turn):
        if turn.index == 1 and turn.number == 2:
            others_done.set()
        assert turn.index == 1 or others_done.wait(PATIENCE)
        return [5] if turn.number < 2 else None

    async def coroutine(turn):
        return await asyncio.to_thread(environment, turn)

    script = [STOP, 0, 1, STOP, 0, 2, STOP]
    out = scripted(llama, coroutine if is_async else environment, script, script, layout=layout)
    assert out.finish_reasons == ["stop", "stop"]
    assert out.completions == [[STOP, 5, 1, STOP, 5, 2, STOP]] * 2


def test_a_stream_holds_a_turns_last_event_until_the_answer(llama):
    answer = threading.Event()
    stream = rollout.Engine(llama).stream(
        PROMPTS[:2],
        max_new_tokens=6,
        stop_tokens=[STOP],
        logits_processors=[tiny.script([1, STOP], [2] * 6)],
        environment=lambda turn: None if answer.wait(PATIENCE) else [0],
    )
    assert [(x.index, x.token) for _, x in zip(range(7), stream, strict=False)] == [
        (0, 1),
        *[(1, 2)] * 6,
    ]
    answer.set()
    assert [(x.token, x.finish_reason) for x in stream] == [(STOP, "stop")]


def fail(error):
    raise error


async def fail_later(error):
    raise error


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda: fail(KeyError("tool")), "KeyError: 'tool'"),
        (lambda: fail(SystemExit(3)), "SystemExit: 3"),
        (lambda: fail_later(SystemExit(3)), "SystemExit(3)"),
        (lambda: fail_later(OSError("down")), "OSError: down"),
        (lambda: [tiny.VOCAB], "the reply holds the id 101, outside"),
        (lambda: "text", "the reply is text, which needs tokenizer="),
        (lambda: 42, "the reply must be a string, a list of token ids or a list of messages"),
    ],
)
def test_a_failure_ends_its_own_row_alone(llama, layout, trouble, message):
    script = [1, STOP, 0, 2, STOP]

    def environment(turn):
        return trouble() if turn.index == 1 else [[5], None][turn.number]

    out = scripted(llama, environment, script, script, script, layout=layout)
    oracle.assert_matches(llama, PROMPTS, out)
    assert out.finish_reasons == ["stop", "error", "stop"]
    assert out.lengths.tolist() == [5, 2, 5]
    assert message in out.errors[1]
    assert rollout.Rollouts.cat([out[[0]], out[[2, 1]]]).errors == [None, None, out.errors[1]]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reply_that_never_comes_times_out(llama, is_async):
    released = threading.Event()

    async def never(turn):
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            released.set()

    environment = never if is_async else lambda turn: released.wait(PATIENCE) and [5]
    out = scripted(llama, environment, [STOP], [1] * 12, environment_timeout=0.2)
    assert out.finish_reasons == ["error", "length"]
    assert out.errors == ["no reply within environment_timeout (0.2 s)", None]
    assert released.wait(PATIENCE / 2 * is_async) == is_async, "a coroutine is cancelled"
    released.set()


def test_dropping_a_stream_cancels_its_coroutines(llama):
    started, cancelled = threading.Event(), threading.Event()

    async def never(turn):
        started.set()
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            cancelled.set()

    options = {"stop_tokens": [STOP], "logits_processors": [tiny.script([STOP], [1] * 9)]}
    stream = rollout.Engine(llama).stream(
        PROMPTS[:2], max_new_tokens=9, environment=never, **options
    )
    next(stream)
    assert started.wait(PATIENCE)
    del stream
    assert cancelled.wait(PATIENCE / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": "calculator"}, "environment must be a callable"),
        ({"max_turns": 0}, "max_turns must be at least 1"),
        ({"environment_timeout": 0}, "environment_timeout must be above 0"),
        ({"environment": reply_of}, "environment needs stop_tokens or stop_strings"),
    ],
)
def test_bad_arguments_are_refused_by_name(llama, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rollout.Engine(llama).stream(PROMPTS, max_new_tokens=3, **options)


PLAIN = (
    "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}bot:"
)


@pytest.mark.parametrize("stop", [".", "\n", "\n\n", "\n\nuser:"])
def test_the_part_of_the_framing_that_the_policy_wrote_is_not_repeated(stop):
    tokenizer, model = tiny.byte_tokenizer(), tiny.llama(vocab=tiny.BYTE_VOCAB)
    tokenizer.chat_template = PLAIN
    written = tokenizer.encode("hi" + stop, add_special_tokens=False)
    out = scripted(
        model,
        lambda turn: [{"role": ["user", "tool"][turn.index], "content": "more"}],
        written,
        written,
        tokenizer=tokenizer,
        stop_strings=[stop],
        stop_tokens=[],
        max_new_tokens=24,
    )
    assert out.texts[0].startswith(f"hi{stop * (stop == '.')}\n\nuser: more\n\nbot:")
    assert "the chat template leaves out the role 'tool'" in out.errors[1]


def test_another_end_of_turn_closes_it_too():
    tokenizer, model = tiny.byte_tokenizer(), tiny.llama(vocab=tiny.BYTE_VOCAB + 1)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|eom_id|>"]})
    options = {"tokenizer": tokenizer, "stop_tokens": [tiny.BYTE_VOCAB], "max_new_tokens": 30}
    out = scripted(model, lambda _: {"role": "tool", "content": "7"}, [tiny.BYTE_VOCAB], **options)
    assert tokenizer.decode(out.completions[0]).startswith("<|eom_id|>tool: 7</s>assistant: ")


def test_an_environment_may_use_the_tokenizer_meanwhile(monkeypatch):
    tokenizer, model = tiny.byte_tokenizer(), tiny.llama(vocab=tiny.BYTE_VOCAB)

    def environment(turn):
        # What another thread's call with truncation=True leaves in force for a moment.
        tokenizer.backend_tokenizer.enable_truncation(3)
        monkeypatch.setattr(tokenizer, "set_truncation_and_padding", lambda *_, **__: None)
        return "abcdefgh"

    out = scripted(model, environment, [STOP], tokenizer=tokenizer, max_new_tokens=10)
    assert out.response_mask.tolist() == [[True, *[False] * 8, True]]


def test_a_draft_that_ran_past_a_stop_string_goes_on_after_an_empty_reply(tokenizer):
    model, ids = (
        tiny.llama(vocab=tiny.BYTE_VOCAB),
        tokenizer.encode("a]b]cd", add_special_tokens=False),
    )
    options = {"tokenizer": tokenizer, "stop_strings": ["]"], "draft": model, "max_new_tokens": 9}
    out = scripted(model, lambda turn: [], ids, **options)
    assert out.completions[0][:6] == ids
    oracle.assert_matches(model, PROMPTS[:1], out)


def turns_seen(tokenizer, texts, reply, **options):
    """What the environment gets, if the policy writes these two turns."""
    seen = []
    rollout.generate(
        tiny.llama(vocab=len(tokenizer), context=4096),
        [[{"role": "user", "content": "?"}]],
        tokenizer=tokenizer,
        environment=lambda turn: seen.append(turn) or (None if turn.number else reply),
        logits_processors=[templates.scripted(tokenizer, *texts)],
        max_new_tokens=200,
        **options,
    )
    return seen


def test_thinking_that_goes_on_after_a_reply_is_no_content_and_has_no_calls():
    drafted = qwen_turn(call("add", a=1, b=2))
    texts, tools = ["<think>Hm<|im_end|>", drafted], [{"name": "add"}]
    _, turn = turns_seen(templates.tokenizer_for("qwen3"), texts, " go on ", tools=tools)
    thought = drafted.removesuffix("<|im_end|>")
    assert turn.message == {"role": "assistant", "content": "", "reasoning_content": thought}


def test_a_later_turns_message_is_cut_before_its_whole_stop_string():
    tokenizer = tiny.byte_tokenizer()  # as SentencePiece's, it drops a text's first space
    steps = [decoders.ByteLevel(), decoders.Strip(" ", left=1)]
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.chat_template = "{{ messages[0].content }}"
    seen = turns_seen(tokenizer, ["a</go>", " b</go>"], "=", stop_strings=["</go>"])
    assert [turn.message["content"].strip() for turn in seen] == ["a", "b"]


def test_a_row_goes_on_as_sampled_if_the_template_refuses_what_the_policy_wrote(caplog):
    tokenizer, chat = tiny.byte_tokenizer(), [{"role": "user", "content": "?"}]
    tokenizer.chat_template = (
        "{% for m in messages %}"
        "{{ raise_exception('No.') if m.content == 'bad' else m.content }}</s>{% endfor %}"
    )
    options = Options(
        max_new_tokens=40,
        logits_processors=[templates.scripted(tokenizer, "bad</s>", "good</s>")],
        environment=lambda turn: None if turn.number else {"role": "user", "content": "More"},
    )
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    with rollout.Engine(model, tokenizer=tokenizer).session() as session:
        session.submit(replace(session.checker.check([chat], options), chats=[chat]))
        while session.unfinished:
            session.advance()
        out = session.take()
    assert tokenizer.decode(out.completions[0]) == "bad</s>More</s>good</s>"
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
