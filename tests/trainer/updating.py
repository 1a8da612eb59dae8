"""One small layer, under each kind of optimizer."""

import torch

from rollout.trainer import checkpoint
from rollout.trainer.checkpoint import Checkpoints, Progress
from rollout.trainer.updater import Updater
from tests import tiny


def eight_bit(groups):
    from torchao.optim import AdamW8bit

    return AdamW8bit(groups, lr=0.01)


OPTIMIZERS = {
    "fused": lambda groups: torch.optim.AdamW(groups, lr=0.01, fused=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9),
    "adafactor": lambda groups: torch.optim.Adafactor(groups),
    "nadam": lambda groups: torch.optim.NAdam(groups),
    "8-bit": eight_bit,
}


def make(optimizer="fused", dtype=torch.float32, device="cpu", **options):
    model = tiny.randomize(torch.nn.Linear(64, 64)).to(device, dtype)
    return model, Updater({"policy": model}, OPTIMIZERS[optimizer], **options)


def step(model, updater, count=1):
    for _ in range(count):
        updater.backward(model(torch.eye(64).to(model.weight)).square().sum())
        result = updater.update()
    return result


def assert_resumes(folder, *arguments, **options):
    options["make_schedule"] = lambda x: torch.optim.lr_scheduler.MultiStepLR(x, [1, 3], 0.5)
    (model, updater), (resumed, again) = make(*arguments, **options), make(*arguments, **options)
    step(model, updater, 2)
    Checkpoints(folder).save(Progress(2, 0, ""), updater)
    checkpoint.load(folder / "step_000002", again)
    assert step(model, updater, 2) == step(resumed, again, 2)
    assert torch.equal(model.weight, resumed.weight)
