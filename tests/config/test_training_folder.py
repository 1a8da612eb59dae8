"""A new folder that starts from another run's checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.runs import history, weights

RESUME = "resume_from_checkpoint=true"


@pytest.fixture
def step_2(train):
    """A checkpoint from the middle of a run of four steps."""
    train("grpo", "save_every_n_steps=2", "keep_checkpoints=9", "seed=null", "output_dir=first")
    return "resume_from_checkpoint=first/checkpoints/step_000002", "seed=null"


def test_a_new_folder_from_a_checkpoint_goes_on_as_its_run_did(train, step_2):
    before = {path: path.read_bytes() for path in Path("first").rglob("*") if path.is_file()}
    train("grpo", *step_2)
    assert history() == history("first")
    torch.testing.assert_close(weights(), weights("first"), atol=0, rtol=0)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_any_checkpoint_can_be_exported(train, step_2):
    train("grpo", *step_2, "max_steps=2")
    saved = load_file("first/checkpoints/step_000002/weights.safetensors")
    exported = load_file("out/policy/model.safetensors")
    assert all(torch.equal(exported[name.removeprefix("policy.")], x) for name, x in saved.items())


def test_a_new_folder_may_change_the_optimizers_settings_and_keeps_them(train, step_2):
    changes = ["optimizer.lr=1e-5", "optimizer.weight_decay=0.5", "optimizer.betas=[0.5,0.9]"]
    train("grpo", *step_2, *changes, "max_steps=3")
    train("grpo", *step_2, *changes, RESUME)
    assert [row["lr"] for row in history()] == [1e-3, 1e-3, 1e-5, 1e-5]
    state = json.loads(Path("out/checkpoints/step_000004/state.json").read_text())
    group = state["optimizer"]["groups"][0]["dict"]
    assert (group["weight_decay"], list(group["betas"]["tuple"])) == (0.5, [0.5, 0.9])


def test_a_new_folder_killed_before_its_first_checkpoint_starts_from_its_origin(train, step_2):
    train("grpo", *step_2, "optimizer.lr=1e-5")
    expected = history()
    for name in ("checkpoints", "policy"):
        shutil.rmtree(Path("out", name))
    train("grpo", *step_2, "optimizer.lr=1e-5", RESUME)
    assert history() == expected


def test_a_wrong_start_from_a_checkpoint_is_named(train, step_2):
    for key, message in [
        ("output_dir=first", "already holds results"),
        ("seed=5", "seed is 5, and was"),
        ("optimizer=torch.optim.SGD", "not its class"),
        ("resume_from_checkpoint=first/checkpoints/step_3", "has step_000002, step_000004"),
    ]:
        assert message in train.fails("grpo", *step_2, key)
    assert not Path("out/metrics.jsonl").exists()
