"""A full disk, files that would run code, hostile text, secrets and sizes."""

import json
import re
import resource
from pathlib import Path

import pytest
import torch
from rollout.recipes import generate

from rollout.config import cli
from tests import tiny
from tests.recipes.conftest import history, last_checkpoint, weights

HOSTILE = "\x1b[2J\x1b]0;title\x07\r\x9b\N{RIGHT-TO-LEFT OVERRIDE}<img src=x>"


def test_a_write_that_the_system_refuses_leaves_the_last_checkpoint_to_resume(train):
    train("grpo", "output_dir=whole")
    train("grpo", "max_steps=2", "keep_checkpoints=1")
    again = "resume_from_checkpoint=true", "keep_checkpoints=1"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (last_checkpoint() / "weights.safetensors").stat().st_size + 100  # and no optimizer
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        message = train.fails("grpo", *again)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write out/checkpoints/step_000004" in message
    assert [path.name for path in Path("out/checkpoints").iterdir()] == ["step_000002"]
    train("grpo", *again)
    assert history() == history("whole")
    torch.testing.assert_close(weights(), weights("whole"), atol=0, rtol=0)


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


def hostile_tool(turn):
    if turn.index % 2:
        raise OSError(HOSTILE)
    return None if turn.number else HOSTILE


def hostile_reward(*, completions):
    raise RuntimeError(HOSTILE)


@pytest.mark.parametrize("logger", ["StdoutLogger", "DiskLogger"])
def test_no_text_reaches_the_terminal_or_a_log_as_a_control_code(train, logger, capsys):
    Path("data.jsonl").write_text("\n".join(json.dumps(HOSTILE + x) for x in "abcde"))
    keys = [f"metric_logger=torchtune.training.metric_logging.{logger}", "max_steps=1"]
    keys += [f"environment={__name__}.hostile_tool", "max_generated_tokens=50", "eval.holdout=1"]
    train("grpo", *keys, r'rewards.0.name="\e[2J"')
    shown = "".join(capsys.readouterr())
    shown += train.fails("grpo", "output_dir=new", f"rewards.0={__name__}.hostile_reward")
    shown += "".join(path.read_text() for path in Path("out/logs").glob("*.txt"))
    assert shown.count(r"\x1b]0;title\x07\r") > 4
    lines = re.split(r"[\r\n\t]|\x1b\[A", shown)  # progress bars move the cursor
    assert [line for line in lines if not line.isprintable()] == []


def test_a_table_holds_markup_as_text(train):
    Path("data.jsonl").write_text(json.dumps(HOSTILE))
    logger = "metric_logger=torchtune.training.metric_logging.WandBLogger"
    train("grpo", "max_steps=1", logger, "metric_logger.mode=offline")
    (path,) = Path("out/logs").glob("wandb/offline-run-*/files/media/*/*")
    table = json.loads(path.read_text())
    assert {row[table["columns"].index("prompt")] for row in table["data"]} == {HOSTILE}
    assert all(isinstance(cell, str | float | int) for row in table["data"] for cell in row)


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


@pytest.mark.parametrize("key", ["n", "batch_size"])
def test_a_step_that_cannot_fit_is_refused(train, key):
    message = train.fails("grpo", f"{key}={10**10}")
    assert "GB beside the weights. Lower batch_size, n or max_generated_tokens" in message


def test_rows_that_no_disk_can_hold_are_refused_before_the_model_loads(train, capsys):
    keys = ["--config", "smollm2/generate", "model.name=./absent", f"n={10**15}"]
    with pytest.raises(SystemExit):
        cli.run(generate.generate, generate.Config, keys)
    assert "Lower n or dataset.limit" in capsys.readouterr().err
