"""Files are written whole or not at all, and with the user's permissions."""

import os
import re
import resource
import signal
import stat
from pathlib import Path

import pytest
import torch

from tests.distributed import launch
from tests.runs import history, last_checkpoint, weights


def with_small_files(size, recipe, keys):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    launch.recipe(recipe, keys)


def test_a_write_that_fails_names_the_file_and_how_to_resume(arguments, run, train):
    keys = ["--config", "smollm2/generate", *arguments, "n=20"]
    training = train.arguments("grpo", "output_dir=trained")
    # Under the limit, a kernel that is compiled for the first time could not be cached.
    run("n=20", "output_dir=warm")
    train("grpo", "output_dir=warm_training")
    for recipe, own, path in [
        ("generate", keys, "out/rollouts.jsonl"),
        ("grpo", training, "trained/checkpoints/step_000004"),
    ]:
        (output,) = launch.Ranks(1, with_small_files, 30_000, recipe, own).wait().outputs
        assert re.search(f"cannot write {path}: .*too large.*resume_from_checkpoint=true", output)
    run("n=20", "resume_from_checkpoint=true")
    assert len(Path("out/rollouts.jsonl").read_text().splitlines()) == 100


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


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_saved_files_follow_the_umask(train, umask, mode):
    before = os.umask(umask)
    try:
        train("grpo", "max_steps=1", "lora.rank=2")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(x.stat().st_mode) for x in Path("out").rglob("*.safetensors")} == {mode}
