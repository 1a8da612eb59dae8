"""A policy gains nothing by failing, and no call of the user's code holds a run up for ever."""

import asyncio
import json
import math
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.distributed import launch
from tests.runs import history, last_checkpoint

ONE_GROUP = {"batch_size": 1, "n": 4, "max_steps": 1, "penalise_no_eos": False}
NEVER = threading.Event()


def samples(column):
    return [row[column] for row in history("fitted", "samples")]


def test_an_unscored_sample_is_left_out_and_counted(fit):
    (row,) = fit(rewards=[lambda *, completions: [None, -2, -2, -2]], **ONE_GROUP).metrics
    assert (row["reward"], row["reward_std"], row["unscored_samples"]) == (-2, 0, 1)
    assert (samples("reward"), samples("advantage")) == ([None, -2, -2, -2], [0] * 4)


def test_a_reward_that_is_only_logged_scores_no_sample(fit):
    logged = {"_component_": lambda *, completions: [1] * 4, "weight": 0, "name": "logged"}
    fit(rewards=[lambda *, completions: [None, -2, -1, -2], logged], **ONE_GROUP)
    assert samples("advantage")[0] == 0


@pytest.mark.draws_curves
def test_a_step_with_no_scored_sample_changes_nothing(fit, recipe, capsys):
    def reward(*, completions, trainer_state):
        return [None if trainer_state.global_step != 1 else len(x) for x in completions]

    run = fit(recipe, rewards=[reward], max_steps=3, max_kl=100)
    assert [row["unscored_samples"] for row in run.metrics] == [8, 0, 8]
    assert (run.metrics[0]["reward"], run.metrics[1]["kl"]) == (None, 0)
    assert "no reward gave any sample a score" in capsys.readouterr().out


def stalls_once(stall):
    scores = iter([None, -3, -2, -2])

    def compute_score(solution_str):
        return stall() if (score := next(scores)) is None else score

    return compute_score


def swallowing():
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


@pytest.mark.parametrize(
    "stall",
    [swallowing, lambda: asyncio.sleep(60), lambda: re.match("(a+)+$", "a" * 60 + "b")],
    ids=["sleeps", "awaits", "holds the GIL"],
)
def test_a_sample_whose_reward_times_out_gets_its_groups_lowest(fit, stall):
    (row,) = fit(
        rewards=[{"_component_": stalls_once(stall), "time_limit": 0.3}], **ONE_GROUP
    ).metrics
    assert samples("reward") == [-3, -3, -2, -2]
    assert (row["failed_samples"], row["reward/compute_score/timed_out"]) == (1, 0.25)
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def stalls_on_the_first_text(kind, sizes):
    stalling = []

    def scores(completion_ids):
        stalling.append(completion_ids[0])
        sizes.append(len(completion_ids))
        return [None if x == stalling[0] else -len(completion_ids) for x in completion_ids]

    def plain(*, completion_ids):
        return [NEVER.wait() if x is None else x for x in scores(completion_ids)]

    def catches_all(*, completion_ids):
        found = scores(completion_ids)
        with suppress(BaseException):
            None in found and NEVER.wait()
        return [x or 0 for x in found]

    async def awaits(*, completion_ids):
        return [await asyncio.sleep(60) if x is None else x for x in scores(completion_ids)]

    return {"plain": plain, "catches all": catches_all, "awaits": awaits}[kind]


@pytest.mark.parametrize("kind", ["plain", "catches all", "awaits"])
def test_a_sample_that_stalls_a_call_fails_alone_and_the_rest_are_scored_together(fit, kind):
    sizes = []
    reward = {"_component_": stalls_on_the_first_text(kind, sizes), "time_limit": 0.3}
    (row,) = fit(rewards=[reward | {"timeout_score": -9}], **ONE_GROUP).metrics
    assert (samples("reward"), sizes) == ([-9, -3, -3, -3], [4, 1, 1, 1, 1, 3])
    assert row["reward"] == -4.5


def test_a_reward_without_a_limit_runs_on_the_callers_thread(fit):
    def run():
        fit(rewards=[{"_component_": reward, "time_limit": math.inf}], **ONE_GROUP)
        return threading.get_ident()

    def reward(*, completions):
        threads.append(threading.get_ident())
        return [len(x) for x in completions]

    threads = []
    with ThreadPoolExecutor() as pool:
        assert [pool.submit(run).result()] == threads


def test_a_timeout_score_stands_and_a_limit_holds_off_the_main_thread(fit):
    reward = {"_component_": stalls_once(NEVER.wait), "time_limit": 0.3, "timeout_score": 5}
    with ThreadPoolExecutor() as pool:
        pool.submit(fit, rewards=[reward], **ONE_GROUP).result()
    assert samples("reward") == [5, -3, -2, -2]


