"""A run leaks no secret."""

import re
import stat
import sys
from pathlib import Path

import pytest

from rollout.config import saved
from rollout.config.secrets import secrets_in, without_secrets


@pytest.mark.parametrize(
    "spelling",
    [
        "${oc.env:KEY}",
        "x${ oc.env:KEY }",
        "${oc.decode:${oc.env:KEY}}",
        "${oc.${rewards.0.name}:KEY}",
    ],
)
def test_no_file_of_a_run_holds_a_secret(train, spelling, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    keys = ["rewards.0.name=env", f"stop_strings=['{spelling}']", "guidance_scale=2"]
    train("grpo", "max_steps=1", *keys, "negative_prompts=${stop_strings.0}")
    assert "KEY" in Path("out/config.yaml").read_text()
    assert not [x for x in Path("out").rglob("*") if x.is_file() and b"hunter2" in x.read_bytes()]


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


FIXTURES = Path(__file__).parents[1] / "fixtures"


RESUME = "resume_from_checkpoint=true"


def test_a_changed_environment_variable_is_refused_and_stays_secret(train, monkeypatch):
    keys = ["dataset.system_prompt=${oc.env:HINT}", "dataset.chat=true"]
    keys += ["rewards.0.name=${oc.env:NAME}"]  # which may change
    monkeypatch.setenv("HINT", "hunter2")
    monkeypatch.setenv("NAME", "a")
    train("grpo", *keys, "max_steps=1")
    monkeypatch.setenv("HINT", "hunter3")
    monkeypatch.setenv("NAME", "b")
    message = train.fails("grpo", *keys, "max_steps=2", RESUME)
    assert re.search("dataset.system_prompt is .*HINT.* another value", message)
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert not any(b"hunter" in text for text in [message.encode(), *map(Path.read_bytes, files)])
    monkeypatch.setenv("HINT", "hunter2")
    Path("out").rename("moved")
    train("grpo", *keys, "max_steps=2", RESUME, "output_dir=moved")


def test_environment_hashes_of_version_1_open():
    """The file holds the value ``"one"`` under the key ``a.b``."""
    from rollout.config.secrets import changed_variables

    folder = FIXTURES / "env-hashes-v1"
    assert changed_variables({"a.b": "one"}, folder) == []
    assert changed_variables({"a.b": "two"}, folder) == ["a.b"]


def test_a_difference_between_ranks_is_named_without_its_secrets(monkeypatch):
    first, second = ({"rewards": [{"api_key": key}]} for key in ("hunter2", "hunter3"))
    monkeypatch.setattr(saved, "all_gather", lambda own, _: [own, own | second])
    with pytest.raises(ValueError, match=r"rewards is .* on rank 1") as refusal:
        saved.require_same_on_all_ranks(first, False, None)
    assert "hunter" not in str(refusal.value)
