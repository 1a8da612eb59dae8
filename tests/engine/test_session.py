"""Sessions: rows that join, leave and pause at any step."""

import asyncio
import copy
import gc
import random
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import pytest
import torch

import rollout
from tests import marks, oracle, tiny
from tests.engine.calls import add
from tests.engine.cases import count_tokens, family, few_letters
from tests.engine.replies import PATIENCE, reply_of
from tests.engine.weights import Allocations, load_new_parameters
from tests.models import every_type

PROMPTS = tiny.prompts(9, 2, 5)


def finish(session):
    events = []
    while session.unfinished:
        events += session.step()
    return events


def random_request(rng, stems):
    """Prompts that share prefixes with those of other requests, and settings of their own."""
    prompts = [
        rng.choice(stems)[: rng.randint(1, 14)] + [rng.randrange(9)] * rng.choice([0, 0, 2])
        for _ in range(rng.randint(1, 3))
    ]
    options = {
        "max_new_tokens": [rng.randint(1, 14) for _ in prompts],
        "n": rng.randint(1, 3),
        "temperature": rng.choice([0, 0.6, 1, 1.4]),
        "seed": rng.randrange(99),
        "stop_tokens": rng.choice([[], [64], list(range(40))]),
    }
    extras = {
        "top_k": 4,
        "top_p": 0.8,
        "min_p": 0.3,
        "min_new_tokens": 3,
        "stop_strings": ["ab", "ee"],
        "logits_processors": [few_letters],
        "guidance_scale": 1.5,
        "negative_prompts": prompts[::-1],
        "return_logits": True,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.2,
        "top_logprobs": 2,
    }
    options |= {name: value for name, value in extras.items() if rng.random() < 0.25}
    if options["stop_tokens"] and rng.random() < 0.4:
        options["environment"] = reply_of
    if options["stop_tokens"] and rng.random() < 0.25 and "guidance_scale" not in options:
        options |= {"tools": [add], "tool_parser": call_or_nothing, "max_tool_result_chars": 2}
        options["max_new_tokens"] = [44] * len(prompts)  # room for a reply in the chat template
    can_be_constrained = not options.keys() & {"min_new_tokens", "logits_processors"}
    if options["stop_tokens"] and can_be_constrained and rng.random() < 0.2:
        options["regex"] = "[u-z]{1,6}"
    return prompts, options


def call_or_nothing(text):
    return [{"name": "add", "arguments": {"a": len(text), "b": 1}}] if len(text) % 3 else []


@cache
def with_own_cache(model_type):
    """A hybrid model, or one for the general path."""
    return every_type.build(model_type, vocab_size=tiny.BYTE_VOCAB)


def forcing(index, prefix):
    """A processor that makes row ``index`` start with ``prefix``, and then leaves it alone."""

    def force(rows, logits):
        for line, row in zip(logits, rows, strict=True):
            if row.index == index and len(row.completion) < len(prefix):
                line[prefix[len(row.completion)]] = 1e4
        return logits

    return force


