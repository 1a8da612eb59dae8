"""The key ``agent``, in the recipes."""

import asyncio
import json
import threading
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from rollout.trainer.learner import Learner
from tests import tiny
from tests.distributed import launch
from tests.recipes import agents
from tests.runs import assert_same_run, history, lines
from tests.server.serving import wait_until

TALK = ["agent=tests.recipes.agents.talk", "rewards=null", "max_steps=2"]


@pytest.fixture
def trained(monkeypatch):
    """Each step's episodes, with the rewards that they are trained on."""
    steps, learn = [], Learner.learn

    def learning(self, experience, rewards, *arguments):
        steps.append(list(zip(experience.episodes, rewards, strict=True)))
        return learn(self, experience, rewards, *arguments)

    monkeypatch.setattr(Learner, "learn", learning)
    return steps


def test_a_run_trains_evaluates_and_shows_each_episodes_calls(train, recipe):
    train(recipe, *TALK, "eval.holdout=2", "eval.n=2")
    for row in history():
        assert (row["turns"], row["agent_errors"]) == (3, 0)
        assert row["reward"] == row["reward/agent"]
        assert 1 < row["rows_per_episode"] <= 3
        assert row["logprob_gap"] < 2e-4
    assert all(row["pass@2"] is not None for row in history(name="eval"))
    for sample in lines("out/samples.jsonl"):
        answers = [call["answer"]["content"] for call in sample["calls"]]
        assert (len(answers), answers[-1]) == (3, sample["completion"])
        assert sample["tokens"] == sum(call["tokens"] for call in sample["calls"])
        assert sample["reward"] == sum("".join(answers).encode()) % 5
        assert sample["calls"][0]["messages"] == [{"role": "user", "content": sample["prompt"]}]


def test_coroutines_share_one_event_loop_over_the_whole_run(fit):
    lock = asyncio.Lock()

    async def agent(episode, prompt):
        async with lock:
            return (await agents.talk_later(episode, prompt))["length"]

    run = fit(agent=agent, rewards=None, max_steps=2, eval={"holdout": 2}, episode_timeout=30)
    assert [row["failed_samples"] for row in run.metrics + run.evaluations] == [0] * 4


def test_rewards_get_what_a_coroutine_returns(fit):
    run = fit(agent=agents.talk_later, rewards=[agents.by_result], max_steps=1)
    samples = lines(run.output_dir / "samples.jsonl")
    assert [x["reward"] for x in samples] == [len(x["completion"]) for x in samples]
    assert "reward/agent" not in run.metrics[0]


@pytest.mark.parametrize("trouble", ["raises", "blocks", "waits", "calls for ever", "returns NaN"])
def test_an_agent_in_trouble_harms_no_other_episode_and_gains_nothing(
    fit, trained, trouble, caplog, monkeypatch
):
    monkeypatch.setattr("rollout.agents._GRACE_SECONDS", 0.1)
    rows, threads = [{"prompt": x, "trouble": trouble} for x in "ab"], threading.active_count()
    keys = {
        "episode_timeout": 3,
        "max_turns": 4,
        "max_steps": 1,
        "batch_size": 2,
        "n": 6,
        "seed": 1,
    }
    run = fit(agent=agents.troubled, rewards=None, dataset=rows, **keys)
    (step,), is_cut = trained, trouble == "calls for ever"
    failed = [
        (x, reward) for x, reward in step if sum(x.calls[0]["answer"]["content"].encode()) % 2
    ]
    others = [(x, reward) for x, reward in step if x not in dict(failed)]
    assert len(step) == 12
    assert 0 < len(failed) == run.metrics[0]["failed_samples"] < 12
    assert all(reward == -1 - len(x.text) / 10 and len(x.calls) == 2 for x, reward in others)
    for episode, reward in failed:
        assert reward == min(x for other, x in others if other.group == episode.group)
        assert {row.finish_reason for row in episode.rows} == {"length" if is_cut else "error"}
        assert len(episode.calls) == (4 if is_cut else 1)
    written = [x.read_text() for x in run.output_dir.rglob("*") if x.suffix in (".jsonl", ".txt")]
    assert "sk-" not in f"{caplog.text} {written} {[x.error for x, _ in step]}"
    wait_until(lambda: threading.active_count() <= threads + 3)  # event loops and tqdm's stay


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"episode_tokens": 9}])
def test_an_episode_that_reaches_a_limit_is_rewarded_and_trained_on(fit, trained, limit):
    def agent(episode, prompt):
        agents.talk(episode, prompt, calls=99)

    keys = {"rewards": [lambda *, completions: list(map(len, completions))], "stop_token_ids": []}
    run = fit(agent=agent, max_steps=1, **keys, **limit)
    assert (run.metrics[0]["failed_samples"], run.metrics[0]["stop_rate"]) == (0, 0)
    assert run.metrics[0]["response_length"] == (12 if "max_turns" in limit else 9)
    assert all(reward == len(episode.text) for episode, reward in trained[0])


