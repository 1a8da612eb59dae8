"""Rows take cache as they grow, and the youngest are set aside when it runs out."""

import random

import pytest
import torch

import rollout
from rollout.engine.runner import ModelRunner
from rollout.engine.sampling import Sampling
from tests import oracle, tiny
from tests.engine.cases import count_tokens
from tests.engine.replies import reply_of
from tests.engine.weights import Allocations

PROMPTS = tiny.prompts(9, 2, 5, 7)


def batches_of(model, **options):
    """The result, and the rows that each step sampled for."""
    batches = []

    def look(rows, logits):
        batches.append([row.index for row in rows])
        return logits

    return rollout.generate(model, PROMPTS, logits_processors=[look], seed=0, **options), batches


@pytest.mark.parametrize("max_cache_tokens", [None, 33_000])
def test_a_high_cap_costs_nothing_while_answers_are_short(layout, max_cache_tokens):
    model, found = tiny.llama(context=40_000), []
    options = {"layout": layout, "max_cache_tokens": max_cache_tokens, "stop_tokens": range(20)}
    for cap in (64, 32_768):
        with Allocations(model) as allocations:
            out, batches = batches_of(model, max_new_tokens=cap, n=4, **options)
        # The packed layout's pools are as large as may be needed, and stay untouched.
        found.append((out.completions, batches, layout == "padded" and allocations.largest))
    assert found[0] == found[1]
    assert found[1][1][0] == list(range(16))


def test_the_youngest_rows_are_set_aside_and_come_back_with_the_same_tokens(
    model, layout, small_pages
):
    roomy, _ = batches_of(model, max_new_tokens=20, layout=layout)
    out, batches = batches_of(model, max_new_tokens=20, layout=layout, max_cache_tokens=60)
    assert out.completions == roomy.completions
    oracle.assert_matches(model, PROMPTS, out)
    assert list(dict.fromkeys(map(tuple, batches[:20]))) == [(0, 1, 2, 3), (0, 1, 2), (0, 1)]
    assert roomy.stats.recomputed == 0 < out.stats.recomputed
    assert out.stats.prefilled + out.stats.reused == sum(map(len, PROMPTS))


def test_the_stats_count_each_token_of_each_forward_once(llama, small_pages):
    forwards = count_tokens(llama)
    stats = rollout.generate(llama, PROMPTS, max_new_tokens=20, max_cache_tokens=50).stats
    last_tokens = len(PROMPTS)  # they are never fed to the model
    assert sum(forwards) == stats.prefilled + stats.recomputed + stats.generated - last_tokens


def test_a_padded_batch_drops_its_finished_lines_as_it_grows(llama):
    forwards = count_tokens(llama)
    out = rollout.generate(llama, PROMPTS, max_new_tokens=[3, 100, 40, 3], layout="padded")
    assert list(dict.fromkeys(forwards[1:])) == [4, 2, 1]
    oracle.assert_matches(llama, PROMPTS, out)


@pytest.mark.parametrize("seed", range(36))
def test_every_mode_survives_a_cache_that_is_nearly_too_small(
    seed, small_pages, small_prefill, request
):
    rng = random.Random(seed)
    model = tiny.hf("mistral", sliding_window=rng.choice([None, 4]))
    stem = tiny.prompts(10, seed=seed)[0]
    prompts = [[*stem[: rng.randint(1, 10)], rng.randrange(3)] for _ in range(rng.randint(2, 4))]
    options = {"max_new_tokens": 24, "n": rng.randint(2, 3), "seed": seed, "stop_tokens": range(5)}
    options["guidance_scale"] = rng.choice([1, 1, 1.3])
    if rng.random() < 0.5:
        options["environment"] = reply_of
    roomy = rollout.generate(model, prompts, **options)

    engine = {"layout": ["packed", "packed", "padded"][seed % 3]}
    if seed % 3 == 0:
        request.getfixturevalue("run_ahead")
    else:
        engine["draft"] = rng.choice([None, "lookup", tiny.nearly(model)])
    one_row = (max(map(len, prompts)) + 23) * (1 if options["guidance_scale"] == 1 else 2)
    small_prefill(rng.choice([2, 7, 512]))
    tokens = one_row + rng.choice([0, 3, 20])
    out = rollout.generate(model, prompts, max_cache_tokens=tokens, **engine, **options)
    assert out.completions == roomy.completions
    oracle.assert_matches(model, prompts, out)
    assert out.stats.prefilled + out.stats.reused == roomy.stats.prefilled + roomy.stats.reused


def test_the_next_forward_starts_before_a_step_waits_for_its_tokens(llama, run_ahead, monkeypatch):
    order = []
    for owner, name in ((ModelRunner, "forward"), (Sampling, "wait")):
        real = getattr(owner, name)

        def watch(*args, name=name, real=real):
            order.append(name)
            return real(*args)

        monkeypatch.setattr(owner, name, watch)
    with rollout.Engine(llama).session() as session:
        session.add(PROMPTS, max_new_tokens=3)
        assert [len(session.step()) for _ in range(3)] == [4, 4, 4]
        oracle.assert_matches(llama, PROMPTS, session.take())
    assert order == ["forward", "forward", "wait", "forward", "wait", "wait"]


def test_a_pause_after_every_step_drops_the_forward_of_the_old_weights(llama, run_ahead):
    expected = []
    with rollout.Engine(llama).session() as session:
        session.add(PROMPTS[:1], max_new_tokens=5, temperature=0)
        for version in range(5):
            expected += oracle.greedy(llama, PROMPTS[0] + expected, 1)
            session.step()
            with session.paused():
                tiny.randomize(llama, seed=version + 1)
        out = session.take()
    assert out.completions == [expected]
    assert torch.equal(out.policy_version[0], torch.arange(5))
