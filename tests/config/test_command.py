"""The ``rollout`` command."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollout.config.command import main
from tests import tiny
from tests.runs import history, peaks_at_step_two


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def fails(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code
    return capsys.readouterr().err


def exported(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_ls_lists_every_bundled_config(capsys):
    main(["ls"])
    listed = {line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]}
    pinned = (Path(__file__).parents[1] / "fixtures/surface.txt").read_text().splitlines()
    assert listed == {line.split()[1] for line in pinned if line.startswith("--config")}


def test_a_copy_runs_with_a_reward_beside_it_and_replaces_no_file(train, capsys):
    main(["cp", "smollm2/grpo"])
    assert "rollout run grpo --config grpo.yaml" in capsys.readouterr().out
    assert "exists already" in fails(capsys, "cp", "smollm2/grpo")
    assert "Those are smollm2/generate" in fails(capsys, "cp", "smollm2/dpo")
    Path("beside.py").write_text("def size(completions):\n    return list(map(len, completions))")
    keys = train.arguments("grpo", "rewards=[{_component_: beside.size}]")[2:]
    main(["run", "grpo", "--config", "grpo.yaml", *keys])
    assert history()[-1]["reward/size"] > 0


def test_help_lists_a_recipes_keys(capsys):
    with pytest.raises(SystemExit):
        main(["run", "grpo", "--help"])
    assert "importance_cap (2.0): " in capsys.readouterr().out
    assert "name one of the recipes" in fails(capsys, "run", "--config", "smollm2/grpo")


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        (
            "grpo",
            ["dtype=bf16", "fp32_master_weights=true", "enable_activation_checkpointing=true"],
        ),
        ("grpo", ["lora.rank=2"]),
        ("ppo", ["lora.rank=2", "policy_model=rollout.hub.torchtune_model"]),
    ],
)
def test_an_export_is_the_runs_own_and_needs_no_data(train, recipe, keys, capsys):
    train(recipe, *keys, "optimizer.lr=1e-2", "max_steps=2")
    Path("data.jsonl").unlink()
    main(["export", "out", "new/folder"])
    torch.testing.assert_close(exported("new/folder"), exported("out/policy"), atol=0, rtol=0)
    assert "exists already" in fails(capsys, "export", "out", "new/folder")
    assert "needs a run with keep_best" in fails(capsys, "export", "out", "other", "--best")
    assert "unknown config key lora.r" in fails(capsys, "export", "out", "other", "lora.r=4")
    assert "there is no checkpoint in" in fails(capsys, "export", "nowhere", "other")


def test_the_best_checkpoint_is_exported(train):
    keys = [f"rewards=[{{_component_: {peaks_at_step_two.__module__}.peaks_at_step_two}}]"]
    keys += ["keep_best=reward", "eval.holdout=2", "eval.every_n_steps=1"]
    train("grpo", *keys)
    train("grpo", *keys, "max_steps=2", "output_dir=short")
    main(["export", "out", "best", "--best"])
    torch.testing.assert_close(exported("best"), exported("short/policy"), atol=0, rtol=0)


def test_a_checkpoint_of_version_1_is_exported(train, folder):
    run = Path(__file__).parents[1] / "fixtures/train-v1/out"
    tiny.llama(vocab=tiny.BYTE_VOCAB, width=8).save_pretrained("model")
    main(["export", str(run), "old", f"tokenizer.name={folder}"])
    saved = load_file(run / "checkpoints/step_000002/weights.safetensors")
    assert torch.equal(exported("old")["model.norm.weight"], saved["policy.norm.scale"])
