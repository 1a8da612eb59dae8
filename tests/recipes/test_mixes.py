"""``datasets`` and ``eval.datasets``."""

import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch

from rollout.trainer.folder import count_rows
from tests.distributed import launch
from tests.recipes import agents, toy
from tests.rewards.judges import judging, node
from tests.runs import assert_same_run, history, lines, weights

WORDS = [{"prompt": f"Word {i}", "level": i, "data_source": f"set/{i % 2}"} for i in range(6)]
SUMS = [{"prompt": f"{i} + 1", "letters": "012"} for i in range(5)]


def length(*, completion_ids):
    return [float(len(ids)) for ids in completion_ids]


def by_level(*, completion_ids, level):
    return [10 * x + sum(ids) % 3 for ids, x in zip(completion_ids, level, strict=True)]


@pytest.fixture
def files(train):
    for name, rows in (("words", WORDS), ("sums", SUMS)):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["datasets.words.source=words.jsonl", "datasets.sums=sums.jsonl"]


def test_each_part_has_its_share_its_rewards_its_player_and_its_metrics(fit, recipe):
    datasets = {
        "words": {"source": WORDS, "weight": 2, "rewards": [by_level]},
        "sums": {"source": SUMS, "environment": toy.echo, "rewards": toy.turns},
        "talk": {"source": ["Hello", "Well?"], "agent": agents.talk},
    }
    run = fit(recipe, datasets=datasets, rewards=[length], log_samples_every_n_steps=1, max_steps=2)
    for metrics in run.metrics:
        samples = [x for x in lines("fitted/samples.jsonl") if x["step"] == metrics["step"]]
        assert Counter(x["part"] for x in samples) == {"words": 4, "sums": 2, "talk": 2}
        for x in samples:
            own = {"words": "by_level", "sums": "turns", "talk": "agent"}[x["part"]]
            scores = {k: v for k, v in x.items() if k.startswith("reward/") and v is not None}
            assert scores.keys() == {"reward/length", f"reward/{own}"}
            assert x["reward"] == sum(scores.values())
            assert (x["calls"] is not None) == (x["part"] == "talk")
            if x["part"] == "words":
                assert x["row"] | {"prompt": x["prompt"]} == WORDS[int(x["reward/by_level"] // 10)]
                assert x["where"].endswith(f"row {x['row']['level'] + 1}")
        for name in {x["part"] for x in samples} | {x["data_source"] for x in samples} - {None}:
            own = [x["reward"] for x in samples if name in (x["part"], x["data_source"])]
            prefix = f"words/{name}" if "/" in name else name
            assert metrics[f"{prefix}/reward"] == pytest.approx(fmean(own))
        assert "sums/reward/by_level" not in metrics
        assert metrics["logprob_gap"] < 2e-4


def test_each_set_has_its_own_sampling_and_every_sample_is_saved(fit, capsys):
    datasets = {"words": {"source": WORDS, "rewards": [by_level]}, "sums": {"source": SUMS}}
    sets = {
        "words": {"source": WORDS[:4], "n": 8, "max_generated_tokens": 11, "stop_token_ids": []},
        "new": {"source": ["A", "B", "C"], "temperature": 0, "limit": 2, "rewards": [toy.is_even]},
    }
    keys = {"eval": {"datasets": sets, "holdout": 1}, "keep_best": "words/reward", "max_steps": 1}
    run = fit(datasets=datasets, rewards=[length], **keys)
    assert "Left 4 prompts out of training" in capsys.readouterr().out
    assert {x["prompt"] for x in lines("fitted/samples.jsonl")} <= {
        x["prompt"] for x in WORDS[4:] + SUMS[:4]
    }
    for metrics in run.evaluations:
        samples = [x for x in lines("fitted/eval_samples.jsonl") if x["step"] == metrics["step"]]
        assert Counter(x["part"] for x in samples) == {"words": 32, "new": 2, "sums": 1}
        words = [x for x in samples if x["part"] == "words"]
        assert {x["tokens"] for x in words} == {11}
        assert metrics["words/reward/by_level"] == fmean(x["reward/by_level"] for x in words)
        odd = [x["reward"] for x in words if x["data_source"] == "set/1"]
        assert (metrics["words/set/1/reward"], metrics["words/set/1/pass@8"]) == (fmean(odd), 1)
        assert "new/pass@2" not in metrics
        assert metrics["new/reward/is_even"] is not None
        sets_rewards = [metrics[f"{name}/reward"] for name in ("words", "new", "sums")]
        assert metrics["reward"] == pytest.approx(fmean(sets_rewards))
    assert run.best_checkpoint is not None
    pinned, *_ = lines(Path(__file__).parents[1] / "fixtures/eval-samples-v1/eval_samples.jsonl")
    assert {key for key in pinned if "/" not in key} - {"answer"} <= samples[0].keys()
    assert pinned["version"] == samples[0]["version"]


def test_a_set_beside_one_dataset_takes_its_keys(train, files):
    keys = ["dataset.chat=true", "dataset.system_prompt=Be brief.", "eval.datasets.s=sums.jsonl"]
    train("grpo", *keys, "rewards.0=tests.recipes.toy.spy", "max_steps=0")
    assert toy.SEEN[0]["prompts"] == [x["prompt"] for x in SUMS]
    assert min(map(len, toy.SEEN[0]["ids"])) > len("Be brief.0 + 1")


def test_an_advantage_gets_each_reward_and_the_columns(fit):
    seen = []

    def advantage(*, rewards, groups, rewards_by_name, parts, level=None):
        seen.append((rewards_by_name, parts, level))
        return rewards_by_name["by_level"].nan_to_num(-1)

    datasets = {"words": {"source": WORDS, "rewards": [by_level]}, "sums": SUMS}
    fit(datasets=datasets, rewards=[length], advantage=advantage, max_steps=1)
    samples, ((by_name, parts, levels),) = lines("fitted/samples.jsonl"), seen
    assert parts == [x["part"] for x in samples]
    assert levels == [x["row"].get("level") for x in samples]
    assert by_name["length"].tolist() == [x["reward/length"] for x in samples]
    expected = [-1 if x["part"] == "sums" else x["reward/by_level"] for x in samples]
    assert [x["advantage"] for x in samples] == pytest.approx(expected)
    with pytest.raises(ValueError, match="row 1: for the advantage, there is no column 'level'"):
        fit(datasets=datasets, advantage=lambda rewards, groups, level: rewards, output_dir="b")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["datasets.words.wieght=2"], "Did you mean datasets.words.weight?"),
        (["datasets.words.weight=0"], "datasets.words: weight must be above 0"),
        (["datasets.words.source=gone.jsonl"], "datasets.words.source: there is no file"),
        (["datasets.more.weight=1"], "datasets.more.source is missing"),
        (["datasets.reward=sums.jsonl"], "'reward' cannot be a name"),
        (["eval.datasets=[words.jsonl]"], "datasets holds datasets by name"),
        (["rewards=null"], "datasets.words.rewards is empty"),
        (["datasets.words.system_prompt=No"], "Set datasets.words.chat=true"),
        (["datasets.words.rewards=[{_component_: tests.recipes.toy.noisy}]"], "two rewards"),
        (
            ["datasets.words.rewards=[{_component_: tests.recipes.toy.wanted}]"],
            "no column 'letters'",
        ),
        (["eval.source=sums.jsonl"], "With datasets, use eval.datasets"),
        (["eval.datasets.words.n=2"], "eval.datasets.words needs a source"),
        (["eval.datasets.x={source: sums.jsonl, top_k: 0}"], "eval.datasets.x: top_k must be"),
        (["eval.datasets.x=sums.jsonl"], "datasets.sums: all 5 prompts to train on are also held"),
        (
            ["datasets.words.agent=tests.recipes.agents.talk", "partial_rollouts=true"],
            "partial_rollouts needs an agent in every part",
        ),
    ],
)
def test_a_fault_names_its_part(train, files, keys, message):
    assert message in train.fails("grpo", *files, *keys)
    assert not Path("out/checkpoints").exists()


