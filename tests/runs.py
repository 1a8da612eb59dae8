"""Fixtures that run the recipes on a tiny model, and functions that read what a run wrote."""

import json
import re
import struct
from pathlib import Path

import pytest
import torch
from rollout.recipes import generate, grpo, ppo
from safetensors.torch import load_file
from wandb.proto.wandb_internal_pb2 import Record

import rollout
from rollout.config import cli
from tests import tiny
from tests.distributed import launch
from tests.recipes import toy

LETTERS, DIGITS = "abcdefghijklmnopqrstuvwxyz", "0123456789"
OWN = ["loss=tests.recipes.toy.own_loss", "advantage=tests.recipes.toy.own_advantage"]
TEXTS = ["Hello", "007", "${x} \x1b[2J<b>", "A rather longer prompt, with a comma", "NA"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """A tiny model, saved as one from the hub is."""
    path = tmp_path_factory.mktemp("model")
    tiny.llama(vocab=tiny.BYTE_VOCAB).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(params=["ppo", "grpo"])
def recipe(request):
    return request.param


@pytest.fixture
def arguments(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("\n".join(TEXTS))
    keys = "dataset.source=prompts.txt output_dir=out n=2 max_generated_tokens=12 device=cpu"
    return [f"model.name={folder}", *keys.split(), f"stop_token_ids={list(range(20))}"]


@pytest.fixture
def run(arguments):
    """Runs the generate recipe."""

    def run(*overrides, config="smollm2/generate"):
        cli.run(generate.generate, generate.Config, ["--config", config, *arguments, *overrides])

    return run


@pytest.fixture
def fails(run, capsys):
    """Run, and return the one message that the run stops with."""

    def fails(*overrides):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run(*overrides)
        assert stop.value.code == 1
        return capsys.readouterr().err.splitlines()[-1]

    return fails


class Runner:
    """A bundled config, on the tiny model and a small dataset."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys

    def arguments(self, recipe, *overrides):
        keys = (
            f"policy_model.name={self.folder} dataset.source=data.jsonl output_dir=out device=cpu "
            "max_steps=4 max_generated_tokens=6 optimizer.lr=1e-3 eval.holdout=0 "
            "eval.every_n_steps=null batch_size=4 n=2 ppo_batch_size=4"
        )
        defaults = [*keys.split(), rewards("noisy"), f"stop_token_ids={list(range(100, 140))}"]
        return ["--config", f"smollm2/{recipe}", *defaults, *overrides]

    def __call__(self, recipe, *overrides):
        self.command(recipe, self.arguments(recipe, *overrides))

    def command(self, recipe, arguments):
        toy.calls, module = 0, {"ppo": ppo, "grpo": grpo}[recipe]
        toy.SEEN.clear()
        cli.run(getattr(module, recipe), module.Config, arguments)

    def fails(self, recipe, *overrides, status=1):
        """Run, and return the one message that the run stops with."""
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            self(recipe, *overrides)
        assert stop.value.code == status
        return self.capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def train(folder, tmp_path, monkeypatch, capsys, request):
    if not request.node.get_closest_marker("draws_curves"):
        launch.skip_curves(monkeypatch)
    monkeypatch.chdir(tmp_path)
    rows = [
        {"prompt": start + end, "letters": letters}
        for start in ("", "Now, ", "a</s>b ")
        for end, letters in (("a word?", LETTERS), ("a number:", DIGITS))
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Runner(folder, capsys)


@pytest.fixture
def fit(train, tokenizer):
    """What ``train`` runs, with objects in the place of names."""
    rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]

    def fit(recipe="grpo", **keys):
        if "policy_model" not in keys:
            keys["policy_model"] = tiny.llama(vocab=tiny.BYTE_VOCAB)
        defaults = {
            "tokenizer": tokenizer,
            "dataset": rows,
            "rewards": [lambda *, completion_ids: [float(sum(x) % 5) for x in completion_ids]],
            "optimizer": {"lr": 1e-3},
            "eval": {"holdout": 0},
            "stop_token_ids": tuple(range(100, 140)),
            "output_dir": Path("fitted"),
        }
        sizes = {"max_steps": 4, "max_generated_tokens": 6, "batch_size": 4, "n": 2}
        return rollout.fit(
            recipe, f"smollm2/{recipe}", **defaults | sizes | {"ppo_batch_size": 4} | keys
        )

    fit.rows = rows
    return fit


def rewards(*names):
    return f"rewards=[{', '.join(f'{{_component_: tests.recipes.toy.{x}}}' for x in names)}]"


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def history(output="out", name="metrics"):
    """Its rows, without the measures of time and memory."""
    rows = map(json.loads, Path(output, f"{name}.jsonl").read_text().splitlines())
    return [
        {key: x for key, x in row.items() if not re.search("second|memory", key)} for row in rows
    ]


def last_checkpoint(output="out"):
    return max(Path(output, "checkpoints").glob("step_*"))


def weights(output="out", name="weights"):
    """The last checkpoint's whole tensors, as docs/checkpoints.md says to read them."""
    pieces = {}
    for path in sorted(last_checkpoint(output).glob(f"{name}*.safetensors")):
        for key, piece in load_file(path).items():
            pieces.setdefault(key, []).append(piece)
    return {key: torch.cat(x) if len(x) > 1 else x[0] for key, x in pieces.items()}


def assert_same_run(output, expected):
    for ours, theirs in zip(history(output), history(expected), strict=True):
        our_gap, their_gap = ours.pop("logprob_gap"), theirs.pop("logprob_gap")
        if their_gap is None:  # the minibatch had no token of the current weights
            assert our_gap is ours.pop("logprob_gap_mean") is theirs.pop("logprob_gap_mean") is None
        else:
            assert our_gap < 2e-4
        if "staleness" in ours:  # how many tokens are taken back depends on the schedule
            del ours["generated_tokens"], theirs["generated_tokens"]
        assert ours == pytest.approx(theirs, rel=2e-3, abs=2e-5)
    torch.testing.assert_close(weights(output), weights(expected), atol=1e-4, rtol=0)


SGD = ("optimizer=torch.optim.SGD", "optimizer.lr=1", "clip_grad_norm=null", "max_steps=1")


def assert_one_sgd_step(models, loss):
    loss.backward()
    found = weights()
    for prefix, model in models.items():
        for name, weight in model.named_parameters(prefix):
            torch.testing.assert_close(found[name], weight - weight.grad, atol=2e-5, rtol=1e-4)


def peaks_at_step_two(*, completion_ids, trainer_state):
    return [sum(ids) % 5 / 10 - abs(trainer_state.global_step - 2) for ids in completion_ids]


def wandb_records(path):
    """A ``.wandb`` file is a log of chunks in blocks of 32 kB."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        if -at % 32768 < 7:
            at += -at % 32768
