"""One command that starts and restarts, and a new run from a checkpoint."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from tests.distributed import launch
from tests.pages import blocks
from tests.runs import assert_same_run, history, last_checkpoint, lines, wandb_records, weights

FROM_FIRST = ["resume_from_checkpoint=first", "max_steps=4"]
LOGGED = ["log_samples_every_n_steps=1"]


def prompts(output, steps):
    return [x["prompt"] for x in lines(f"{output}/samples.jsonl") if x["step"] in steps]


def test_a_second_stage_has_twice_the_length_and_the_firsts_optimizer(train, recipe, capsys):
    keys = ["stop_token_ids=[]", "kl_coeff=0.1", "eval.holdout=1"]
    train(recipe, *keys, "output_dir=first", "max_steps=2")
    longer = ["max_generated_tokens=12", "batch_size=2", "n=3", "top_p=0.9", "ppo_batch_size=null"]
    longer += ["kl_coeff=0.2", "optimizer.lr=0", "optimizer.betas=[0.99999999,0.99999999]"]
    train(recipe, *keys, *FROM_FIRST, *longer)
    printed = capsys.readouterr().out
    assert "max_generated_tokens is 12, and was 6\n" in printed
    assert "kl_coeff is 0.2, and was 0.1\n" in printed
    assert [x["response_length"] for x in history()] == [6, 6, 12, 12]
    assert history()[2]["kl"] != 0  # the reference is still the first stage's
    assert [(x["step"], x["response_length"]) for x in history(name="eval")] == [
        (0, 6),
        (2, 12),
        (4, 12),
    ]
    before, after = weights("first", "optimizer"), weights(name="optimizer")
    for key, moment in before.items():  # with these betas, the second stage hardly moves them
        expected = moment + 2 if key.endswith("/step") else moment
        torch.testing.assert_close(after[key], expected, rtol=1e-3, atol=1e-6)


def test_a_schedule_ends_with_the_run_when_a_stage_has_more_updates_a_step(train):
    keys = ["lr_scheduler=transformers.get_linear_schedule_with_warmup"]
    keys += ["lr_scheduler.num_warmup_steps=0"]
    train("grpo", *keys, "output_dir=first", "max_steps=2", "ppo_batch_size=8")
    second = [*keys, *FROM_FIRST, "ppo_batch_size=2"]  # 2 updates so far, and 8 to come
    train("grpo", *second, "save_every_n_steps=1", "keep_checkpoints=2")
    assert [x["lr"] for x in history()[2:]] == pytest.approx([1e-3 * 8 / 10, 1e-3 * 4 / 10])
    shutil.copytree("out", "unbroken")
    shutil.rmtree(last_checkpoint())
    train("grpo", *second)  # the same command, as after a pre-emption
    assert_same_run("out", "unbroken")


def test_a_part_that_stays_goes_on_and_a_new_one_starts(train, capsys):
    for name in "abc":
        Path(f"{name}.txt").write_text("\n".join(f"{name}{i}" for i in range(9)))
    keys = [
        *LOGGED,
        "shuffle=false",
        "batch_size=2",
        "ppo_batch_size=null",
        "partial_rollouts=false",
    ]
    train("grpo", *keys, "output_dir=first", "max_steps=2", "datasets={a: a.txt, b: b.txt}")
    second = [*keys, "resume_from_checkpoint=first", "datasets={c: c.txt, b: b.txt}"]
    train("grpo", *second, "max_steps=3")
    assert "datasets.c is 'c.txt', and was None" in capsys.readouterr().out
    train("grpo", *second, "max_steps=4")
    assert prompts("out", range(5))[::2] == ["a0", "b0", "a1", "b1", "c0", "b2", "c1", "b3"]


def test_groups_in_flight_do_not_cross_into_a_stage_that_samples_otherwise(train, capsys):
    train("grpo", "partial_rollouts=true", "output_dir=first", "max_steps=2")
    train("grpo", *FROM_FIRST, "n=3", "temperature=0.5", "batch_size=2")
    assert "The 4 groups that the stage before had in flight are dropped" in capsys.readouterr().out
    assert all(x["logprob_gap"] < 2e-4 for x in history()[2:])


def test_a_checkpoint_is_evaluated_on_other_data_but_keeps_its_models(train):
    train("grpo", "output_dir=first", "max_steps=1")
    Path("other.txt").write_text("One\nTwo")
    keys = ["dataset.source=other.txt", "max_generated_tokens=9", "stop_token_ids=[]"]
    train("grpo", *FROM_FIRST, *keys, "max_steps=0")
    assert [(x["step"], x["prompt"], x["tokens"]) for x in lines("out/eval_samples.jsonl")] == [
        (1, "One", 9),
        (1, "Two", 9),
    ]
    message = train.fails("grpo", *FROM_FIRST, "lora.rank=2", "output_dir=third")
    assert "lora.rank is 2, and was None. A run from a checkpoint keeps its models" in message


def test_a_stage_that_fails_at_its_start_can_be_mended_and_may_keep_the_best_of_a_new_set(train):
    train("grpo", "output_dir=first", "max_steps=2", "eval.holdout=1")
    Path("hard.txt").write_text("One\nTwo")
    keys = [*FROM_FIRST, "eval.datasets.hard=hard.txt"]
    assert "no metric hard/typo" in train.fails("grpo", *keys, "keep_best=hard/typo")
    train(
        "grpo",
        *keys,
        "keep_best=hard/reward",
        "batch_size=2",
        "eval.datasets.hard={source: hard.txt, n: 2}",
    )
    assert ["hard/pass@2" in x for x in history(name="eval")] == [False, True, True]


def test_auto_needs_a_folder_and_serves_generate_too(train, run, fails):
    assert "auto needs an output_dir" in fails("resume_from_checkpoint=auto", "output_dir=null")
    for limit in (2, 4, 4):
        run("resume_from_checkpoint=auto", f"dataset.limit={limit}")
        assert len(lines("out/rollouts.jsonl")) == 2 * limit


def test_a_sweeps_options_are_overrides(train):
    train("grpo", "--max_steps=1", "--optimizer.lr=2e-05", "--shuffle=False", "--top_k=None")
    saved = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (saved["shuffle"], history()[0]["lr"], len(history())) == (False, 2e-5, 1)
    assert "Did you mean max_steps?" in train.fails("grpo", "--max_step=1")


@pytest.mark.slow
def test_a_restart_goes_on_with_the_same_wandb_run(train):
    keys = ["metric_logger=torchtune.training.metric_logging.WandBLogger"]
    for steps, output in ((1, "out"), (2, "out"), (1, "other")):
        train(
            "grpo",
            *keys,
            "resume_from_checkpoint=auto",
            f"max_steps={steps}",
            f"output_dir={output}",
        )

    def ids(output):
        files = Path(output).glob("logs/wandb/offline-run-*/*.wandb")
        return {x.run.run_id for file in files for x in wandb_records(file) if x.HasField("run")}

    assert len(ids("out")) == len(ids("other")) == 1
    assert ids("out") != ids("other")


def test_the_slurm_script_stops_the_run_and_then_requeues(tmp_path):
    """With stand-ins for the two commands. The run's takes a while to save."""
    (script,) = (x for x in blocks("checkpoints.md", "bash") if "#SBATCH" in x)
    commands = {
        "rollout": "trap 'sleep 0.3; echo saved >> log; exit 143' TERM; echo $* > started\n"
        "while true; do sleep 0.05; done",
        "scontrol": "echo $* >> log",
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    with subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=variables) as job:
        launch.wait_for(tmp_path / "started")
        job.send_signal(signal.SIGUSR1)
    assert (tmp_path / "log").read_text() == "saved\nrequeue 7\n"
    assert "output_dir=runs/7 resume_from_checkpoint=auto" in (tmp_path / "started").read_text()


def test_a_checkpoint_says_how_far_each_part_has_come(train):
    train("grpo", "max_steps=1", "datasets={a: {source: data.jsonl, weight: 3}, b: data.jsonl}")
    state = json.loads((last_checkpoint() / "state.json").read_text())
    assert [(x["first"], x["drawn"]) for x in state["parts"]] == [(0, 3), (0, 1)]
