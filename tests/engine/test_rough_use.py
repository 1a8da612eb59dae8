"""Long lives, several threads, and requests that are far too large."""

import gc
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
import torch

import rollout
from tests import oracle, tiny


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


def run_on_threads():
    model, tokenizer = tiny.llama(vocab=tiny.BYTE_VOCAB, width=192), tiny.byte_tokenizer()
    engine, start = rollout.Engine(model, tokenizer=tokenizer), threading.Barrier(2, timeout=200)

    def call(seed):
        return engine.generate([f"Text {seed}", "b" * seed], max_new_tokens=12, n=4, seed=seed)

    def calls(first):
        start.wait()
        return [call(seed) for seed in range(first, first + 8)]

    with ThreadPoolExecutor(2) as pool:
        results = [out for part in pool.map(calls, (1, 9)) for out in part]
    for seed, out in enumerate(results, 1):
        assert out.completions == call(seed).completions
        prompts = [tokenizer.encode(text)[:-1] for text in (f"Text {seed}", "b" * seed)]
        oracle.assert_matches(model, prompts, out)


def test_two_threads_on_one_engine_get_their_own_results(two_threads):
    run_on_threads()


@pytest.mark.slow
def test_they_do_on_the_thread_pool_that_numba_uses_without_openmp():
    subprocess.run(
        [sys.executable, "-c", f"from {__name__} import run_on_threads; run_on_threads()"],
        env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "OMP_NUM_THREADS": "2"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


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
    monkeypatch.setattr("rollout.engine.memory.LIKELY_LENGTH", 20)
    engine = rollout.Engine(model, max_batch_size=8, max_cache_tokens=10**5)
    options = {"max_new_tokens": 4000, "n": 8, "return_logits": True, "stop_tokens": [0]}
    short, long = (tiny.script(*[[1] * length + [0]] * 8) for length in (30, 3000))
    assert engine.generate([[1]], logits_processors=[short], **options).logits.shape[1] == 31
    with pytest.raises(ValueError, match="return_logits for 8 rows of 41 tokens"):
        engine.generate([[1]], logits_processors=[long], **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "word " * 10**7,
        lambda: [{"role": "user", "content": "word " * 10**7}],
        lambda: [1] * 10**7,
        lambda: torch.ones(1, dtype=torch.long).expand(10**10),
    ],
    ids=["text", "chat", "ids", "tensor"],
)
def test_a_prompt_of_many_megabytes_is_refused_unread(make, monkeypatch):
    tokenizer, read = tiny.byte_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **k: read.append(len(x)) or encode(x, **k))
    with pytest.raises(ValueError, match=r"prompt 1 has over 128 tokens.* context of 128. Shorten"):
        rollout.generate(
            tiny.llama(vocab=tiny.BYTE_VOCAB), ["a", make()], tokenizer=tokenizer, max_new_tokens=1
        )
    assert sum(read) < 10**5


def test_a_long_text_that_fits_is_encoded_whole(tokenizer, monkeypatch):
    monkeypatch.setattr("rollout.engine.prompts._PIECE_CHARACTERS", 16)
    model, text = tiny.llama(vocab=tiny.BYTE_VOCAB), "héllo " * 17
    out = rollout.generate(model, [text], tokenizer=tokenizer, max_new_tokens=2)
    oracle.assert_matches(model, [tokenizer.encode(text)[:-1]], out)


def test_a_chat_counts_as_its_template_renders_it():
    model, tokenizer = tiny.llama(vocab=tiny.BYTE_VOCAB), tiny.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content[:1] }}{% endfor %}"
    chat = [{"role": "user", "content": "x" * 90_000}, {"role": "user", "content": "hi"}]
    assert rollout.generate(model, [chat], tokenizer=tokenizer, max_new_tokens=1).prompt_length == 2


def test_a_reply_of_many_megabytes_ends_its_row_unread(tokenizer, monkeypatch):
    monkeypatch.setattr(
        "rollout.engine.turns.encode_reply", lambda *_: pytest.fail("it was encoded")
    )
    out = rollout.generate(
        tiny.llama(vocab=tiny.BYTE_VOCAB),
        ["a"],
        tokenizer=tokenizer,
        max_new_tokens=9,
        stop_tokens=range(tiny.BYTE_VOCAB),
        environment=lambda turn: "word " * 10**7,
    )
    assert (out.finish_reasons, out.lengths.tolist()) == (["length"], [1])


@pytest.mark.parametrize(
    ("prompts", "new", "layout"), [([[1], [1]], [100, 1], "packed"), ([[1] * 100], 2, "padded")]
)
def test_a_step_is_judged_by_its_largest_rows(llama, prompts, new, layout, small_machine):
    engine = rollout.Engine(llama, layout=layout, max_batch_size=10**5, max_cache_tokens=10**12)
    with pytest.raises(ValueError, match="Lower max_batch_size or max_cache_tokens"):
        engine.stream(prompts, max_new_tokens=new, n=10**5)
