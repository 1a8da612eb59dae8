"""Requests that are far too large are refused, and a long life leaves nothing behind."""

import gc
import random
import threading
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import rollout
from tests import oracle, tiny


def test_logits_are_refused_while_half_of_the_free_memory_is_left(monkeypatch):
    """The device is large, and mostly in use by others."""
    rows, token_bytes, sampled = 16, tiny.VOCAB * 4, []
    at_first = rows * 40 * token_bytes

    def never_stop(rows, logits):
        sampled.extend(rows)
        return logits.index_fill(1, torch.tensor([0]), -torch.inf)

    def memory():
        return SimpleNamespace(total=10**12, available=at_first - len(sampled) * token_bytes)

    monkeypatch.setattr("psutil.virtual_memory", memory)
    options = {"max_new_tokens": 100, "n": rows, "return_logits": True}
    with pytest.raises(ValueError, match=r"return_logits for 16 rows .* free"):
        rollout.generate(tiny.llama(), [[1]], logits_processors=[never_stop], **options)
    assert not sampled
    with pytest.raises(ValueError, match=r"return_logits for 16 rows .* free"):
        rollout.generate(
            tiny.llama(), [[1]], logits_processors=[never_stop], stop_tokens=[0], **options
        )
    assert memory().available >= 0.4 * at_first


def held():
    """Live objects, the bytes of live tensors, and threads."""
    gc.collect()
    objects = gc.get_objects()
    # Subclasses are left out: the compiler's fake tensors have no size in bytes.
    tensors = (x for x in objects if type(x) in (torch.Tensor, torch.nn.Parameter))
    return len(objects), sum(x.nbytes for x in tensors), threading.active_count()


def fail(rows, logits):
    if len(rows[0].completion) == 2:
        raise RuntimeError("on purpose")
    return logits


@pytest.mark.slow
def test_500_calls_of_every_kind_leave_nothing_behind_and_stay_right():
    model, rng = tiny.llama(), random.Random(0)
    engine, optimizer = rollout.Engine(model), torch.optim.SGD(model.parameters(), lr=0.01)

    def one_call(kind):
        prompts = tiny.prompts(*(rng.randint(1, 40) for _ in range(3)), seed=rng.random())
        options = {"max_new_tokens": rng.randint(3, 5), "n": rng.randint(1, 2)}
        if kind == "failure":
            with pytest.raises(RuntimeError, match="on purpose"):
                engine.generate(prompts, logits_processors=[fail], **options)
        elif kind == "abandoned":
            next(islice(engine.stream(prompts, **options), 4, None))
        else:
            oracle.assert_matches(model, prompts, out := engine.generate(prompts, **options))
            if kind == "update":
                rollout.score(model, out).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    counts = []
    for rounds in (25, 100):
        for kind in ("update", "failure", "abandoned", "plain") * rounds:
            one_call(kind)
        counts.append(held())
    (objects, *before), (later, *after) = counts
    assert after == before
    assert later - objects < 100  # one for each call of any kind would be more


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr("rollout.engine.budget.total_memory", lambda device: 10**9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 10**9}, r"1,000,000,000 rows.* needs 6,7\d\d.\d GB.* has 1.0 GB.* Lower n "),
        ({"n": 10**400}, "n is too large"),
        ({"n": 20_000, "return_logits": True}, r"return_logits for 20,000 rows .* 1.6 GB.* 1.0 GB"),
        (
            {"n": 10**5, "max_batch_size": 10**5, "max_cache_tokens": 10**12},
            "running 100,000 rows .* Lower max_batch_size or max_cache_tokens",
        ),
    ],
)
def test_a_request_that_cannot_fit_is_refused_before_it_runs(
    llama, options, message, small_machine
):
    llama.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=message):
        rollout.generate(llama, [[1, 2]], max_new_tokens=100, **options)


def test_a_stream_takes_any_n(llama, small_machine):
    assert next(rollout.Engine(llama).stream([[1, 2]], max_new_tokens=100, n=10**9)).index == 0


def test_a_limit_that_rows_do_not_reach_is_no_refusal_until_they_do(monkeypatch):
    model = tiny.llama(context=4096)
    spare = sum(x.nbytes for x in model.parameters()) + 2 * 8 * 40 * tiny.VOCAB * 4
    monkeypatch.setattr("rollout.engine.budget.total_memory", lambda device: spare)
    monkeypatch.setattr("rollout.engine.checker.LIKELY_LENGTH", 20)
    engine = rollout.Engine(model, max_batch_size=8, max_cache_tokens=10**5)
    options = {"max_new_tokens": 4000, "n": 8, "return_logits": True, "stop_tokens": [0]}
    short, long = (tiny.script(*[[1] * length + [0]] * 8) for length in (30, 3000))
    assert engine.generate([[1]], logits_processors=[short], **options).logits.shape[1] == 31
    with pytest.raises(ValueError, match="return_logits for 8 rows of 41 tokens"):
        engine.generate([[1]], logits_processors=[long], **options)


@pytest.mark.parametrize(
    ("prompts", "new", "layout"), [([[1], [1]], [100, 1], "packed"), ([[1] * 100], 2, "padded")]
)
def test_a_step_is_judged_by_its_largest_rows(llama, prompts, new, layout, small_machine):
    engine = rollout.Engine(llama, layout=layout, max_batch_size=10**5, max_cache_tokens=10**12)
    with pytest.raises(ValueError, match="Lower max_batch_size or max_cache_tokens"):
        engine.stream(prompts, max_new_tokens=new, n=10**5)
