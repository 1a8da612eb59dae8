"""Dynamic sampling, partial rollouts, and rewards that run beside generation."""

import asyncio
import copy
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

import rollout
from rollout.trainer import checkpoint
from rollout.trainer.collector import Collector
from tests import oracle, tiny
from tests.distributed import launch
from tests.recipes import toy
from tests.runs import history, last_checkpoint, rewards, weights

LONG = ["max_generated_tokens=24", "batch_size=2", "ppo_batch_size=null"]
PARTIAL = [*LONG, "partial_rollouts=true", "groups_in_flight=6", rewards("spy")]
BOTH = [*PARTIAL, "dynamic_sampling=true", rewards("often_equal")]
TURNS = "environment=tests.recipes.toy.slow_echo"


@pytest.fixture
def batches(monkeypatch):
    """Each step's rollouts and rewards, with a copy of the policy that the step began with."""
    found, real = [], Collector.collect

    def collect(self, *arguments):
        experience, backlog = real(self, *arguments)
        found.append((experience.out, experience.totals, copy.deepcopy(self.engine.model)))
        return experience, backlog

    monkeypatch.setattr(Collector, "collect", collect)
    return found


def test_a_step_of_old_tokens_alone_has_no_logprob_gap(train):
    """Rows of one token all end at once, so the second step finds its groups finished."""
    train("grpo", *PARTIAL, "max_generated_tokens=1", "max_steps=2")
    first, second = history()
    assert first["logprob_gap"] < 2e-4
    assert second["staleness"] == 1
    assert second["logprob_gap"] is second["logprob_gap_mean"] is None


def test_dynamic_sampling_fills_each_batch_with_groups_whose_rewards_differ(train, recipe, batches):
    train(recipe, *LONG, "dynamic_sampling=true", rewards("often_equal"))
    assert [sorted(totals[:2]) + sorted(totals[2:]) for _, totals, _ in batches] == [[0, 1] * 2] * 4
    dropped = sum(row["dropped_groups"] for row in history())
    assert dropped > 0
    assert checkpoint.read_progress(last_checkpoint()).place == 4 * 2 + dropped


def test_a_hopeless_step_ends_with_a_message(train):
    message = train.fails("grpo", "algorithm=dapo", rewards("trouble"), "dynamic_sampling_tries=2")
    assert "gives up on step 1: in 5 groups" in message
    broken = ["environment=tests.recipes.toy.broken", "stop_token_ids=" + str(list(range(256)))]
    assert "the tool is down" in train.fails("grpo", "algorithm=dapo", *broken, "output_dir=broken")


@pytest.mark.parametrize(
    "more", [["max_staleness=1", "groups_in_flight=4"], [TURNS, "engine.max_batch_size=3"]], ids=str
)
def test_each_token_has_the_logprob_of_its_own_version(train, recipe, batches, more):
    train(recipe, *PARTIAL, "max_steps=6", "optimizer.lr=2e-2", *more)
    limit, mixed_rows = 1 if "max_staleness=1" in more else 4, 0
    for step, (out, _, _) in enumerate(batches):
        assert len(out) == 4
        for row, completion in enumerate(out.completions):
            prompt = out.tokens[row][out.attention_mask[row]][: -len(completion)].tolist()
            versions, mask = out.policy_version[row], out.response_mask[row]
            assert versions[mask].tolist() == sorted(versions[mask].tolist())
            mixed_rows += len(versions[mask].unique()) > 1
            for version in versions[mask].unique().tolist():
                assert step - limit <= version <= step
                expected = oracle.logprobs(batches[version][2], prompt, completion)
                own = (mask & (versions == version))[: len(completion)]
                assert (out.logprobs[row, : len(completion)] - expected)[own].abs().max() < 2e-4
    assert mixed_rows
    assert max(row["logprob_gap"] for row in history() if row["logprob_gap"] is not None) < 2e-4
    assert max(row["max_staleness"] for row in history()) > 0


def test_slow_replies_and_a_small_batch_change_nothing_and_no_turn_is_asked_twice(train, batches):
    for index, more in enumerate(([], ["engine.max_batch_size=2"])):
        train("grpo", *PARTIAL, TURNS, *more, f"output_dir=out{index}")
        asked = [each for each in toy.SEEN if isinstance(each, tuple)]
        assert len(asked) == len(set(asked)) > 20
    first, second = (
        [(x.completions, x.policy_version.tolist()) for x, _, _ in part]
        for part in (batches[:4], batches[4:])
    )
    assert first == second


def test_a_killed_run_resumes_exactly(train):
    keys = [*BOTH, "max_steps=6", "save_every_n_steps=2"]
    train("grpo", *keys, "output_dir=unbroken")
    sleeper = "{_component_: tests.recipes.toy.sleep_in_step, step: 3}"
    killed = f"rewards=[{{_component_: tests.recipes.toy.often_equal}}, {sleeper}]"
    ranks = launch.Ranks(1, launch.recipe, "grpo", train.arguments("grpo", *keys, killed))
    launch.wait_for("reached")
    ranks.wait(only=[])
    assert checkpoint.read_progress(last_checkpoint()).step == 2
    assert any(
        x["logprobs"]
        for group in checkpoint.read_unfinished(last_checkpoint())
        for x in group["rows"]
    )
    train("grpo", *keys, "resume_from_checkpoint=true")
    rows = [{key: x for key, x in row.items() if "sleep" not in key} for row in history()]
    assert rows == history("unbroken")
    assert sum(row["dropped_groups"] for row in rows[2:]) > 0
    torch.testing.assert_close(weights(), weights("unbroken"), atol=0, rtol=0)


