"""A run that cannot fit is refused by the key to change."""

import re

import pytest
from rollout.recipes import generate

from rollout.config import cli


def test_an_absurd_lora_rank_is_refused_by_name(train):
    assert re.search(r"lora.rank \(10+\) needs over", train.fails("grpo", f"lora.rank={10**9}"))


@pytest.mark.parametrize("key", ["n", "batch_size"])
def test_a_step_that_cannot_fit_is_refused(train, key):
    message = train.fails("grpo", f"{key}={10**10}")
    assert "GB beside the weights. Lower batch_size, n or max_generated_tokens" in message


def test_rows_that_no_disk_can_hold_are_refused_before_the_model_loads(train, capsys):
    keys = ["--config", "smollm2/generate", "model.name=./absent", f"n={10**15}"]
    with pytest.raises(SystemExit):
        cli.run(generate.generate, generate.Config, keys)
    assert "Lower n or dataset.limit" in capsys.readouterr().err
