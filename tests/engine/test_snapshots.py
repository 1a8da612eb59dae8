"""A row leaves a session as a snapshot, and goes on from it in another."""

import pickle
from dataclasses import replace

import pytest
import torch

import rollout
from rollout.engine.options import Options
from tests import oracle, templates, tiny
from tests.engine.calls import add, call, qwen_turn, tokenizer_for

PROMPTS = tiny.prompts(9, 2, 5)
OPTIONS = {"max_new_tokens": 12, "n": 2, "seed": 3, "top_logprobs": 2, "stop_tokens": range(8)}


def run(engine, options, steps=None, resume=()):
    session = engine.session()
    with session:
        ids = session.submit(session.checker.check(PROMPTS, Options(**options)), resume)
        while session.unfinished and steps != 0:
            session.advance()
            steps = steps and steps - 1
    return session, ids


@pytest.mark.parametrize("more", [{}, {"guidance_scale": 1.5, "repetition_penalty": 1.3}])
@pytest.mark.parametrize("sampled", [None, 0, 3])
def test_a_resumed_row_gets_the_tokens_of_an_unbroken_one(layout, sampled, more):
    model, options = tiny.llama(), OPTIONS | more
    engine = rollout.Engine(model, layout=layout)
    whole, (first, ids) = engine.generate(PROMPTS, **options), run(engine, options, steps=6)
    snapshots = pickle.loads(pickle.dumps([first.snapshot(each, sampled) for each in ids]))
    assert max(len(each.completion) for each in snapshots) == (6 if sampled is None else sampled)
    second, ids = run(engine, options, resume=snapshots)
    out = second.take(ids)
    assert (out.completions, out.finish_reasons) == (whole.completions, whole.finish_reasons)
    assert out.stats.generated == whole.lengths.sum() - sum(x.sampled_count for x in snapshots)
    assert torch.equal(out.top_tokens, whole.top_tokens)
    for row, completion in enumerate(out.completions):
        own = oracle.logprobs(model, PROMPTS[row // 2], completion)
        assert (out.logprobs[row, : len(own)] - own).abs().max() < oracle.TOLERANCE


def test_a_snapshot_does_not_follow_its_row():
    with rollout.Engine(tiny.llama()).session() as session:
        (row,) = session.add(PROMPTS[:1], max_new_tokens=5, stop_tokens=[])
        session.step()
        snapshot = session.snapshot(row)
        session.step()
        assert (len(snapshot.completion), len(snapshot.records)) == (1, 1)
        assert session.snapshot(row).completion[:1] == snapshot.completion
        assert session.sampled_count(row) == 2


def test_a_row_that_is_resumed_in_the_midst_of_thinking_runs_no_drafted_call():
    tokenizer, seen = tokenizer_for("qwen2_5"), []
    texts = ["<think>Hm<|im_end|>", qwen_turn(call("add", a=1, b=2))]
    turns = [tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def force(rows, logits):
        logits[0, turns[len(rows[0].replies)][len(rows[0].completion) - rows[0].turn_start]] = 1e4
        return logits

    def environment(turn):
        seen.append(turn.was_thinking)
        return None if turn.number else " go on "

    engine = rollout.Engine(tiny.llama(vocab=len(tokenizer), context=4096), tokenizer=tokenizer)
    chat, snapshots = [{"role": "user", "content": "?"}], []
    options = Options(
        max_new_tokens=200, logits_processors=[force], tools=[add], environment=environment
    )
    for most in (len(turns[0]) + 3, 200):
        with engine.session() as session:
            (row,) = session.submit(session.checker.check([chat], options), snapshots)
            while session.unfinished and session.sampled_count(row) < most:
                session.advance()
            snapshots = [session.snapshot(row)]
    assert (seen, snapshots[0].tool_calls, snapshots[0].finish_reason) == ([False, True], 0, "stop")


def test_a_sample_that_is_resumed_in_a_later_row_leaves_the_others_their_prompt():
    """The template shows no earlier answer, so each reply starts a row with another prompt."""
    model, tokenizer = tiny.llama(vocab=tiny.BYTE_VOCAB), tiny.byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content if m.role == 'user' }}</s>{% endfor %}"
    )
    engine, chat = rollout.Engine(model, tokenizer=tokenizer), [{"role": "user", "content": "?"}]
    options = Options(
        max_new_tokens=40,
        n=2,
        logits_processors=[templates.scripted(tokenizer, "ab</s>", "cd</s>")],
        environment=lambda turn: None if turn.number else {"role": "user", "content": "More"},
    )

    def submit(session, resume):
        return session.submit(replace(session.checker.check([chat], options), chats=[chat]), resume)

    with engine.session() as session:
        first, _ = submit(session, ())
        while not session.snapshot(first).earlier:
            session.advance()
        snapshots = [session.snapshot(first), None]
    with engine.session() as session:
        first, second = map(session.snapshot, submit(session, snapshots))
    assert tokenizer.decode(first.prompt) == "?</s></s>More</s>"
    assert tokenizer.decode(second.prompt) == "?</s>"