def test_a_slow_reward_changes_nothing(train, batches):
    """It comes so late that one round both replaces a group and ends the step."""
    for name in ("often_equal", "often_equal_later"):
        train(
            "grpo", *BOTH, rewards(name), "max_steps=3", "optimizer.lr=2e-2", f"output_dir={name}"
        )
    found = [(out.completions, out.policy_version.tolist()) for out, _, _ in batches]
    assert found[:3] == found[3:]


@pytest.mark.parametrize("at_first", [[TURNS], []], ids=str)
def test_groups_with_an_environment_start_again_on_a_resume_and_the_run_says_so(train, at_first):
    train("grpo", *PARTIAL, *at_first, "max_steps=2")
    train("grpo", *PARTIAL, TURNS, "max_steps=3", "resume_from_checkpoint=true")
    assert "the 4 groups that were in flight start again" in train.capsys.readouterr().out
    assert history()[2]["max_staleness"] == 0


def test_a_checkpoint_of_version_2_opens_whole(train):
    """Two ranks wrote it, in the second step of a run with these keys."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/train-v2", "out/checkpoints")
    path = last_checkpoint()
    checkpoint.verify(path)
    groups, progress = checkpoint.read_unfinished(path), checkpoint.read_progress(path)
    assert (progress.step, len(groups), json.loads((path / "state.json").read_text())["ranks"]) == (
        2,
        4,
        2,
    )
    keys = [*BOTH, "lora.rank=1", "lora.modules=[q_proj]", "max_steps=3"]
    train(
        "grpo", *keys, f"resume_from_checkpoint={shutil.move(path, 'moved')}", "output_dir=resumed"
    )
    train("grpo", *keys, "output_dir=unbroken")
    assert history("resumed")[-1]["max_staleness"] > 0
    torch.testing.assert_close(weights("resumed"), weights("unbroken"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["partial_rollouts=true", "groups_in_flight=4"], "above batch_size (4)"),
        (["partial_rollouts=true", "groups_in_flight=9", "max_staleness=1"], "at most the 8"),
        (["dynamic_sampling=true", "n=1"], "n above 1"),
        (["rewards.0.time_limit=0"], "rewards.0.time_limit must be above 0"),
        (["rewards.0.workers=0"], "rewards.0.workers must be at least 1"),
        (["pipeline_stages=2"], "must divide the number of processes"),
    ],
)
def test_keys_that_cannot_work_are_refused(train, keys, message):
    assert message in train.fails("ppo", *keys)


def fit(folder, reward, **keys):
    keys = {"max_steps": 1, "batch_size": 2, "n": 2, "max_generated_tokens": 20, "seed": 0} | keys
    keys |= {"policy_model": folder, "tokenizer": folder, "output_dir": "out", "device": "cpu"}
    optimizer, rows = {"_component_": "torch.optim.SGD", "lr": 0.0}, [{"prompt": x} for x in "ab"]
    return rollout.fit(
        "grpo", dataset=rows, shuffle=False, optimizer=optimizer, rewards=[reward], **keys
    )


def test_an_async_reward_starts_while_another_group_still_decodes(train, folder):
    has_started, sizes = threading.Event(), []

    async def reward(completions):
        sizes.append(len(completions))
        has_started.set()
        await asyncio.sleep(0)
        return [1.0] * len(completions)

    def second_waits_for_first(rows, logits):
        for line, row in zip(logits, rows, strict=True):
            line[tiny.EOS] = 1e4 if row.prompt_index == 0 else -1e4
            assert len(row.completion) < 5 or has_started.wait(30)
        return logits

    assert fit(folder, reward, logits_processors=[second_waits_for_first]).metrics[0]["reward"] == 1
    assert sizes == [2, 2]


def test_a_worker_that_hangs_or_crashes_costs_one_sample(train, folder):
    def checker(prompts, completions, log_metric):
        (prompt,) = prompts
        log_metric("in_another_process", os.getpid() != trainer)
        if not Path(prompt).exists():
            Path(prompt).touch()
            time.sleep(600) if prompt == "a" else os._exit(1)
        return [2.0]

    trainer, node = (
        os.getpid(),
        {"_component_": checker, "workers": 1, "time_limit": 1.5, "timeout_score": -1},
    )
    (metrics,) = fit(folder, node, n=3).metrics
    assert metrics["reward"] == pytest.approx((4 * 2 - 2) / 6)
    assert metrics["reward/checker/timed_out"] == pytest.approx(2 / 6)
    assert metrics["in_another_process"] == 1


def test_a_reward_that_raises_in_a_worker_stops_the_run_with_its_traceback(train, folder):
    with pytest.raises(ValueError, match=r"(?s)the reward <lambda> raised.*ZeroDivisionError"):
        fit(folder, {"_component_": lambda completions: 1 / 0, "workers": 2})
