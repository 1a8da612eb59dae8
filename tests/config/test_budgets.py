"""A run fixes its budgets once, and splits its passes by tokens."""

from pathlib import Path

import pytest
import torch
import yaml

from rollout.engine import budget
from rollout.scoring import score as scoring
from tests.runs import history, weights


def saved_budgets(output="out"):
    return yaml.safe_load(Path(output, "config.yaml").read_text())["budgets"]


@pytest.fixture
def free_bytes(monkeypatch):
    """Sets the memory that budgets are planned with, as other programs on a GPU would."""
    return lambda count: monkeypatch.setattr(budget, "spare_memory", lambda model: count)


@pytest.fixture
def pass_tokens(monkeypatch):
    found, real = [], scoring.Packing

    def packing(*arguments):
        result = real(*arguments)
        found.append(len(result.tokens))
        return result

    monkeypatch.setattr(scoring, "Packing", packing)
    return found


def test_passes_keep_to_the_budget_and_give_the_same_update(train, recipe, pass_tokens):
    keys = ["max_steps=1", "optimizer={_component_: torch.optim.SGD, lr: 0.1}"]
    train(recipe, *keys)
    assert max(pass_tokens) > 30
    pass_tokens.clear()
    train(recipe, *keys, "max_tokens_per_pass=30", "output_dir=split")
    assert max(pass_tokens) <= 30
    torch.testing.assert_close(weights("split"), weights(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_rerun_and_a_resume_have_the_same_bits_with_other_free_memory(
    train, free_bytes, pass_tokens
):
    free_bytes(1_000_000)
    train("grpo")
    assert max(pass_tokens) <= saved_budgets()["max_tokens_per_pass"] < 40
    train("grpo", "output_dir=resumed", "max_steps=2")
    free_bytes(10**9)
    train("grpo", "output_dir=resumed", "resume_from_checkpoint=true")
    train.command("grpo", ["--config", "out/config.yaml", "output_dir=rerun"])
    for output in ("resumed", "rerun"):
        assert saved_budgets(output) == saved_budgets()
        assert history(output) == history()
        torch.testing.assert_close(weights(output), weights(), atol=0, rtol=0)
    train("grpo", "output_dir=fresh")
    assert history("fresh") != history()


def test_generate_keeps_its_budgets_unless_the_model_has_changed(run, free_bytes):
    free_bytes(400_000)
    run()
    free_bytes(10**9)
    run("output_dir=rerun", config="out/config.yaml")
    run("output_dir=half", "dtype=bf16", config="out/config.yaml")
    assert saved_budgets("rerun") == saved_budgets()
    assert Path("rerun/rollouts.jsonl").read_text() == Path("out/rollouts.jsonl").read_text()
    assert saved_budgets()["max_batch_size"] == 3 < saved_budgets("half")["max_batch_size"]