def test_a_failure_is_never_worth_another_parts_reward(fit):
    def crash(turn):
        raise OSError("it cannot read that")

    datasets = {"words": WORDS, "sums": {"source": SUMS, "environment": crash}}
    fit("ppo", datasets=datasets, rewards=[length], n=1, max_steps=1)
    assert {x["reward"] for x in lines("fitted/samples.jsonl") if x["part"] == "sums"} == {None}
    datasets["sums"] = {"source": SUMS, "agent": lambda episode: crash(episode)}
    with pytest.raises(
        ValueError, match=r"datasets\.sums has failed in 5 steps in a row.*cannot read"
    ):
        fit(datasets=datasets, rewards=[length], max_steps=9, output_dir="longer")
    assert len(history("longer")) == 4


def test_one_agent_may_give_numbers_in_one_part_alone(fit):
    def agent(episode, prompt):
        total = agents.talk(episode, prompt, calls=1)
        return total if prompt.startswith("Word") else "no number"

    datasets = {"words": WORDS, "sums": {"source": SUMS, "rewards": [length]}}
    (metrics,) = fit(datasets=datasets, agent=agent, rewards=None, max_steps=1).metrics
    assert (metrics["failed_samples"], metrics["sums/reward"]) == (0, metrics["sums/reward/length"])