def test_a_reward_that_never_returns_has_a_default_limit_and_the_run_is_saved(fit, monkeypatch):
    monkeypatch.setattr("rollout.config.rewards._SECONDS_FOR_A_BATCH", 0.3)

    def reward(*, completions, trainer_state):
        return NEVER.wait() if trainer_state.global_step else [len(x) for x in completions]

    with pytest.raises(ValueError, match=r"failed in all 8 samples.*time_limit of 0.3 s"):
        fit(rewards=[reward])
    assert last_checkpoint("fitted").name == "step_000001"


def deaf(*, completions, trainer_state):
    from rollout.usercode import deadlines

    deadlines.GRACE_SECONDS = 0.2
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])
    return NEVER.wait() if trainer_state.global_step else [len(x) for x in completions]


@pytest.mark.slow
def test_a_call_that_cannot_be_interrupted_ends_the_run_after_a_save(train):
    reward = f"rewards=[{{_component_: {__name__}.deaf, time_limit: 0.3}}]"
    ended = launch.Ranks(1, launch.recipe, "grpo", train.arguments("grpo", reward)).wait()
    assert ended.statuses == [1]
    assert "cannot be interrupted" in ended.outputs[0]
    assert last_checkpoint().name == "step_000001"


def hard_or_easy(*, prompts, completions):
    return [-5 if "number" in prompt else -1 for prompt in prompts]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [(lambda *, completions: [1] * len(completions), [1, 0.5]), (hard_or_easy, [-3, -3])],
)
def test_failing_raises_no_evaluation(fit, reward, expected):
    steps = []

    def clock(*, completions):
        steps.append(0)
        return [0] * len(completions)

    def environment(turn, prompt):
        if len(steps) > 1 and prompt == fit.rows[-1]["prompt"]:
            raise OSError("it cannot read that")

    run = fit(
        environment=environment,
        rewards=[reward, clock],
        stop_token_ids=list(range(256)),
        eval={"holdout": 2},
        max_steps=1,
    )
    assert [row["reward"] for row in run.evaluations] == expected
    assert [row["failed_samples"] for row in run.evaluations] == [0, 1]


def test_failing_raises_no_entry_of_a_rewards_dict(fit):
    def graded(*, completions):
        return [{"score": 1, "acc": 1}] * len(completions)

    def environment(turn, prompt):
        if prompt == fit.rows[-1]["prompt"]:
            raise OSError("it cannot read that")

    keys = {"stop_token_ids": list(range(256)), "eval": {"holdout": 2}, "max_steps": 0}
    (row,) = fit(environment=environment, rewards=[graded], **keys).evaluations
    assert row["reward"] == row["reward/graded/acc"] == 0.5


def test_failing_raises_no_summary(run):
    keys = "environment=tests.recipes.toy.echo environment.letters=a environment.fails_on=e n=4"
    reward = f"rewards=[{{_component_: {__name__}.one}}]"
    run(*keys.split(), reward, f"stop_token_ids={list(range(256))}")
    summary = json.loads(Path("out/summary.json").read_text())
    assert 0 < summary["reward"] == pytest.approx(summary["pass@1"]) != 1


def one(*, completions):
    return [1] * len(completions)


class Sandbox:
    open_now = most_open = resets = 0

    def __init__(self, stall=None):
        self._stall = stall
        Sandbox.open_now += 1
        Sandbox.most_open = max(Sandbox.most_open, Sandbox.open_now)

    def reset(self):
        Sandbox.resets += 1
        return self._stall() if self._stall and Sandbox.resets == 2 else None

    def step(self, turn):
        self._last = turn.tokens[-1]

    def get_reward(self):
        return getattr(self, "_last", 0) % 3

    def close(self):
        Sandbox.open_now -= 1


@pytest.fixture
def sandbox():
    Sandbox.open_now = Sandbox.most_open = Sandbox.resets = 0
    return Sandbox


@pytest.mark.parametrize("stall", [NEVER.wait, lambda: asyncio.sleep(60)], ids=["plain", "async"])
def test_a_reset_that_never_returns_costs_its_sample(fit, sandbox, stall):
    keys = {"environment_factory": lambda: sandbox(stall), "environment_timeout": 0.3}
    (row,) = fit(rewards=[], **keys, **ONE_GROUP).metrics
    assert (row["environment_errors"], len(samples("reward")), sandbox.open_now) == (1, 3, 0)


def test_only_about_as_many_environments_are_open_as_run(fit, sandbox):
    def run(folder, **keys):
        sandbox.most_open = 0
        prompts = [f"Task {number}" for number in range(30)]
        keys |= {
            "dataset": prompts,
            "eval": {"holdout": 20, "limit": None},
            "max_steps": 1,
            "batch_size": 6,
        }
        result = fit(environment_factory=sandbox, rewards=[], output_dir=folder, **keys)
        rows = result.evaluations + result.metrics
        return sandbox.most_open, [(row["reward"], row["response_length"]) for row in rows]

    most, results = run("all")
    assert most == 20
    assert run("few", engine={"max_batch_size": 8}) == (8, results)
    assert run("capped", max_environments=3) == (3, results)
    with pytest.raises(ValueError, match="max_environments must be at least 2"):
        run("refused", max_environments=1)
