import json
import os
from pathlib import Path

import pytest
import torch

from rollout.trainer import checkpoint
from rollout.trainer.checkpoint import Checkpoints, Progress
from rollout.trainer.updater import Updater
from tests.trainer.updating import OPTIMIZERS, assert_resumes, make, step


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("dtype", "copies"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_a_loaded_optimizer_goes_on_as_the_saved_one(optimizer, dtype, copies, tmp_path):
    if optimizer == "8-bit":
        pytest.importorskip("torchao")
    with torch.compiler.set_stance("force_eager"):  # torchao would need a C++ compiler
        assert_resumes(tmp_path, optimizer, dtype, fp32_copies=copies)


def test_fp32_copies_keep_updates_that_bf16_rounds_away():
    moved = []
    for copies in (False, True):
        model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        torch.nn.init.ones_(model.weight)
        updater = Updater({"m": model}, lambda x: torch.optim.SGD(x, lr=1e-3), fp32_copies=copies)
        for _ in range(100):
            updater.backward(model.weight.sum())
            updater.update()
        moved.append(1 - model.weight.item())
    assert moved == pytest.approx([0, 0.1], abs=3e-3)


def test_gradients_are_clipped_together_and_reported_before_that():
    model, updater = make("sgd", max_norm=0.5)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert step(model, updater)["grad_norm"] > 5
    after = torch.nn.utils.parameters_to_vector(model.parameters())
    assert (after - before).norm().item() == pytest.approx(0.01 * 0.5, rel=1e-3)


def test_a_gradient_that_is_not_finite_changes_no_weight():
    model, updater = make()
    updater.backward(model.weight.sum() * torch.nan)
    with pytest.raises(ValueError, match="diverged"):
        updater.update()
    assert model.weight.isfinite().all()


class Killed(BaseException):
    pass


def test_a_kill_at_any_file_operation_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    model, updater = make()
    step(model, updater)
    for allowed in range(100):
        store, calls = Checkpoints(tmp_path / str(allowed)), iter(range(allowed))
        store.save(Progress(1, 0, ""), updater)

        def dying(real, calls=calls):
            def call(*args, **kwargs):
                if next(calls, None) is None:  # from then on, so that no clean-up runs either
                    raise Killed
                return real(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                store.save(Progress(2, 0, ""), updater)
                store.prune(keep=1)
                break
            except Killed:
                pass
        assert store.saved()
        for path in store.saved():
            checkpoint.verify(path)
            checkpoint.load(path, make()[1])
        store.save(Progress(3, 0, ""), updater)
        store.prune(keep=1)
        assert [path.name for path in store.folder.iterdir()] == ["step_000003"]
    assert 8 < allowed < 99


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    store, (_, updater) = Checkpoints(tmp_path), make()
    store.save(Progress(1, 0, ""), updater)
    monkeypatch.setattr(checkpoint, "save_file", lambda *_: Path("/dev/full").write_text("x"))
    with pytest.raises(OSError, match=r"cannot write .*step_000002.* No space"):
        store.save(Progress(2, 0, ""), updater)
    assert [path.name for path in tmp_path.iterdir()] == ["step_000001"]


@pytest.mark.parametrize("name", ["state.json", "weights.safetensors", "optimizer.safetensors"])
def test_a_damaged_checkpoint_is_named(tmp_path, name):
    Checkpoints(tmp_path).save(Progress(1, 0, ""), make()[1])
    os.truncate(tmp_path / "step_000001" / name, 9)
    with pytest.raises(ValueError, match="step_000001 is damaged"):
        checkpoint.load(tmp_path / "step_000001", make()[1])


def test_another_version_or_model_is_refused(tmp_path):
    Checkpoints(tmp_path).save(Progress(1, 0, ""), make()[1])
    path = tmp_path / "step_000001"
    with pytest.raises(ValueError, match=r"policy.bias is \[64\] in .* and \[3\] in the model"):
        checkpoint.load(path, Updater({"policy": torch.nn.Linear(64, 3)}, OPTIMIZERS["sgd"]))
    (path / "state.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        checkpoint.read_progress(path)
