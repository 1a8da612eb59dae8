"""However a run ends, it goes on as if it had not."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollout.trainer.updater import Updater
from tests import marks, tiny
from tests.recipes import agents
from tests.runs import history, last_checkpoint, rewards, weights

pytestmark = pytest.mark.slow

SCHEDULE = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
KEYS = (
    rewards("noisy", "trouble"),
    *(f"lr_scheduler={SCHEDULE}", "lr_scheduler.num_warmup_steps=2", "ppo_epochs=2"),
    *("max_steps=5", "save_every_n_steps=2", "seed=3"),
)
RESUME = "resume_from_checkpoint=true"
ROOT = Path(__file__).parents[2]


def assert_equals_unbroken(output="out"):
    assert history(output) == history("unbroken")
    assert len(history(output)) == 5
    for name in ("weights.safetensors", "optimizer.safetensors", "state.json"):
        ours, theirs = (last_checkpoint(each) / name for each in (output, "unbroken"))
        assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("trouble", "status", "message"),
    [
        ("SIGINT 4", 130, "add output_dir=out resume_from_checkpoint=true"),
        ("SIGTERM 4", 143, "Interrupted"),
        marks.slow(
            "nan 4", 1, "the reward trouble must be a finite number, and is nan for the completion"
        ),
        marks.slow("short 4", 1, "the reward trouble must return a list of 8"),
        ("raise 4", 1, "the reward trouble raised KeyError"),
    ],
)
def test_a_stopped_run_keeps_its_last_step(train, recipe, trouble, status, message, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    train(recipe, *KEYS, "output_dir=unbroken")
    monkeypatch.setenv("TROUBLE", trouble)
    assert message in train.fails(recipe, *KEYS, status=status)
    assert last_checkpoint().name == "step_000003"
    monkeypatch.delenv("TROUBLE")
    train(recipe, *KEYS, RESUME)
    assert_equals_unbroken()
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(("signals", "saved"), [(1, "step_000003"), (2, "step_000002")])
def test_ctrl_c_waits_for_an_update_and_a_second_does_not(train, signals, saved, monkeypatch):
    keys, real = (*KEYS, "lora.rank=2", "dtype=bf16", "fp32_master_weights=true"), Updater.update
    train("ppo", *keys, "output_dir=unbroken")

    def update(self):
        for _ in range(signals * (self.updates == 9)):  # the second of the third step's four
            signal.raise_signal(signal.SIGINT)
        return real(self)

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", update)
        train.fails("ppo", *keys, status=130)
    assert last_checkpoint().name == saved
    train("ppo", *keys, RESUME)
    assert_equals_unbroken()


@pytest.mark.parametrize("call", [1, 2, 3, 4, 5, 8])
def test_evaluations_are_neither_lost_nor_doubled(train, call, monkeypatch):
    keys = *KEYS, "eval.holdout=2", "eval.every_n_steps=2"
    train("grpo", *keys, "output_dir=unbroken")
    monkeypatch.setenv("TROUBLE", f"SIGINT {call}")
    train.fails("grpo", *keys, status=130)
    monkeypatch.delenv("TROUBLE")
    train("grpo", *keys, RESUME)
    assert_equals_unbroken()
    assert history(name="eval") == history("unbroken", "eval")
    assert [row["step"] for row in history(name="eval")] == [0, 2, 4, 5]


def test_a_killed_process_resumes(train):
    keys = *KEYS, rewards("noisy", "sleep_at")
    train("ppo", *keys, "rewards.1.call=0", "output_dir=unbroken")
    command = [Path(sys.executable).with_name("tune"), "run", "rollout/recipes/ppo"]
    command += train.arguments("ppo", *keys, "rewards.1.call=4")
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        try:
            while not Path("reached").exists() and process.poll() is None:
                time.sleep(0.05)
            assert "another run" in train.fails("ppo", *keys, "rewards.1.call=0", RESUME)
        finally:
            process.kill()
    assert (len(history()), last_checkpoint().name) == (3, "step_000002")
    with open("out/metrics.jsonl", "a") as file:
        file.write('{"version": 1, "st')
    train("ppo", *keys, "rewards.1.call=0", RESUME)
    assert_equals_unbroken()


def test_a_drawn_seed_is_kept_and_the_saved_config_repeats_the_run(train, recipe):
    train(recipe, "seed=null", "max_steps=2", "output_dir=unbroken")
    train(recipe, "seed=null", "max_steps=5", "output_dir=unbroken", RESUME)
    train.command(recipe, ["--config", "unbroken/config.yaml", "output_dir=out"])
    assert_equals_unbroken()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "already holds results"),
        ([RESUME, "batch_size=2"], "batch_size is 2, and was 4"),
        ([RESUME, "optimizer.eps=0.1"], "optimizer.eps is 0.1, and was None"),
        ([RESUME, "lr_scheduler=torch.optim.lr_scheduler.LinearLR"], "lr_scheduler._component_"),
        ([RESUME, "dataset.source=other.txt"], "prompts are not those of"),
        ([RESUME, "output_dir=typo"], "there is no typo/metrics.jsonl"),
    ],
)
def test_results_are_never_replaced_or_mixed(train, keys, message):
    Path("other.txt").write_text("Another prompt")
    train("grpo", "max_steps=1")
    files = {path: path.read_bytes() for path in Path("out").rglob("*.*") if path.is_file()}
    assert message in train.fails("grpo", *keys)
    assert files == {path: path.read_bytes() for path in files}


def test_a_run_whose_checkpoints_are_gone_is_not_started_again(train):
    train("grpo", "save_every_n_steps=2")
    before = history()
    for removed in ("checkpoints", "policy"):
        shutil.rmtree(Path("out", removed))
        assert "no checkpoint" in train.fails("grpo", "save_every_n_steps=2", RESUME)
    assert history() == before


def test_a_failure_before_a_steps_first_update_keeps_the_step_before(train, monkeypatch):
    real = Updater.backward
    spoil = lambda self, loss: real(self, loss * (torch.nan if self.updates == 6 else 1))  # noqa: E731
    monkeypatch.setattr(Updater, "backward", spoil)
    assert "diverged" in train.fails("grpo")
    assert last_checkpoint().name == "step_000003"


def test_only_the_newest_checkpoints_are_kept(train):
    train("grpo", "save_every_n_steps=1", "keep_checkpoints=2")
    assert sorted(os.listdir("out/checkpoints")) == ["step_000003", "step_000004"]


def test_a_run_stored_in_format_1_resumes(train, tokenizer):
    """The fixture is two steps of PPO. ``next.safetensors`` has the weights after the third."""
    shutil.copytree(ROOT / "tests/fixtures/train-v1", ".", dirs_exist_ok=True)
    tiny.llama(vocab=tiny.BYTE_VOCAB, width=8).save_pretrained("model")
    tokenizer.save_pretrained("model")
    before = history()
    train.command("ppo", ["--config", "out/config.yaml", "max_steps=3", RESUME])
    assert history()[:2] == before
    assert [row["step"] for row in history(name="eval")] == [0, 2, 3]
    torch.testing.assert_close(weights(), load_file("next.safetensors"), atol=1e-5, rtol=1e-4)


def test_a_resume_knows_that_the_agent_returns_numbers(fit):
    def agent(episode, prompt):
        agents.talk(episode, prompt, calls=1)
        return -5 if prompt == "first" else None

    def without_numbers(episode, prompt):
        agents.talk(episode, prompt, calls=1)

    keys = {"dataset": ["first", "second"], "shuffle": False, "batch_size": 1}
    fit(agent=agent, max_steps=1, **keys)
    keys |= {"max_steps": 2, "resume_from_checkpoint": True}
    with pytest.raises(ValueError, match="all 2 samples: the agent returned no number"):
        fit(agent=agent, **keys)
    assert fit(agent=without_numbers, **keys).metrics[1]["failed_samples"] == 0