def test_a_reward_of_the_run_gets_one_part_at_a_time(fit):
    calls = set()

    def reward(completions, scale=1):
        calls.add((*{type(x) for x in completions}, str(scale)))
        return [0] * len(completions)

    chats = [{"prompt": [{"role": "user", "content": "Hi"}], "scale": 2}]
    fit(datasets={"texts": SUMS, "chats": chats}, rewards=[reward], max_steps=1)
    assert calls == {(str, "1"), (list, "[2, 2, 2, 2]")}


def test_a_held_out_question_is_left_out_however_a_part_frames_it(fit, capsys):
    datasets = {"words": WORDS, "sums": {"source": SUMS, "chat": True, "system_prompt": "Add."}}
    fit(datasets=datasets, eval={"holdout": 0, "datasets": {"test": SUMS[:2]}}, max_steps=1)
    assert "Left 2 prompts out of training" in capsys.readouterr().out


def test_a_resume_refuses_another_mix(train, files):
    train("grpo", *files, "max_steps=1")
    again = [*files, "resume_from_checkpoint=true"]
    assert "datasets.words.weight is 2" in train.fails("grpo", *again, "datasets.words.weight=2")
    assert "prompts are not those" in train.fails("grpo", *again[::-1])
    train("grpo", *again, "datasets.words.rewards=[{_component_: tests.recipes.toy.is_even}]")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["dynamic_sampling=true"]])
def test_two_processes_give_the_run_of_one(train, files, keys):
    keys = [*files[:1], "datasets.sums.source=sums.jsonl", *keys, "eval.holdout=1", "max_steps=2"]
    keys += ["datasets.sums.environment=tests.recipes.toy.echo", "datasets.words.weight=2"]
    keys += ["rewards.0=tests.recipes.toy.spy", "optimizer=torch.optim.SGD"]
    train("grpo", *keys, "output_dir=one")
    launch.Ranks(2, launch.recipe, "grpo", train.arguments("grpo", *keys)).wait().require_success()
    assert_same_run("out", "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "more"),
    [
        *((seed, []) for seed in range(2)),
        (3, ["partial_rollouts=true"]),
    ],
)
def test_one_command_restarts_a_mix_with_a_judge_after_any_signal(train, files, seed, more):
    def steps_done():
        return count_rows(Path("out/metrics.jsonl"))

    rng, moments = random.Random(seed), []
    with judging() as server:
        keys = [*files, f"datasets.words.rewards=[{json.dumps(node(server))}]", *more]
        keys += ["datasets.words.weight=2", "max_steps=12", "save_every_n_steps=2", "seed=null"]
        keys += ["log_samples_every_n_steps=1", "eval.holdout=1", "eval.every_n_steps=4"]
        keys += ["rewards.0=tests.recipes.toy.spy", "resume_from_checkpoint=auto"]
        for number in (signal.SIGKILL, signal.SIGTERM) * 2:
            asked, wanted = len(server.requests), steps_done() + rng.randrange(4)
            run = launch.Ranks(1, launch.recipe, "grpo", train.arguments("grpo", *keys))
            while run.processes[0].is_alive() and (
                len(server.requests) == asked or steps_done() < wanted
            ):
                time.sleep(0.005)
            time.sleep(rng.random() / 10)
            if run.processes[0].is_alive():
                os.kill(run.processes[0].pid, number)
            ended = run.wait()
            assert ended.statuses[0] in (0, -number, 128 + number), ended.outputs
            moments += [steps_done()] * bool(ended.statuses[0])
        train("grpo", *keys)
        finished = weights()
        train("grpo", *keys)
        drawn_seed = json.loads(max(Path("out").glob("checkpoints/step_*/state.json")).read_text())
        train("grpo", *keys, "output_dir=unbroken", f"seed={drawn_seed['seed']}")
    assert len(set(moments)) > 1
    torch.testing.assert_close(weights(), finished, atol=0, rtol=0)
    assert_same_run("out", "unbroken")
    for name in ("samples", "eval_samples"):
        ours, theirs = (history(x, name) for x in ("out", "unbroken"))
        assert [(x["step"], x["where"], x["completion"]) for x in ours] == [
            (x["step"], x["where"], x["completion"]) for x in theirs
        ]
