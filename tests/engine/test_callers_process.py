"""The engine beside the rest of its caller's program: forks, Ctrl-C, and calls that hang."""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch

import rollout
from tests import oracle, tiny
from tests.distributed import launch


def try_to_generate(_):
    try:
        return len(rollout.generate(tiny.llama(), [[1]], max_new_tokens=2))
    except RuntimeError as error:
        return str(error)


def generate_and_fork():
    assert try_to_generate(0) == 1
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (result,) = pool.map_async(try_to_generate, [0]).get(30)
    assert result == 1 or "spawn" in result


def test_a_forked_child_works_or_is_told_to_spawn():
    launch.Ranks(1, generate_and_fork).wait().require_success()


def test_ctrl_c_as_a_call_leaves_no_grad_keeps_the_callers_mode(llama):
    def interrupt_exit(number):
        exits = count()

        def trace(frame, *_):
            is_exit = frame.f_code is torch.no_grad.__exit__.__code__
            if is_exit and next(exits) == number:
                raise KeyboardInterrupt

        return trace

    for number in count():
        sys.settrace(interrupt_exit(number))
        try:
            rollout.score(llama, rollout.generate(llama, [[1, 2]], max_new_tokens=2))
        except KeyboardInterrupt:
            gc.collect()
            was_enabled = torch.is_grad_enabled()
            torch.set_grad_enabled(True)
            assert was_enabled, number
        else:
            break
        finally:
            sys.settrace(None)
    assert number > 2


def hang_in_threads():
    def run(work, rows):
        async def environment(turn):
            await asyncio.to_thread(work)

        options = {"stop_tokens": range(tiny.VOCAB), "environment_timeout": 0.5, "n": rows}
        return rollout.generate(
            tiny.llama(), [[1]], max_new_tokens=2, environment=environment, **options
        )

    assert set(run(threading.Event().wait, 40).finish_reasons) == {"error"}
    assert run(lambda: None, 1).finish_reasons == ["stop"]


def test_calls_that_hang_in_threads_hold_up_no_later_call_and_not_the_exit():
    launch.Ranks(1, hang_in_threads).wait().require_success()


def test_an_environment_has_a_time_limit_by_default(llama, monkeypatch):
    monkeypatch.setattr("rollout.engine.options._REPLY_SECONDS", 0.2)
    options = {"stop_tokens": range(tiny.VOCAB), "environment": lambda _: threading.Event().wait()}
    out = rollout.generate(llama, [[1]], max_new_tokens=2, **options)
    assert out.errors == ["no reply within environment_timeout (0.2 s)"]


@pytest.mark.parametrize("options", [{"stop_strings": ["]"]}, {"stop_tokens": [60]}])
def test_the_text_of_many_turns_is_decoded_in_linear_time(tokenizer, options, monkeypatch):
    model, decode, decoded = tiny.llama(vocab=tiny.BYTE_VOCAB, context=2048), tokenizer.decode, []
    monkeypatch.setattr(
        type(tokenizer), "decode", lambda _, ids, **x: decoded.append(len(ids)) or decode(ids, **x)
    )

    def work(turns):
        decoded.clear()
        rollout.generate(
            model,
            ["a"],
            tokenizer=tokenizer,
            max_new_tokens=2000,
            max_turns=turns,
            logits_processors=[lambda rows, logits: logits + 1e4 * (torch.arange(258) == 60)],
            environment=lambda turn: " = \N{REPLACEMENT CHARACTER}",
            **options,
        )
        return sum(decoded)

    assert work(150) < 12 * work(15)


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