def assert_row_is_right(out, index, prompts, options, versions, tokenizer):
    """``out`` is row ``index`` of a request. ``versions`` has the model at each policy version."""
    (completion,), prompt = out.completions, prompts[index // options["n"]]
    assert out.tokens[0].tolist() == prompt + completion
    is_sampled, version_of = out.response_mask[0], out.policy_version[0]
    assert version_of[is_sampled].tolist() == sorted(version_of[is_sampled].tolist())
    for version in version_of[is_sampled].unique().tolist():
        model, own = versions[version], is_sampled & (version_of == version)
        with torch.no_grad():
            expected = oracle.logprobs(model, prompt, completion, out.temperature)
        tolerance = oracle.TOLERANCE / min(out.temperature, 1)
        torch.testing.assert_close(out.logprobs[0, own], expected[own], atol=tolerance, rtol=0)
        if "top_logprobs" in options:
            with torch.no_grad():
                best = (
                    oracle.distributions(model, prompt, completion, out.temperature).topk(2).values
                )
            torch.testing.assert_close(out.top_logprobs[0, own], best[own], atol=tolerance, rtol=0)

        # These weights, given what the row had before them, write the same on their own.
        start, last = own.nonzero()[[0, -1], 0].tolist()
        processors = [*options.get("logits_processors", ()), forcing(index, completion[:start])]
        with rollout.Engine(model, tokenizer=tokenizer).session() as session:
            ids = session.add(prompts, **options | {"logits_processors": processors})
            session.abort([each for each in ids if each != index])
            finish(session)
            alone = session.take([index])
        assert alone.completions[0][: last + 1] == completion[: last + 1]
        found, wanted = (
            out.sampling_logprobs[0, own],
            alone.sampling_logprobs[0, own.nonzero()[:, 0]],
        )
        torch.testing.assert_close(found, wanted, atol=2 * tolerance, rtol=0)
        if out.finish_reasons != ["abort"] and version == version_of.max():
            assert (alone.completions, alone.texts) == (out.completions, out.texts)
            assert alone.finish_reasons == out.finish_reasons


@pytest.mark.filterwarnings("ignore:.*takes the general path")
@pytest.mark.parametrize("seed", marks.seeds(8, 40))
def test_rows_that_join_leave_and_pause_at_random_are_each_as_they_are_alone(
    seed, tokenizer, small_prefill, request
):
    for fixture in ["small_pages"] * (seed % 4 > 0) + ["run_ahead"] * (seed % 2):
        request.getfixturevalue(fixture)
    rng = random.Random(seed)
    if seed % 3:
        model = copy.deepcopy(family(rng.choice(["llama", "gpt2", "mistral", "torchtune"])))
        modes = {
            "layout": rng.choice(["packed", "packed", "padded"]),
            "draft": rng.choice([None, None, "lookup", tiny.nearly(model)]),
        }
    else:  # these refuse the other layout, and drafts
        kinds = ["lfm2", "qwen3_5_text", "bloom", "lfm2", "mamba"]
        model, modes = copy.deepcopy(with_own_cache(kinds[seed // 3 % 5])), {}
    stems, versions = tiny.prompts(14, 14, seed=seed), [copy.deepcopy(model)]
    engine = rollout.Engine(
        model,
        tokenizer=tokenizer,
        max_batch_size=rng.choice([None, None, 2, 5]),
        max_cache_tokens=rng.choice([None, 60, 60, 150]),
        **modes,
    )
    small_prefill(rng.choice([1, 4, 9, 512]))
    requests, events, aborted = {}, defaultdict(list), set()
    with engine.session() as session:
        for action in ["add", *rng.choices(["add", "abort", "pause", "step"], [3, 4, 2, 16], k=24)]:
            if action == "add":
                prompts, options = random_request(rng, stems)
                ids = session.add(prompts, **options)
                assert ids == list(range(len(requests), len(requests) + len(ids)))
                requests |= {each: (index, prompts, options) for index, each in enumerate(ids)}
            elif action == "abort":
                ids = rng.sample(list(requests), min(len(requests), rng.randint(1, 2)))
                aborted |= {x for x in ids if not (events[x] and events[x][-1].finish_reason)}
                session.abort(ids)
            elif action == "pause":
                with session.paused():
                    model.load_state_dict(tiny.nearly(model, noise=0.03).state_dict())
                versions.append(copy.deepcopy(model))
            else:
                for event in session.step():
                    assert event.index not in aborted
                    events[event.index].append(event)
        for event in finish(session):
            events[event.index].append(event)
        results = {each: session.take([each]) for each in requests}

    small_prefill(512)
    for each, out in results.items():
        assert (out.finish_reasons == ["abort"]) == (each in aborted)
        assert_row_is_right(out, *requests[each], versions, tokenizer)
        sampled = out.responses[out.response_mask].tolist()
        assert [event.token for event in events[each]] == sampled[: len(events[each])]
        if each not in aborted:
            assert len(events[each]) == len(sampled)
            assert "".join(event.text for event in events[each]) == out.texts[0]


def test_rows_with_different_settings_share_each_forward(llama):
    forwards = count_tokens(llama)
    with rollout.Engine(llama).session() as session:
        warm = session.add(PROMPTS, max_new_tokens=4, temperature=0.7, seed=0)
        session.step()
        greedy = session.add(PROMPTS[:1], max_new_tokens=3, temperature=0)
        assert (warm, greedy, session.unfinished) == ([0, 1, 2], [3], 4)
        assert [event.index for event in session.step()] == [0, 1, 2, 3]
        finish(session)
        assert forwards == [16, 3 + 1, 4, 4]  # of the second prompt's nine tokens, eight are reused
        assert session.step() == []
        out = session.take(greedy)
        assert out.completions == [oracle.greedy(llama, PROMPTS[0], 3)]
        assert out.prompt_index.tolist() == [3]
        oracle.assert_matches(llama, PROMPTS, session.take())


@dataclass
class Unhashable:
    token: int

    def __call__(self, rows, logits):
        return logits.index_fill_(1, torch.tensor([self.token]), 1e4)


def test_a_processor_sees_its_own_rows_alone_numbered_as_in_its_call(llama):
    seen = set()

    def look(rows, logits):
        seen.update((row.index, row.prompt_index) for row in rows)
        return logits

    with rollout.Engine(llama).session() as session:
        session.add(PROMPTS, max_new_tokens=2, logits_processors=[Unhashable(5)])
        session.add(PROMPTS[:1], max_new_tokens=2, n=2, logits_processors=[look, Unhashable(7)])
        finish(session)
        assert session.take().completions == [[5, 5]] * 3 + [[7, 7]] * 2
    assert seen == {(0, 0), (1, 0)}


@pytest.mark.parametrize("guidance_scale", [1, 2])
def test_rows_never_read_a_prefix_that_an_aborted_row_left_uncomputed(
    llama, layout, small_prefill, guidance_scale
):
    small_prefill(4)
    (long,) = tiny.prompts(30)
    prompts, options = [long, [*long, 1], long[:20]], {"guidance_scale": guidance_scale}
    with rollout.Engine(llama, layout=layout).session() as session:
        first = session.add([long], max_new_tokens=3, negative_prompts=[long[:25]], **options)
        others = session.add(prompts, max_new_tokens=3, n=2, **options)
        assert session.step() == []
        session.abort(first)
        assert session.unfinished == 6
        finish(session)
        out = session.take(others)
        out.prompt_index -= 1
        oracle.assert_matches(llama, prompts, out)
        empty = session.take(first)
    assert (empty.completions, empty.finish_reasons) == ([[]], ["abort"])
    assert rollout.score(llama, empty).shape == (1, 0)


def test_an_aborted_row_keeps_its_tokens_and_gives_its_cache_to_the_next(llama, layout):
    with rollout.Engine(llama, layout=layout, max_cache_tokens=60).session() as session:
        first, second = session.add(PROMPTS[:2], max_new_tokens=50, seed=0)
        tokens = [event.token for _ in range(3) for event in session.step()]
        session.abort([first])
        assert [event.index for event in session.step()] == [second]
        finish(session)
        session.abort([first, second])
        out = session.take()
        session.abort([first])
    assert (out.completions[0], out.finish_reasons) == (tokens, ["abort", "length"])
    oracle.assert_matches(llama, PROMPTS[:2], out)


def test_a_row_that_waits_for_its_environment_can_be_aborted_or_paused(llama):
    cancelled, may_answer = threading.Event(), threading.Event()

    async def never(turn):
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            cancelled.set()

    script = tiny.script([9, 7, 5, 6])
    options = {"max_new_tokens": 4, "stop_tokens": [9], "logits_processors": [script]}
    with rollout.Engine(llama).session() as session:
        stuck = session.add([[1]], environment=never, **options)
        slow = session.add(
            [[2]], environment=lambda _: may_answer.wait(PATIENCE) and [7], **options
        )
        assert session.step() == session.step() == []
        session.abort(stuck)
        assert cancelled.wait(PATIENCE / 2)
        with session.paused():
            tiny.randomize(llama, seed=3)
        assert (session.step(), session.unfinished) == ([], 1)
        may_answer.set()
        finish(session)
        out = session.take(slow)
    assert out.completions == [[9, 7, 5, 6]]
    assert out.policy_version.tolist() == [[0, 0, 1, 1]]
    expected = oracle.logprobs(llama, [2], out.completions[0])
    torch.testing.assert_close(out.logprobs[0, 2:], expected[2:], atol=2e-4, rtol=0)


def test_each_request_has_its_own_environment_timeout(llama):
    released = threading.Event()
    options = {"max_new_tokens": 4, "stop_tokens": [9], "logits_processors": [tiny.script([9])]}
    options["environment"] = lambda _: released.wait(PATIENCE) and None
    with rollout.Engine(llama).session() as session:
        session.add([[1]], **options)
        session.add([[1]], environment_timeout=0.1, **options)
        while session.unfinished == 2:
            session.step()
        released.set()
        finish(session)
        assert session.take().finish_reasons == ["stop", "error"]


def test_a_pause_frees_the_cache_and_sees_replaced_parameters(library, layout):
    model, prompts = tiny.wide_llama(library), tiny.prompts(60, 70)
    gc.disable()  # a trainer cannot wait for the collector
    try:
        with rollout.Engine(model, layout=layout).session() as session:
            ids = session.add(prompts, max_new_tokens=20, temperature=0)
            with Allocations(model) as allocations:
                session.step()
            running = allocations.alive
            with session.paused():
                assert allocations.alive < running / 10
                load_new_parameters(model)
            finish(session)
            out = session.take(ids)
    finally:
        gc.enable()
    assert out.policy_version.tolist() == [[0] + [1] * 19] * 2
    for prompt, completion in zip(prompts, out.completions, strict=True):
        assert completion[1:] == oracle.greedy(model, prompt + completion[:1], 19)


def test_autocast_keeps_no_cast_of_the_weights_from_before_a_pause_or_a_call(llama):
    engine = rollout.Engine(llama)
    with torch.autocast("cpu"), engine.session() as session:
        session.add(PROMPTS, max_new_tokens=2)
        finish(session)
        session.take()
        with session.paused():
            llama(torch.tensor(PROMPTS[:1]))  # as the trainer's forward does, this caches casts
            tiny.randomize(llama, seed=3)
        session.add(PROMPTS, max_new_tokens=9)
        finish(session)
        out = session.take()
    assert oracle.worst_error(llama, PROMPTS, out) < 0.2


def test_the_stats_of_all_takes_add_up_to_the_sessions(llama):
    with rollout.Engine(llama).session() as session:
        session.add(PROMPTS, max_new_tokens=[1, 3, 3])
        session.step()
        first = session.take()
        assert len(session.take()) == 0
        finish(session)
    second = session.take()  # finished rows outlast the block
    assert (len(first), len(second), first.stats.generated) == (1, 2, 3)
    assert rollout.Rollouts.cat([first, second]).stats.generated == 7


def test_a_take_that_is_refused_removes_nothing(llama):
    with rollout.Engine(llama).session() as session:
        session.add([[1]], max_new_tokens=1, temperature=0.5)
        session.add([[1]], max_new_tokens=1)
        session.add([[1]], max_new_tokens=1, return_logits=True)
        session.add([[1]], max_new_tokens=9)
        session.step()
        for ids, message in [
            (None, r"one temperature, and these rows have \[0.5, 1.0\]"),
            ([1, 2], "only some of these rows have return_logits"),
            ([1, 3], "holds 3, whose row is unfinished"),
            ([1, 1], "holds 1 twice"),
            ([1, 4], "holds 4, and the session has had 4 rows"),
            ([-1], "must be at least 0"),
        ]:
            with pytest.raises(ValueError, match=message):
                session.take(ids)
        assert [len(session.take([each])) for each in (2, 1, 0)] == [1, 1, 1]
        with pytest.raises(ValueError, match="taken already"):
            session.take([1])


def test_an_add_that_is_refused_leaves_the_session_as_it_was(llama):
    with rollout.Engine(llama).session() as session:
        with pytest.raises(ValueError, match="prompt 1 is empty"):
            session.add([[1], []], max_new_tokens=2)
        with pytest.raises(TypeError, match=r"'temprature'\. Did you mean temperature"):
            session.add([[1]], max_new_tokens=2, temprature=1)
        assert session.unfinished == 0
        assert session.add([[1]], max_new_tokens=2) == [0]


def test_a_session_says_why_it_cannot_step(llama):
    with rollout.Engine(llama).session() as session:
        session.add([[1]], max_new_tokens=1)
        session.step()
        with session.paused():
            session.add([[1]], max_new_tokens=1, logits_processors=[lambda *_: 1 / 0])
            with pytest.raises(RuntimeError, match="step: the session is paused"):
                session.step()
        with pytest.raises(ZeroDivisionError):
            session.step()
        with pytest.raises(RuntimeError, match="a step has failed"):
            session.step()
        assert len(session.take()) == 1
    with rollout.Engine(llama).session() as session:
        pass
    with pytest.raises(RuntimeError, match="add: the session is over"):
        session.add([[1]], max_new_tokens=1)


def test_a_model_that_changes_its_vocabulary_in_a_pause_is_refused(llama):
    with (
        rollout.Engine(llama).session() as session,
        pytest.raises(ValueError, match="vocab_size changed from 101 to 50"),
        session.paused(),
    ):
        llama.resize_token_embeddings(50)


def test_rows_that_were_unfinished_at_the_end_can_be_aborted_and_taken(llama, layout):
    prompts = tiny.prompts(5, 3, 4)
    with rollout.Engine(llama, layout=layout, max_batch_size=2).session() as session:
        ids = session.add(prompts, max_new_tokens=9)
        session.step()
        session.step()
    session.abort(ids)
    out = session.take(ids)
    assert (out.finish_reasons, out.lengths.tolist()) == (["abort"] * 3, [2, 2, 0])
    oracle.assert_matches(llama, prompts[:2], out[:2])


def test_a_session_takes_the_model_as_it_is_when_it_starts(llama):
    session, prompts = rollout.Engine(llama).session(), tiny.prompts(4)
    llama.load_state_dict(tiny.randomize(tiny.llama(), seed=5).state_dict(), assign=True)
    with session:
        session.add(prompts, max_new_tokens=3)
        finish(session)
    oracle.assert_matches(llama, prompts, session.take())


def test_a_processor_cannot_call_its_session(llama):
    with rollout.Engine(llama).session() as session:
        session.add([[1]], max_new_tokens=3, logits_processors=[lambda *_: session.abort([0])])
        with pytest.raises(RuntimeError, match="abort: the session is inside a step"):
            session.step()


def test_autocast_does_not_outlast_its_rows(llama, layout):
    prompts = tiny.prompts(6)
    with rollout.Engine(llama, layout=layout).session() as session:
        session.add(prompts, max_new_tokens=2)
        with torch.autocast("cpu", torch.bfloat16):
            finish(session)
        later = session.add(prompts, max_new_tokens=4)
        finish(session)
    out = session.take(later)
    expected = oracle.logprobs(llama, prompts[0], out.completions[0])
    torch.testing.assert_close(out.logprobs[0], expected, atol=2e-4, rtol=0)


def test_no_take_counts_a_negative_number_of_tokens(llama):
    options = {"stop_tokens": [9], "logits_processors": [tiny.script([9])]}
    with rollout.Engine(llama).session() as session:
        session.add([[1]], max_new_tokens=5, environment=lambda _: [7, 8], **options)
        counts = [session.take([]).stats.prefilled]
        while session.unfinished:
            session.step()
            counts.append(session.take([]).stats.prefilled)
    assert (min(counts), sum(counts)) == (0, 3)
