"""A run loses nothing that it has done, and trusts nothing that is damaged."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollout.trainer.updater import Updater
from tests import tiny
from tests.runs import history, last_checkpoint, rewards

RESUME = "resume_from_checkpoint=true"


def spike(optimizer, at):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e33 if step == at - 1 else 1)


def checkpoints(output="out"):
    return sorted(int(path.name[5:]) for path in Path(output, "checkpoints").glob("step_*"))


@pytest.mark.parametrize("every", [1, 2, 5])
def test_a_diverged_run_keeps_a_usable_checkpoint_and_can_go_on_from_it(train, every):
    keys = ["ppo_batch_size=8", "keep_checkpoints=1", "max_steps=8"]
    schedule = f"lr_scheduler={{_component_: {__name__}.spike, at: {6 if every == 5 else 5}}}"
    message = train.fails("grpo", *keys, schedule, f"save_every_n_steps={every}")
    usable = Path(re.search(r"resume_from_checkpoint=(\S+)", message)[1])
    assert usable.name == ("step_000005" if every == 5 else "step_000004")
    assert max(x.abs().max() for x in load_file(usable / "weights.safetensors").values()) < 100
    train("grpo", *keys, f"resume_from_checkpoint={usable}", "output_dir=again")
    assert [row["step"] for row in history("again")] == list(range(1, 9))
    assert checkpoints("again") == [8]


@pytest.mark.parametrize("factor", [torch.nan, 1e8, 1e30])
def test_a_last_update_that_ruins_the_policy_deletes_nothing(train, monkeypatch, factor):
    """Huge weights need not give NaN: a norm whose sum of squares overflows gives zeros."""
    real = Updater.update

    def ruining(self):
        metrics = real(self)
        if self.updates == 3:
            for weight in self.weights.values():
                if weight.ndim == 2:
                    weight.data.mul_(factor)
        return metrics

    monkeypatch.setattr(Updater, "update", ruining)
    keys = ["ppo_batch_size=8", "keep_checkpoints=1", "save_every_n_steps=2", "max_steps=3"]
    assert "NaN" in train.fails("grpo", *keys)
    assert 2 in checkpoints()
    assert not Path("out/policy").exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_checksum_refuses_a_damaged_checkpoint_and_names_the_one_before(train, name):
    keys = ["keep_checkpoints=2", "save_every_n_steps=1"]
    train("grpo", *keys, "max_steps=2")
    path = Path("out/checkpoints/step_000002", name)
    data = path.read_bytes()
    middle = len(data) // 2
    with_zeros = data[:middle] + bytes(4096) + data[middle + 4096 :]
    path.write_bytes(
        data.replace(b'"updates": 4', b'"updates": 9') if "json" in name else with_zeros
    )
    message = train.fails("grpo", *keys, RESUME)
    assert re.search(f"step_000002 is damaged.*checksum of {name}.*step_000001", message)
    assert len(history()) == 2


def test_a_resume_says_which_steps_the_metrics_lack(train, capsys):
    train("grpo", "max_steps=3")
    path = Path("out/metrics.jsonl")
    path.write_text(path.read_text()[: len(path.read_text().splitlines()[0]) + 20])
    train("grpo", RESUME)
    assert "metrics.jsonl lacks steps 2 to 3" in capsys.readouterr().err
    assert [row["step"] for row in history()] == [1, 4]


def test_a_run_killed_before_its_first_checkpoint_starts_again_at_any_interval(train):
    train("grpo", "max_steps=3", "save_every_n_steps=10")
    expected = history()
    for name in ("checkpoints", "policy"):
        shutil.rmtree(Path("out", name))
    train("grpo", "max_steps=3", "save_every_n_steps=1", RESUME)
    assert history() == expected


def test_a_reward_that_fails_after_a_checkpoint_leaves_both(train, monkeypatch):
    """The newest has not proved usable until an update follows it."""
    monkeypatch.setenv("TROUBLE", "nan 4")
    keys = [rewards("noisy", "trouble"), "keep_checkpoints=1", "save_every_n_steps=2"]
    train.fails("grpo", *keys)
    assert checkpoints() == [2, 3]
    monkeypatch.delenv("TROUBLE")
    train("grpo", *keys, RESUME)
    assert checkpoints() == [4]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("source", ["transformers", "torchtune", "resume"])
def test_no_file_of_weights_runs_its_pickle(train, source):
    tiny.llama(vocab=tiny.BYTE_VOCAB).config.save_pretrained("bad")
    path, keys = Path("bad/pytorch_model.bin"), [f"tokenizer.name={train.folder}"]
    if source == "transformers":
        keys += ["policy_model.name=bad"]
    elif source == "torchtune":
        keys += [
            "checkpointer={_component_: torchtune.training.FullModelHFCheckpointer, "
            "checkpoint_dir: bad, checkpoint_files: [pytorch_model.bin], model_type: LLAMA3_2}"
        ]
    else:
        train("grpo", "max_steps=1")
        path, keys = last_checkpoint() / "optimizer.safetensors", ["resume_from_checkpoint=true"]
    torch.save({"weight": Trap()}, path)
    train.fails("grpo", *keys)
    assert not Path("ran").exists()
    with path.open("rb") as file:
        torch.load(file, weights_only=False)
    assert Path("ran").exists(), "the trap works"