def loops_if_odd(episode, prompt, returns=-5.0):
    with agents.connect(episode) as client:
        messages = [{"role": "user", "content": prompt}]
        if sum(agents.ask(client, messages).choices[0].message.content.encode()) % 2 == 0:
            return returns
        while prompt == "loops":
            agents.ask(client, messages)


@pytest.mark.parametrize("prompt", ["loops", "returns None"])
@pytest.mark.parametrize(("recipe", "n"), [("ppo", 1), ("grpo", 2)])
def test_an_episode_without_its_number_does_not_get_off_with_0(fit, trained, recipe, n, prompt):
    keys = {"dataset": [prompt], "rewards": [lambda *, completions: [0.5] * len(completions)]}
    agent = partial(loops_if_odd, returns=torch.tensor([-5.0]))
    run = fit(recipe, agent=agent, n=n, batch_size=8, max_steps=1, max_turns=3, **keys)
    assert run.metrics[0]["failed_samples"] > 0
    assert {reward for _, reward in trained[0]} == {-4.5}


def test_a_reward_on_results_is_not_called_for_an_agent_that_raised_at_a_limit(fit, trained):
    keys = {"dataset": ["loops"], "rewards": [agents.by_result], "max_steps": 1, "max_turns": 3}
    run = fit(agent=partial(loops_if_odd, returns={"length": -2}), **keys)
    assert run.metrics[0]["failed_samples"] > 0
    assert {reward for _, reward in trained[0]} == {-2}


def test_an_episode_that_abandons_its_only_call_still_counts_in_its_group(fit, trained):
    turns = count()

    def agent(episode):
        with agents.connect(episode) as client:
            if next(turns) % 2:
                return 0 * len(agents.ask(client, [agents.GO_ON], max_tokens=3).choices)
            with agents.ask(client, [agents.GO_ON], stream=True) as stream:
                next(stream)
        return -10

    model = tiny.llama(vocab=tiny.BYTE_VOCAB, context=9999)
    keys = {"policy_model": model, "max_generated_tokens": 9000, "stop_token_ids": []}
    run = fit(agent=agent, rewards=None, batch_size=1, n=4, max_steps=1, **keys)
    assert (run.metrics[0]["reward"], run.metrics[0]["response_length"]) == (-5, 1.5)
    assert [x.advantage > 0 for x, _ in trained[0] if x.sampled_count] == [True, True]


def test_an_agent_can_be_distilled_with_no_reward(fit):
    def agent(episode, prompt):
        agents.talk(episode, prompt)

    run = fit(
        agent=agent,
        rewards=None,
        teacher_model=tiny.llama(vocab=tiny.BYTE_VOCAB, width=64),
        max_steps=1,
    )
    assert run.metrics[0]["grad_norm"] > 0


@pytest.mark.slow
def test_an_episode_goes_on_across_an_update_whose_time_does_not_count(fit, trained, monkeypatch):
    update, has_updated = Learner._update, threading.Event()

    def slowly(*arguments):
        if not has_updated.is_set():
            has_updated.set()
            time.sleep(4)
        return update(*arguments)

    def agent(episode, prompt):
        with agents.connect(episode) as client:
            agents.ask(client, [{"role": "user", "content": prompt}])
            if prompt == "slow":
                has_updated.wait()
            return len(agents.ask(client, [agents.GO_ON]).choices[0].message.content)

    monkeypatch.setattr(Learner, "_update", slowly)
    keys = {"partial_rollouts": True, "max_staleness": 1, "batch_size": 1, "shuffle": False}
    keys |= {"episode_timeout": 3, "eval": {"holdout": 1, "every_n_steps": 1}, "max_steps": 2}
    run = fit(agent=agent, rewards=None, dataset=["slow", "quick", "next", "held out"], **keys)
    assert [step[0][0].example.prompt for step in trained] == ["quick", "slow"]
    assert [(x["failed_samples"], x["max_staleness"]) for x in run.metrics] == [(0, 0), (0, 1)]
    for episode, _ in trained[1]:
        assert [set(row.records["policy_version"]) for row in episode.rows] == [{0}, {1}]


