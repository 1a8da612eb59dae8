"""A fault in the user's own code is shown with its traceback, and bad input without one."""

import re
from pathlib import Path

import pytest

import rollout
from tests.runs import history


def inner_helper():
    return int("not a number")


def faulty_reward(*, completions):
    return inner_helper()


def reward_that_misuses_our_api(*, completions):
    return rollout.score(None, None)


class FaultyRewardSetUp:
    def __init__(self):
        inner_helper()


class FaultyLoss:
    def __call__(self, *_, **__):
        return len(inner_helper)


def faulty_environment(turn):
    return inner_helper()


async def faulty_coroutine(turn):
    return inner_helper()


def flaky_environment(turn):
    return inner_helper() if turn.index % 2 else None


def shown_on_failure(train, recipe, *keys):
    with pytest.raises(SystemExit) as stop:
        train(recipe, "max_generated_tokens=60", *keys)
    assert stop.value.code == 1
    return train.capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "frame"),
    [
        (f"rewards.0={__name__}.faulty_reward", "faulty_reward"),
        (f"rewards.0={__name__}.reward_that_misuses_our_api", "reward_that_misuses_our_api"),
        (f"rewards.0={__name__}.FaultyRewardSetUp", "__init__"),
        (f"loss={{_component_: {__name__}.FaultyLoss}}", "__call__"),
        (f"environment={__name__}.faulty_environment", "faulty_environment"),
        (f"environment={__name__}.faulty_coroutine", "faulty_coroutine"),
    ],
)
def test_a_fault_in_the_users_code_keeps_its_traceback(train, key, frame):
    shown = shown_on_failure(train, "ppo", "~loss", key)
    assert "Traceback (most recent call last)" in shown
    assert f", in {frame}\n" in shown
    assert shown.splitlines()[-1].startswith("error: ")


def test_an_environment_that_fails_at_every_step_shows_its_traceback_once(train):
    train("grpo", f"environment={__name__}.flaky_environment", "max_generated_tokens=60")
    assert all(row["environment_errors"] for row in history())
    assert train.capsys.readouterr().err.count(", in inner_helper\n") == 1


def test_a_fault_of_ours_is_not_passed_off_as_bad_input(train, monkeypatch):
    monkeypatch.setattr("rollout.trainer.updater.Updater.update", lambda _: inner_helper())
    with pytest.raises(ValueError, match="not a number"):
        train("grpo")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("n=0 num_steps=100", "error: n must be at least"),
        ("batch_size=0 num_steps=100", "error: batch_size must be at least 1"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("policy_model.name=./absent", "there is no such folder"),
        ("rewards.first.weight=1", "rewards.first.weight"),
    ],
)
def test_bad_input_has_no_traceback(train, recipe, keys, message):
    shown = shown_on_failure(train, recipe, *keys.split())
    assert "Traceback" not in shown
    assert message in shown


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer.betas=[0.9]",
        "optimizer.betas=[0.9,0.9,0.9]",
        "lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau",
        "lr_scheduler=torch.optim.lr_scheduler.OneCycleLR lr_scheduler.max_lr=1 "
        "lr_scheduler.total_steps=5",
        "loss.epsilon=null",
        "cudnn_deterministic_mode=[1]",
    ],
)
def test_a_value_that_a_library_cannot_use_is_one_line_before_the_model_loads(train, keys):
    shown = shown_on_failure(train, "ppo", *keys.split(), "policy_model.name=./absent")
    assert shown.startswith("error: " + re.split("[.=]", keys)[0])
    assert "Traceback" not in shown


def nested(depth):
    return "[" * depth + "]" * depth


def test_a_config_nested_too_deep_is_one_line_with_its_place(run, fails, capsys):
    Path("deep.yaml").write_text(f"n: 1\nstop_strings: {nested(5000)}")
    with pytest.raises(SystemExit):
        run(config="deep.yaml")
    assert (
        capsys.readouterr().err
        == "error: deep.yaml, line 2: it is nested more than 32 levels deep\n"
    )
    for override in (f"stop_strings={nested(5000)}", "model" + ".a" * 5000 + "=1"):
        assert re.fullmatch("error: config key .{,100} more than 32 levels deep", fails(override))


def test_all_mistyped_keys_are_named_at_once(train, capsys):
    keys = ["temprature", "dataset.colum", "optimizer.lrr", "optimizer.ep", "rewards.0.wieght"]
    with pytest.raises(SystemExit):
        train("grpo", *(f"{key}=1" for key in keys))
    assert sorted(re.findall(r"unknown config key (\S+)\. ", capsys.readouterr().err)) == sorted(
        keys
    )


@pytest.mark.parametrize(
    ("key", "typed", "quoted", "meant"),
    [
        ("negative_prompts", "???", r"\???", "???"),
        ("negative_prompts", "${a}", r"\${a}", "${a}"),
        ("stop_strings", '["???"]', r"['\???']", ["???"]),
        ("stop_strings", '["${"]', r"['\${']", ["${"]),
    ],
)
def test_text_that_omegaconf_reserves_gets_advice_that_works(run, fails, key, typed, quoted, meant):
    from rollout.recipes.generate import Config

    from rollout.config.reading import load_config

    message = fails(f"{key}={typed}", "guidance_scale=2")
    assert re.search(rf"config key {key}.* write \\(\?\?\?|\$\{{) ", message)
    run(f"{key}={quoted}", "guidance_scale=2")
    config = load_config(Config, "out/config.yaml", [])
    assert (vars(config.sampling) | vars(config))[key] == meant
    run(f"{key}={quoted}", "guidance_scale=2", "resume_from_checkpoint=true")
