"""A run loses nothing that it has done, and trusts nothing that is damaged."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rollout.trainer.updater import Updater
from tests import oracle, tiny
from tests.recipes.conftest import history, rewards, weights

FIXTURES = Path(__file__).parents[1] / "fixtures"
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


@pytest.mark.parametrize("modules", ["[lm_head]", "[q_proj]"])
def test_an_adapter_on_a_tied_head_is_exported_as_it_was_trained(train, tokenizer, modules):
    import peft

    tiny.hf("llama", vocab_size=tiny.BYTE_VOCAB, tie_word_embeddings=True).save_pretrained("tied")
    tokenizer.save_pretrained("tied")
    keys = ["policy_model.name=tied", "lora.rank=4", f"lora.modules={modules}", "optimizer.lr=0.05"]
    train("grpo", *keys, "max_steps=2")
    exported, base = map(AutoModelForCausalLM.from_pretrained, ("out/policy", "tied"))
    before = oracle.logprobs(base, [1, 2], [3, 4, 5])
    trained = oracle.logprobs(
        peft.PeftModel.from_pretrained(base, "out/policy/adapter"), [1, 2], [3, 4, 5]
    )
    assert (trained - before).abs().max() > 0.01
    assert (trained - oracle.logprobs(exported, [1, 2], [3, 4, 5])).abs().max() < 1e-3
    assert exported.config.tie_word_embeddings == (modules == "[q_proj]")


@pytest.mark.parametrize("lora", [["lora.rank=4"], []])
def test_a_buffer_that_bf16_rounds_does_not_fail_the_export(train, tokenizer, lora):
    """Gemma scales its embeddings by the square root of 72 here, which bf16 rounds to 8.5."""
    sizes = {"vocab_size": tiny.BYTE_VOCAB, "hidden_size": 72}
    tiny.hf("gemma2", tie_word_embeddings=False, **sizes).save_pretrained("gemma")
    tokenizer.save_pretrained("gemma")
    train("grpo", "policy_model.name=gemma", "dtype=bf16", "max_steps=1", *lora)
    assert Path("out/policy/model.safetensors").exists()


def with_other_rotary_base(name):
    from rollout import hub

    model = hub.torchtune_model(name)
    model.transformers_config.rope_parameters["rope_theta"] *= 4
    return model


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_export_that_differs_from_the_trained_policy_is_not_called_done(train, dtype):
    model = f"policy_model={__name__}.with_other_rotary_base"
    assert "nats off" in train.fails("grpo", model, "max_steps=1", f"dtype={dtype}")
    assert not Path("out/policy").exists()
    assert Path("out/policy_unverified/model.safetensors").exists()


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


def test_an_evaluation_on_the_training_prompts_is_refused(train):
    assert "a file has no splits" in train.fails("grpo", "eval.split=test", "dataset.limit=2")
    assert "also held out" in train.fails("grpo", "eval.source=./data.jsonl", "dataset.limit=2")


def test_a_run_killed_before_its_first_checkpoint_starts_again_at_any_interval(train):
    train("grpo", "max_steps=3", "save_every_n_steps=10")
    expected = history()
    for name in ("checkpoints", "policy"):
        shutil.rmtree(Path("out", name))
    train("grpo", "max_steps=3", "save_every_n_steps=1", RESUME)
    assert history() == expected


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
    from rollout.config.env_hashes import changed_keys

    folder = FIXTURES / "env-hashes-v1"
    assert changed_keys({"a.b": "one"}, folder) == []
    assert changed_keys({"a.b": "two"}, folder) == ["a.b"]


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
        ("temperature=0.5", "temperature is 0.5, and was 1.0"),
        ("optimizer=torch.optim.SGD", "not its class"),
        ("resume_from_checkpoint=first/checkpoints/step_3", "has step_000002, step_000004"),
    ]:
        assert message in train.fails("grpo", *step_2, key)
    assert not Path("out/metrics.jsonl").exists()


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_saved_files_follow_the_umask(train, umask, mode):
    before = os.umask(umask)
    try:
        train("grpo", "max_steps=1", "lora.rank=2")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(x.stat().st_mode) for x in Path("out").rglob("*.safetensors")} == {mode}


def test_a_reward_that_fails_after_a_checkpoint_leaves_both(train, monkeypatch):
    """The newest has not proved usable until an update follows it."""
    monkeypatch.setenv("TROUBLE", "nan 4")
    keys = [rewards("noisy", "trouble"), "keep_checkpoints=1", "save_every_n_steps=2"]
    train.fails("grpo", *keys)
    assert checkpoints() == [2, 3]
    monkeypatch.delenv("TROUBLE")
    train("grpo", *keys, RESUME)
    assert checkpoints() == [4]
