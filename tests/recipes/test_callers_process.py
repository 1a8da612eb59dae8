"""A run leaks no secret, and ``fit`` leaves its caller's process as it was."""

import csv
import gc
import random
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rollout
from rollout.config.secrets import secrets_in, without_secrets
from tests import tiny
from tests.distributed import launch

WANDB = "torchtune.training.metric_logging.WandBLogger"
SECRET = "sk-not-a-real-key-0123"


def judge(*, completions, api_key):
    assert api_key == SECRET
    return [len(text) for text in completions]


def test_a_typed_secret_reaches_no_logger_and_no_other_user(train, monkeypatch):
    keys = [f"rewards=[{{_component_: {__name__}.judge, api_key: {SECRET}}}]", "max_steps=1"]
    monkeypatch.setattr(sys, "argv", ["rollout", *keys])
    train("grpo", *keys, f"metric_logger={WANDB}")
    files = [x for x in Path("out").rglob("*") if x.is_file() and SECRET.encode() in x.read_bytes()]
    assert files == [Path("out/config.yaml")]
    assert stat.S_IMODE(files[0].stat().st_mode) == 0o600
    resume = ["max_steps=2", "resume_from_checkpoint=true", "metric_logger=null"]
    train.command("grpo", ["--config", "out/config.yaml", *resume])


@pytest.mark.parametrize(
    ("node", "found"),
    [
        (
            {"token": "abc", "hf_token": "def", "apiKey": "g", "password": "h"},
            ["abc", "def", "g", "h"],
        ),
        ({"headers": {"Authorization": "Bearer abc", "X-Api-Key": "d"}}, ["Bearer abc", "d"]),
        ({"url": "https://me:abc@localhost/v1?api_key=def"}, ["me:abc", "def"]),
        ({"clientSecret": "a", "hfToken": "b", "password": 123456}, ["a", "b", "123456"]),
        ({"api_key": "${oc.env:KEY,abc}", "max_tokens": 123456, "monkey": "d"}, ["abc"]),
        ({"anything": SECRET, "api_keys": ["abc"]}, [SECRET, "abc"]),
        ({"key": "${oc.env:KEY}", "eos_token": "</s>", "tokenizer": "a/task-specific-model"}, []),
    ],
)
def test_secrets_are_known_by_their_key_or_their_form(node, found):
    assert secrets_in({"rewards": [node]}) == set(found)
    assert secrets_in(without_secrets(node, set(found))) <= {"(hidden)"}


def test_a_wandb_run_that_the_caller_opened_stays_open(fit):
    import wandb

    with wandb.init(dir=".") as run:
        for folder in ("first", "second"):
            fit(metric_logger={"_component_": WANDB}, max_steps=1, output_dir=folder)
        gc.collect()
        assert wandb.run is run


def test_the_generators_and_settings_are_as_they_were(fit):
    def state():
        numbers = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return numbers, csv.field_size_limit(), torch.are_deterministic_algorithms_enabled()

    Path("rows.csv").write_text("prompt\na\nb\n")
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    csv.field_size_limit(1000)
    before = state()
    keys = {"dataset": "rows.csv", "cudnn_deterministic_mode": "warn", "max_steps": 1}
    fit(policy_model=model, **keys)
    assert state() == before


def fit_and_free():
    rollout.fit(
        "grpo",
        policy_model=tiny.llama(vocab=tiny.BYTE_VOCAB),
        tokenizer=tiny.byte_tokenizer(),
        dataset=["a"],
        rewards=[lambda *, completions: [len(text) for text in completions]],
        **{"optimizer": {"lr": 1e-3}, "batch_size": 1, "max_generated_tokens": 2, "max_steps": 1},
    )
    before = psutil.Process().memory_info().rss
    torch.ones(50_000_000)
    assert psutil.Process().memory_info().rss - before < 50e6


@pytest.mark.slow
def test_freed_memory_goes_back_to_the_system_afterwards(train):
    launch.Ranks(1, fit_and_free).wait().require_success()


def test_math_answer_works_off_the_main_thread(fit):
    rows = [{"prompt": "a", "answer": "\\frac{1}{7}"}]
    reward = rollout.rewards.math_answer()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(fit, dataset=rows, rewards=[reward], max_steps=1).result()
        texts = {"completions": ["\\boxed{2/14}", "\\boxed{1}"], "answer": ["1/7"] * 2}
        assert pool.submit(reward, **texts).result() == [1, 0]
    assert run.metrics[0]["reward"] == 0