def test_a_call_in_flight_keeps_its_tokens_across_an_update(fit, trained):
    def agent(episode, prompt):
        with agents.connect(episode) as client:
            reply = agents.ask(client, [agents.GO_ON], max_tokens=int(prompt), n=2)
        return len(reply.choices[0].message.content) % 3

    keys = {
        "partial_rollouts": True,
        "max_staleness": 1,
        "batch_size": 1,
        "shuffle": False,
        "max_steps": 2,
    }
    keys |= {"policy_model": tiny.llama(vocab=tiny.BYTE_VOCAB, context=999), "stop_token_ids": []}
    run = fit(agent=agent, rewards=None, dataset=["900", "50"], max_generated_tokens=900, **keys)
    for row in (row for episode, _ in trained[1] for row in episode.rows):
        versions = row.records["policy_version"].tolist()
        assert (len(versions), set(versions), sorted(versions)) == (900, {0, 1}, versions)
    assert run.metrics[1]["logprob_gap"] < 2e-4


def test_after_a_resume_unfinished_episodes_start_again(train, capsys):
    keys = [*TALK, "partial_rollouts=true", "dynamic_sampling=true", "batch_size=2", "n=3"]
    train("grpo", *keys, "max_steps=1")
    train("grpo", *keys, "resume_from_checkpoint=true")
    assert "groups that were in flight start again" in capsys.readouterr().out
    assert [(x["step"], x["frac_reward_zero_std"], x["max_staleness"]) for x in history()] == [
        (1, 0, 0),
        (2, 0, 0),
    ]


@pytest.mark.slow
def test_two_processes_train_as_one_does(train):
    train("grpo", *TALK, "output_dir=one", "max_environments=2")
    arguments = train.arguments("grpo", *TALK)
    launch.Ranks(2, launch.recipe, "grpo", arguments).wait().require_success()
    assert_same_run("out", "one")


@pytest.mark.slow
def test_generate_writes_each_episode_with_its_rows(run, arguments):
    keys = [TALK[0], "dataset.chat=false", "best_of_n=true", "seed=0"]
    run(*keys)
    records = lines("out/rollouts.jsonl")
    assert [x["prompt_index"] for x in records] == [x // 2 for x in range(10)]
    for record in records:
        masks = [
            x.get("response_mask", [1] * len(x["tokens"]))
            for x in (record, *record.get("later_rows", ()))
        ]
        assert sum(map(sum, masks)) == sum(call["tokens"] for call in record["calls"])
    assert (
        json.loads(Path("out/summary.json").read_text())["reward"]
        == sum(x["reward"] for x in records) / 10
    )
    assert all(x["messages"][-1]["role"] == "assistant" for x in lines("out/best.jsonl"))
    command = ["--config", "smollm2/generate", *arguments, *keys, "output_dir=two"]
    launch.Ranks(2, launch.recipe, "generate", command).wait().require_success()
    assert [x["calls"] for x in lines("two/rollouts.jsonl")] == [x["calls"] for x in records]


def shows_its_key(episode):
    with agents.connect(episode) as client:
        for text in ("Hi", episode.api_key):
            agents.ask(client, [{"role": "user", "content": text}])
    return 1


def test_generate_writes_no_key_that_an_agent_shows_the_policy(run):
    run(f"agent={__name__}.shows_its_key", "n=1")
    records = lines("out/rollouts.jsonl")
    assert {x["conversation"][0]["content"] for x in records} == {"KEY"}
    assert "sk-" not in str(records)


def test_generate_gives_no_agent_an_empty_prompt_in_place_of_a_missing_one(fails):
    Path("rows.jsonl").write_text('{"first": "a", "second": "b"}')
    assert "rows.jsonl" in fails(TALK[0], "dataset.source=rows.jsonl")


def test_an_agent_that_never_reaches_the_policy_stops_the_run(fit):
    with pytest.raises(ValueError, match=r"failed in all 8 samples: .*episode\.base_url"):
        fit(agent=lambda episode: 1.0, rewards=None)


def test_with_no_rewards_a_result_must_be_a_number(fit):
    with pytest.raises(ValueError, match="With no rewards, return a number"):
        fit(agent=agents.talk_later, rewards=None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["agent=tests.recipes.agents.ask"], "first argument is named episode"),
        ([TALK[0], "agent.cals=2"], "agent.cals"),
        (["agent=tests.recipes.agents.troubled"], "for the agent, there is no column 'trouble'"),
        (
            [TALK[0], "environment=tests.recipes.toy.broken"],
            "environment cannot be used with agent",
        ),
        (["episode_timeout=5"], "no effect with no agent"),
    ],
)
def test_bad_keys_are_refused(train, keys, message):
    assert message in train.fails("grpo", *keys)
